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


def _offsets(x: Tensor) -> Tensor:
    """i - y, shaped [y, 1, i]."""
    index = torch.arange(x.shape[2], device=x.device)
    return index - index[:, None, None]


def affinity(q: Tensor, k: Tensor) -> Tensor:
    row, column = _row_and_column_scores(q, k)
    column = torch.where(_offsets(q)[..., :-1] < 0, column[..., :-1], column[..., 1:])
    return torch.cat([row, column], 3).permute(0, 3, 1, 2).contiguous(memory_format=format_of(q))


def aggregate(weights: Tensor, v: Tensor) -> Tensor:
    row, column = weights.permute(0, 2, 3, 1).split([v.shape[3], v.shape[2] - 1], 3)
    offsets = _offsets(v)
    column = torch.where(offsets < 0, F.pad(column, (0, 1)), F.pad(column, (1, 0)))
    return _weighted_sum(row, column.masked_fill(offsets == 0, 0), v)


def attention(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    if q.dtype == torch.float16:  # its scores could overflow
        q, k = q.float(), k.float()
    row, column = _row_and_column_scores(q, k)
    if scale != 1:
        row, column = row * scale, column * scale
    # The centre is in the row already.
    scores = torch.cat([row, column.masked_fill(_offsets(q) == 0, -torch.inf)], 3)
    row, column = scores.softmax(3).to(v.dtype).split([v.shape[3], v.shape[2]], 3)
    return _weighted_sum(row, column, v)
