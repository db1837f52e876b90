"""Coordinate attention (Hou, Zhou and Feng, CVPR 2021)."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gazeops.nn.plain import is_plain_conv
from gazeops.ops.strips import gate_by_strips
from gazeops.ops.strips.pool import POOL

Layer = Callable[[Tensor], Tensor]


def _pointwise(conv: Any, x: Tensor) -> Tensor:
    """`conv(x)`. On strips, a CPU convolution spends longer on setting up than a matrix product takes."""
    if not x.is_cpu or POOL.why_reference(x) or not is_plain_conv(conv, (1, 1)):
        return conv(x)
    # Unlike flatten, as_strided gives the gradient the weight's very strides, which DDP insists on.
    matrix = conv.weight.as_strided(conv.weight.shape[:2], conv.weight.stride()[:2])
    return F.linear(x.permute(0, 2, 3, 1), matrix, conv.bias).permute(0, 3, 1, 2)


def coord_attention(
    x: Tensor,
    conv1: Layer,
    bn1: Layer,
    act: Layer,
    conv_h: Layer,
    conv_w: Layer,
    gate: Layer = torch.sigmoid,
    skip: bool = False,
) -> Tensor:
    """`x * a_h * a_w` from the given layers, plus x with `skip`."""

    def factors(rows: Tensor, cols: Tensor) -> tuple[Tensor, Tensor]:
        hidden = act(bn1(_pointwise(conv1, torch.cat([rows.mT, cols.mT], 1).mT[..., None])))
        rows, cols = hidden.split([rows.shape[2], cols.shape[2]], 2)
        return gate(_pointwise(conv_h, rows)).squeeze(3), gate(_pointwise(conv_w, cols.mT)).squeeze(2)

    return gate_by_strips(x, factors, product=True, skip=skip)


class CoordAttention(nn.Module):
    """Scales x by a factor for each row and one for each column. Loads the authors' `CoordAtt` state dicts."""

    def __init__(self, channels: int, reduction: int = 32) -> None:
        super().__init__()
        hidden = max(channels // reduction, 8)
        self.conv1 = nn.Conv2d(channels, hidden, 1)
        self.bn1 = nn.BatchNorm2d(hidden)
        self.act = nn.Hardswish()
        self.conv_h = nn.Conv2d(hidden, channels, 1)
        self.conv_w = nn.Conv2d(hidden, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        return coord_attention(x, self.conv1, self.bn1, self.act, self.conv_h, self.conv_w)
