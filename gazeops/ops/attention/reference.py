"""Attention in plain PyTorch: the specification of the kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    if mask is not None and q.dtype == torch.float64 and mask.dtype == torch.float32:
        mask = mask.double()  # SDPA's CPU kernel misreads this pair
    out = F.scaled_dot_product_attention(q, k, v, mask, scale=scale)
    if mask is not None and mask.requires_grad and q.shape[0] == 0:
        return out + mask[:0].sum()  # SDPA would leave the mask without a gradient
    return out


def packed_attention(qkv: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in qkv.unbind(2))
    return attention(q, k, v, mask, scale).transpose(1, 2)
