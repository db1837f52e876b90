"""Attention in plain PyTorch: the specification of the kernels."""

import torch.nn.functional as F
from torch import Tensor


def attention(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None = None) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale)


def packed_attention(qkv: Tensor, scale: float, mask: Tensor | None = None) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in qkv.unbind(2))
    return attention(q, k, v, scale, mask).transpose(1, 2)
