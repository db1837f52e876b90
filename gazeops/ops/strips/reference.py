"""Strip pooling and gating in plain PyTorch: the specification of the kernels."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gazeops.ops.tensors import is_channels_last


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


class Branch(NamedTuple):
    """One strip's 3-tap convolution and its BatchNorm."""

    weight: Tensor
    scale: Tensor
    shift: Tensor
    mean: Any  # the running statistics, or None for a live norm that is to update none
    var: Any
    batches: Any
    momentum: float

    def learned(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.weight, self.scale, self.shift


def branch(strip: Tensor, b: Branch, live: bool, eps: float) -> Tensor:
    """The convolution takes the strip's dtype, as under autocast."""
    if live and b.batches is not None:
        b.batches.add_(1)
    out = F.conv1d(strip, b.weight.flatten(2).to(strip.dtype), padding=1)
    return F.batch_norm(out, b.mean, b.var, b.scale, b.shift, live, b.momentum, eps)


def layer(
    x: Tensor, first: Branch, second: Branch, mix: Tensor, bias: Tensor, live: bool, eps: float
) -> Tensor:
    rows, cols = pool(x)
    mix = mix.flatten(2).to(x.dtype)
    rows = F.conv1d(branch(rows, first, live, eps), mix, bias.to(x.dtype))
    cols = F.conv1d(branch(cols, second, live, eps), mix)
    if is_channels_last(x):  # or the gate would be an NCHW map, which is slow to multiply with x
        rows, cols = rows.mT.contiguous().mT, cols.mT.contiguous().mT
    return gate(x, rows, cols, False, 0.0)


def relu_layer(
    x: Tensor, first: Branch, second: Branch, mix: Tensor, bias: Tensor, live: bool, eps: float
) -> Tensor:
    rows, cols = pool(x)
    strips = branch(rows, first, live, eps), branch(cols, second, live, eps)
    return x * spnet_gate(*strips, mix.to(x.dtype), bias.to(x.dtype), is_channels_last(x))


def spnet_gate(rows: Tensor, cols: Tensor, weight: Tensor, bias: Tensor, channels_last: bool) -> Tensor:
    return F.conv2d(relu(rows, cols, channels_last), weight, bias).sigmoid()
