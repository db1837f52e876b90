"""A ResNet's first convolution on grey images, in a form that suits a GPU's tensor cores.

They take channels by the eight. So 2×16 pixels become 32 channels, and 8 neighbouring results become one wide
pixel, which in channels_last is the same memory.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

_RESULTS = 8
_STEP = 2 * _RESULTS  # the pixels of a row between one wide result and the next


def is_grey_stem(conv: Any, x: Tensor) -> bool:
    form = conv.weight.shape[1:], conv.stride, conv.padding, conv.dilation, conv.groups, conv.padding_mode
    fits = x.dim() == 4 and x.shape[1] == 1 and x.numel() > 0 and x.shape[2] % 2 == x.shape[3] % _STEP == 0
    return fits and conv.bias is None and form == ((1, 7, 7), (2, 2), (3, 3), (1, 1), 1, "zeros")


def grey_stem(x: Tensor, weight: Tensor) -> Tensor:
    """`F.conv2d(x, weight, stride=2, padding=3)`, in channels_last."""
    images = F.pad(x[:, 0], (3, _STEP - 3, 3, 3))
    # Each result's taps in a window of 8 rows and two steps: [result, output, row, column].
    padded = F.pad(weight[:, 0], (_STEP - 2, 2 * _STEP - 7, 0, 1))
    taps = padded.unfold(2, 2 * _STEP, 2).flip(2).permute(2, 0, 1, 3)
    wide = F.conv2d(_folded(images), _folded(taps.flatten(0, 1))).permute(0, 2, 3, 1)
    return wide.reshape(*wide.shape[:2], -1, len(weight)).permute(0, 3, 1, 2)


def _folded(planes: Tensor) -> Tensor:
    """[N, H, W] -> [N, 2 × step, H / 2, W / step]."""
    blocks = planes.unflatten(2, (-1, _STEP)).unflatten(1, (-1, 2))
    return blocks.transpose(2, 3).flatten(3).permute(0, 3, 1, 2)
