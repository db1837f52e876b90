"""Launches the attention core on tensors seen as [sample, line, position, channel].

Plain attention runs it once, with heads as the lines. Criss-cross attention (`cross`) runs it along the
columns with the diagonal hidden, then along the rows, which take up what the columns left.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from gazeops.ops.attention import (
    triton_backward,
    triton_forward,
    triton_mask_gradient,
    triton_statistics,
    whole_lines,
)
from gazeops.ops.attention.triton_settings import (
    Settings,
    for_mask_gradient,
    for_planar_rows,
    launches_for,
    preparation,
)
from gazeops.ops.attention.triton_staging import planar_vector, readable, staged_like, strided, write_back
from gazeops.ops.triton_launcher import FULL_GPU, Strided, ceil_div, dot_precision, is_hopper, launch
from gazeops.select.launches import pick

# A program adds each of its key tiles to dq in dq's own dtype. In 16 bits it takes at most this many.
MAX_ROUNDINGS = 4
_MAX_SHARES = 16  # of those that only fill the GPU, because each has a dq of its own
_MAX_TERMS = 128  # of a mask's gradient that one program adds up, which bounds its rounding
_ROWS = {"in place": True, "transposed": False}


class _Pass(NamedTuple):
    columns: int
    lines: int
    queries: int
    keys: int
    settings: Settings


def _planar(kernel: str, result: Tensor, *inputs: Tensor) -> int:
    """`Settings.planar` for the rows of these maps."""
    if not (vector := planar_vector(result, *inputs)):
        return 0
    name = f"criss-cross {kernel} NCHW rows, {'aligned' if vector > 1 else 'unaligned'}"
    return vector if pick(result, name, _ROWS) else 0


def _passes(q: Tensor, v: Tensor, cross: bool, planar: int, masked: bool, backward: bool) -> list[_Pass]:
    (_, lines, queries, width), (_, _, keys, v_width) = q.shape, v.shape
    length, hopper = max(queries, keys, lines * cross), is_hopper(q.get_device())
    launches = launches_for(q.dtype, dot_precision(q.dtype), hopper, width, v_width, length, masked)
    name, candidates = launches[backward]
    settings = along_rows = pick(q, name, candidates)
    if planar:
        along_rows = for_planar_rows(next(iter(candidates.values())), planar, backward)
    rows = _Pass(0, lines, queries, keys, along_rows)
    # With a single row, a column holds only the hidden pixel.
    return [_Pass(1, queries, lines, lines, settings), rows] if cross and lines > 1 else [rows]


def _broadcast(mask: Tensor | None) -> Strided | None:
    if mask is None:
        return None
    return Strided(
        mask, tuple(step * (size > 1) for size, step in zip(mask.shape, mask.stride(), strict=True))
    )


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float,
    out: Tensor,
    lse: Tensor,
    cross: bool = False,
) -> None:
    if whole_lines.take("forward", q, v, mask, cross):
        return whole_lines.attention(q, k, v, scale, out, lse, cross)
    planar = _planar("forward", out, v) if cross else 0
    # Where the rows are read in place, `out` is free until they write it.
    q, k, staged_v = readable(q, k, v, room=out if planar else None)
    result = staged_like(out)
    samples, width, v_width = q.shape[0], q.shape[3], result.shape[3]
    passes = _passes(q, staged_v, cross, planar, mask is not None, backward=False)
    dense_lse = lse.contiguous()
    # Its own buffer, because every slice of v's channels reads it while the first writes the merged one.
    column_lse = torch.empty_like(dense_lse) if len(passes) > 1 else dense_lse
    for resume, (columns, lines, queries, keys, settings) in enumerate(passes):
        maps = strided((v, out) if settings.planar else (staged_v, result), columns, settings.planar)
        lses = column_lse if columns else dense_lse, column_lse
        launch(
            triton_forward.forward,
            samples * lines * ceil_div(queries, settings.queries) * ceil_div(v_width, settings.v_width),
            (*strided((q, k, result), columns), *maps, *lses, _broadcast(mask)),
            (scale, lines, queries, keys, width * q.itemsize, v_width * q.itemsize, columns, resume),
            settings,
        )
    if not planar:
        write_back((out,), (result,))
    if dense_lse is not lse:
        lse.copy_(dense_lse)


def _empty_statistics(out: Tensor, lines: int, length: int, masked: bool) -> Tensor:
    words = triton_statistics.words_per_query(8 * out.itemsize, masked)
    return out.new_empty((out.shape[0], lines, words, length + length % 2), dtype=torch.int64)


def _prepare(
    staged_grad: Tensor, grad: Tensor, out: Tensor, lse: Tensor, cross: bool, rows: Settings
) -> tuple[Tensor, Tensor]:
    """The statistics of each query, laid out by row and by column."""
    samples, lines, length, v_width = out.shape
    settings, planar, masked = preparation(rows), rows.planar, rows.masked
    by_row = _empty_statistics(out, lines, length, masked)
    by_column = _empty_statistics(out, length, lines, masked) if cross else by_row
    even = all(x.stride(1) == length * x.stride(2) for x in (grad, out))
    runs, run = (1, lines * length) if even else (lines, length)  # one run has fewer part-filled tiles
    launch(
        triton_statistics.prepare,
        samples * runs * ceil_div(run, settings.queries),
        (*strided((staged_grad,)), *strided((grad, out), 0, planar), lse.contiguous(), by_row, by_column),
        (runs, run, lines, length, v_width * out.itemsize, int(cross)),
        settings,
    )
    return by_row, by_column


def _shares(q: Tensor, one: _Pass) -> int:
    """Among how many programs a sequence's keys are divided."""
    tiles = ceil_div(one.keys, one.settings.keys)
    if one.settings.dq_apart or one.settings.dv == "streamed":
        return tiles
    to_fill = min(ceil_div(FULL_GPU, max(q.shape[0] * one.lines, 1)), tiles, _MAX_SHARES)
    return max(to_fill, ceil_div(tiles, MAX_ROUNDINGS)) if q.itemsize == 2 else to_fill


