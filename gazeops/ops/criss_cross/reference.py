"""Criss-cross attention in plain PyTorch: the specification of the kernels.

For pixel (y, x), slot z < W is pixel (y, z); slot W + i is pixel (i, x) if i < y, else (i + 1, x).
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from gazeops.ops.tensors import format_of


def _row_and_column_scores(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    return torch.einsum("bcyx,bcyz->byxz", q, k), torch.einsum("bcyx,bcix->byxi", q, k)


def _weighted_sum(row: Tensor, column: Tensor, v: Tensor) -> Tensor:
    out = torch.einsum("byxz,bcyz->bcyx", row, v) + torch.einsum("byxi,bcix->bcyx", column, v)
    return out.contiguous(memory_format=format_of(v))


def _offsets(column: Tensor) -> Tensor:
    """i - y, shaped [y, 1, i]."""
    index = torch.arange(column.shape[1], device=column.device)
    return index - index[:, None, None]


def join_slots(row: Tensor, column: Tensor) -> Tensor:
    """[B, H, W, W] and [B, H, W, H] -> [B, H+W-1, H, W], leaving out the column's entry for the centre."""
    column = torch.where(_offsets(column)[..., :-1] < 0, column[..., :-1], column[..., 1:])
    return torch.cat([row, column], 3).permute(0, 3, 1, 2)


def split_slots(weights: Tensor) -> tuple[Tensor, Tensor]:
    """The reverse of `join_slots`, with zeros for what it left out."""
    row, column = weights.permute(0, 2, 3, 1).split([weights.shape[3], weights.shape[2] - 1], 3)
    offsets = _offsets(column)
    column = torch.where(offsets < 0, F.pad(column, (0, 1)), F.pad(column, (1, 0)))
    return row, column.masked_fill(offsets == 0, 0)


def affinity(q: Tensor, k: Tensor) -> Tensor:
    return join_slots(*_row_and_column_scores(q, k)).contiguous(memory_format=format_of(q))


def aggregate(weights: Tensor, v: Tensor) -> Tensor:
    return _weighted_sum(*split_slots(weights), v)


def attention(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    if q.dtype == torch.float16:  # its scores could overflow
        q, k = q.float(), k.float()
    row, column = _row_and_column_scores(q, k)
    if scale != 1:
        row, column = row * scale, column * scale
    # The centre is in the row already.
    scores = torch.cat([row, column.masked_fill(_offsets(column) == 0, -torch.inf)], 3)
    row, column = scores.softmax(3).to(v.dtype).split([v.shape[3], v.shape[2]], 3)
    return _weighted_sum(row, column, v)
