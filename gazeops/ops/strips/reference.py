"""Strip pooling and gating in plain PyTorch: the specification of the kernels."""

from collections.abc import Sequence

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


def branches(
    rows: Tensor, cols: Tensor, parameters: Sequence[Tensor], running: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """`parameters` are the weight, scale and shift of the rows, then of the columns; see branches.py."""

    def branch(strip: Tensor, side: int) -> Tensor:
        weight, scale, shift = parameters[3 * side : 3 * side + 3]
        mean, variance = (None, None) if running is None else running[2 * side : 2 * side + 2]
        out = F.conv1d(strip.to(weight.dtype), weight.flatten(2), padding=1)
        return F.batch_norm(out, mean, variance, scale, shift, running is None, eps=eps).to(strip.dtype)

    return branch(rows, 0), branch(cols, 1)


def layer(
    x: Tensor, parameters: Sequence[Tensor], mix: Tensor, bias: Tensor, running: Tensor | None, eps: float
) -> Tensor:
    rows, cols = branches(*pool(x.to(mix.dtype)), parameters, running, eps)
    rows, cols = F.conv1d(rows, mix.flatten(2), bias), F.conv1d(cols, mix.flatten(2))
    return gate(x, rows.to(x.dtype), cols.to(x.dtype), False, 0.0)


def spnet_gate(rows: Tensor, cols: Tensor, weight: Tensor, bias: Tensor, channels_last: bool) -> Tensor:
    return F.conv2d(relu(rows, cols, channels_last), weight, bias).sigmoid()