def _team(one: _Pass, shares: int, v_width: int) -> int:
    """How many programs a sequence has in all."""
    settings, team = one.settings, shares
    if settings.dq_apart:
        team += ceil_div(one.queries, settings.keys)
    if settings.dv == "apart":
        team += ceil_div(one.keys, settings.keys) * ceil_div(v_width, settings.dv_width)
    return team


def _mask_gradient(
    inputs: tuple[Tensor, ...],
    statistics: Tensor,
    mask: Tensor | None,
    scale: float,
    one: _Pass,
    dmask: Tensor,
) -> None:
    """`inputs` are q, k, v and grad, in the kernels' layout."""
    q, _, v, _ = inputs
    _, lines, queries, keys, settings = one
    settings = for_mask_gradient(settings)
    mask_samples, mask_lines, mask_queries, _ = dmask.shape
    slices = mask_samples * mask_lines
    terms = q.shape[0] * lines // slices
    steps = (lines, 1) if mask_lines < lines else (1, lines)  # between slices, and between terms
    query_tiles = ceil_div(queries, settings.queries)
    programs = slices * query_tiles * ceil_div(keys, settings.keys)
    run = min(ceil_div(terms, ceil_div(2 * FULL_GPU, programs)), _MAX_TERMS)
    runs, over_queries = ceil_div(terms, run), mask_queries < queries
    sums = dmask
    if runs > 1 or over_queries:
        rows = query_tiles if over_queries else queries
        sums = dmask.new_empty((runs, mask_samples, mask_lines, rows, keys), dtype=torch.float32)
    sizes = lines, queries, keys, q.shape[3] * q.itemsize, v.shape[3] * q.itemsize
    launch(
        triton_mask_gradient.mask_gradient,
        runs * programs,
        (*strided(inputs), statistics, _broadcast(mask), sums),
        (scale, *sizes, slices, steps[0], terms, steps[1], run, int(over_queries)),
        settings,
    )
    if sums is not dmask:
        dmask.copy_(sums.sum_to_size(dmask.shape))


def attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    out: Tensor,
    lse: Tensor,
    scale: float,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    dmask: Tensor | None,
    cross: bool = False,
) -> None:
    if whole_lines.take("backward", q, v, mask, cross):
        return whole_lines.attention_backward(grad, q, k, v, out, lse, scale, dq, dk, dv, cross)
    planar = _planar("backward", dv, grad, v, out) if cross else 0
    if planar:
        staged_grad = staged_like(grad, room=dv)
    else:
        grad, out = readable(grad, out)
        staged_grad = grad
    passes = _passes(q, v, cross, planar, mask is not None, backward=True)
    statistics = _prepare(staged_grad, grad, out, lse, cross, passes[-1].settings)
    del out  # if it is a copy, that of v can take its memory
    q, k, staged_v = readable(q, k, v)
    samples, width, v_width = q.shape[0], q.shape[3], staged_v.shape[3]
    staged_dq, staged_dk = staged_like(dq), staged_like(dk)
    # The columns' dv may replace the copy of v, if only the program that writes a tile ever reads it.
    staged_dv = staged_v if planar and passes[0].settings.one_reader else staged_like(dv)

    shares = [_shares(q, one) for one in passes]
    counts = [1 if one.settings.dq_apart else n for one, n in zip(passes, shares, strict=True)]
    parts = q.new_empty((sum(counts), *q.shape)) if max(counts) > 1 else None
    for add, one in enumerate(passes):
        columns, lines, queries, keys, settings = one
        target = staged_dq if parts is None else parts[add * counts[0] :].flatten(0, 1)
        maps = (v, grad, dv) if settings.planar else (staged_v, staged_grad, staged_dv)
        tensors = strided((q, k, target, staged_dk, staged_dv), columns)
        sizes = lines, queries, keys, width * q.itemsize, v_width * q.itemsize
        team = _team(one, shares[add], v_width)
        launch(
            triton_backward.backward,
            samples * lines * team,
            (*tensors, *strided(maps, columns, settings.planar), statistics[columns], _broadcast(mask)),
            (scale, *sizes, columns, add, add if parts is None else 0, shares[add], team),
            settings,
        )
    if dmask is not None:
        _mask_gradient((q, k, staged_v, staged_grad), statistics[0], mask, scale, passes[0], dmask)
    if parts is not None:
        torch.sum(parts, 0, out=staged_dq)
    write_back((dq, dk, dv), (staged_dq, staged_dk, dv if planar else staged_dv))
