"""Two of CTA-Net's 3×3 convolutions lie beside a linear step, and need far less work for the same result.

The maps are square.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gazeops.backend import current_backend
from gazeops.compat import is_exporting
from gazeops.models.layers import project
from gazeops.nn.trunk import convolve, may_rewrite
from gazeops.ops.norm import op as norm_op
from gazeops.ops.tensors import autocast_dtype

_LONGEST_BLENDED = 32  # the product's work grows with the fourth power of the side


def mean_of_conv(conv: Any, x: Tensor) -> Tensor:
    """`conv(x).mean((2, 3))`: each tap's weights times the sum of the pixels that it reaches."""
    if not _is_plain_3x3(conv):
        return conv(x).mean((2, 3))
    size = x.shape[2]
    reach = _seen_by_taps(torch.eye(size, device=x.device)).sum(0).to(x.dtype)  # [tap, source], of 0 and 1
    sums = _mix(reach, _mix(reach, x.permute(0, 2, 3, 1), 1) / size, 2) / size
    return project(sums.flatten(1), conv.weight.permute(0, 2, 3, 1).flatten(1), conv.bias)


def conv_of_resized(conv: Any, x: Tensor, size: int) -> Tensor:
    """`conv` after bilinear resizing. For a doubling, each tap mixes the channels on the small map."""
    side = x.shape[2]
    # On a GPU, moving the nine taps' maps would cost about what the products save.
    if norm_op.has_gpu_forms(x) or size != 2 * side or not _is_plain_3x3(conv) or conv.bias is not None:
        return convolve(conv, _resized(x, size))
    # [place, source × tap]. Its entries are quarters, which every dtype holds exactly.
    blend = _seen_by_taps(_resizing(x, size).T).mT.flatten(1)
    taps = project(x.permute(0, 2, 3, 1), conv.weight.permute(2, 3, 0, 1).flatten(0, 2))
    # [B, row, column, row tap, column tap, C] -> [B, row × row tap, column × column tap, C]
    taps = taps.unflatten(3, (3, -1)).transpose(2, 3).reshape(-1, 3 * side, 3 * side, conv.out_channels)
    blend = blend.to(taps.dtype)
    return _mix(blend, _mix(blend, taps, 2), 1).permute(0, 3, 1, 2)


def _resizing(x: Tensor, size: int) -> Tensor:
    """[source, place]: linear resizing of one side of x."""
    return F.interpolate(torch.eye(x.shape[2], device=x.device)[None], size, mode="linear")[0]


def _resized(x: Tensor, size: int) -> Tensor:
    """Under a GPU's autocast a doubling is a product. PyTorch's takes float32, and atomics in backward."""
    side, dtype = x.shape[2], autocast_dtype(x)
    as_it_is = not (norm_op.has_gpu_forms(x) and dtype) or current_backend() == "reference" or is_exporting()
    if as_it_is or size != 2 * side or side > _LONGEST_BLENDED:
        return F.interpolate(x, (size, size), mode="bilinear")
    line = _resizing(x, size).to(dtype)
    blend = (line[:, None, :, None] * line[None, :, None, :]).reshape(side**2, -1)  # sixteenths, so exact
    pixels = _mix(blend.T, x.permute(0, 2, 3, 1).flatten(1, 2), 1)
    return pixels.unflatten(1, (size, size)).permute(0, 3, 1, 2)


def _is_plain_3x3(conv: Any) -> bool:
    # An exported graph keeps the layers as they are, for other runtimes to recognise.
    if not may_rewrite(conv, nn.Conv2d) or is_exporting():
        return False
    form = conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups, conv.padding_mode
    return form == ((3, 3), (1, 1), (1, 1), (1, 1), 1, "zeros")


def _seen_by_taps(matrix: Tensor) -> Tensor:
    """[place, source] -> [place, tap, source]: the rows before, at and after a place, or zeros."""
    return F.pad(matrix, (0, 0, 1, 1)).unfold(0, 3, 1).mT


def _mix(matrix: Tensor, x: Tensor, axis: int) -> Tensor:
    """Multiplies one axis of x by the matrix, without transposing x."""
    mixed = matrix.expand(x.shape[:axis].numel(), -1, -1).bmm(x.flatten(axis + 1).flatten(0, axis - 1))
    return mixed.view(*x.shape[:axis], len(matrix), *x.shape[axis + 1 :])
