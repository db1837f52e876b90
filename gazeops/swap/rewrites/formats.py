"""The memory formats that PyTorch would give, since the user's code must see the same strides as before."""

from typing import Any

import torch
from torch import Tensor

from gazeops.ops.convolution import relayout
from gazeops.swap.rewrites.sites import is_ordinary


def format_of_map(x: Any) -> torch.memory_format | None:
    """None for anything but a [B, C, H, W] map that is plainly in one of the two formats."""
    if not is_ordinary(x) or x.dim() != 4:
        return None
    (_, channels, height, width), (batch_step, channel_step, row_step, column_step) = x.shape, x.stride()
    if channels == 1 or height * width == 1:
        return None
    if x.is_contiguous():
        return torch.contiguous_format
    is_nested_inward = column_step >= channels and row_step >= width * column_step
    if channel_step == 1 and is_nested_inward and batch_step >= height * row_step:
        return torch.channels_last
    return None


def is_nchw_weight(weight: Tensor) -> bool:
    """A weight in channels_last makes a convolution's result so too. A 1×1 one shows it only by strides."""
    _, channels, rows, columns = weight.shape
    return weight.stride() == (channels * rows * columns, rows * columns, columns, 1)


def as_nchw(x: Tensor) -> Tensor:
    # A map of one pixel is contiguous as it is, but its strides would still steer later layers.
    return x.clone(memory_format=torch.contiguous_format) if x.is_contiguous() else relayout(x, False)


def with_axis_order(x: Tensor, order: list[int]) -> Tensor:
    """The same tensor, dense, with its axes lying in memory in this order from the outermost in."""
    return x.permute(order).contiguous().permute([order.index(axis) for axis in range(len(order))])
