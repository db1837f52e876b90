"""Strip pooling and gating in plain PyTorch: the specification of the kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor


def pool(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.mean(3), x.mean(2)


def gate(x: Tensor, rows: Tensor, cols: Tensor, product: bool, skip: float) -> Tensor:
    rows, cols = rows[..., None], cols[..., None, :]
    gated = x * cols * rows if product else x * (rows + cols).sigmoid()
    return gated + skip * x if skip else gated


def map_gate(x: Tensor, logits: Tensor) -> Tensor:
    return x * logits.sigmoid()


def relu(rows: Tensor, cols: Tensor, channels_last: bool) -> Tensor:
    out = (rows[..., None] + cols[..., None, :]).relu()
    return out.contiguous(memory_format=torch.channels_last) if channels_last else out.contiguous()


def branch(
    strip: Tensor,
    weight: Tensor,
    scale: Tensor,
    shift: Tensor,
    mean: Tensor | None,
    variance: Tensor | None,
    eps: float,
    mix: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    out = F.conv1d(strip.to(weight.dtype), weight.flatten(2), padding=1)
    out = F.batch_norm(out, mean, variance, scale, shift, training=mean is None, eps=eps)
    return (out if mix is None else F.conv1d(out, mix.flatten(2), bias)).to(strip.dtype)


def spnet_gate(rows: Tensor, cols: Tensor, weight: Tensor, bias: Tensor, channels_last: bool) -> Tensor:
    return F.conv2d(relu(rows, cols, channels_last), weight, bias).sigmoid()
