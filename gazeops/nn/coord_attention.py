"""Coordinate attention (Hou, Zhou and Feng, CVPR 2021)."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gazeops.nn.plain import is_plain_conv
from gazeops.ops.strips import gate_by_strips
from gazeops.ops.strips.pool import POOL
from gazeops.ops.tensors import autocast_dtype, check_map, is_channels_last
from gazeops.select import rules

Layer = Callable[[Tensor], Tensor]


def _as_product(conv: Any, x: Tensor) -> Tensor:
    if not is_plain_conv(conv, (1, 1)):
        return conv(x)
    # Unlike flatten, as_strided gives the gradient the weight's very strides, which DDP insists on.
    matrix = conv.weight.as_strided(conv.weight.shape[:2], conv.weight.stride()[:2])
    return F.linear(x.permute(0, 2, 3, 1), matrix, conv.bias).permute(0, 3, 1, 2)


@torch.fx.wrap
def _attend(x: Tensor, conv1: Layer, bn1: Layer, act: Layer, conv_h: Layer, conv_w: Layer) -> Tensor:
    check_map("x", x)
    quicker = (
        x.is_cpu
        and rules.strips_as_matrices(x.shape[0], autocast_dtype(x) or x.dtype)
        and POOL.takes(x, is_channels_last(x))
    )
    convolve = _as_product if quicker else lambda conv, strip: conv(strip)

    def factors(rows: Tensor, cols: Tensor) -> tuple[Tensor, Tensor]:
        both = torch.cat([rows.mT, cols.mT], 1).mT if quicker else torch.cat([rows, cols], 2)
        rows, cols = act(bn1(convolve(conv1, both.unsqueeze(3)))).split(x.shape[2:], 2)
        cols = cols.transpose(2, 3)  # the legacy ONNX exporter does not know `mT`
        return convolve(conv_h, rows).sigmoid().squeeze(3), convolve(conv_w, cols).sigmoid().squeeze(2)

    return gate_by_strips(x, factors, product=True)


class CoordAttention(nn.Module):
    """Scales x by a factor for each row and one for each column. Loads the authors' `CoordAtt` weights."""

    def __init__(self, channels: int, reduction: int = 32) -> None:
        super().__init__()
        hidden = max(channels // reduction, 8)
        self.conv1 = nn.Conv2d(channels, hidden, 1)
        self.bn1 = nn.BatchNorm2d(hidden)
        self.act = nn.Hardswish()
        self.conv_h = nn.Conv2d(hidden, channels, 1)
        self.conv_w = nn.Conv2d(hidden, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        return _attend(x, self.conv1, self.bn1, self.act, self.conv_h, self.conv_w)
