"""Coordinate attention (Hou, Zhou and Feng, CVPR 2021)."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from gazeops.ops.strips import gate_by_strips

Layer = Callable[[Tensor], Tensor]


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
        hidden = act(bn1(conv1(torch.cat([rows[..., None], cols[..., None]], 2))))
        rows, cols = hidden.split([rows.shape[2], cols.shape[2]], 2)
        return gate(conv_h(rows)).squeeze(3), gate(conv_w(cols.mT)).squeeze(2)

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
