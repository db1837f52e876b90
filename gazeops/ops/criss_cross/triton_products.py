"""Affinity and aggregation as tiled matrix products over rows and columns, on tensors of any strides.

Tensors are [sample, row, column, channel]; the weights' channels are their slots. Strides, `w` and `width`
arrive as `_number` reads them, so that loads are 16 bytes wide wherever the tensors allow it.
"""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any, NamedTuple

import triton
import triton.language as tl

from gazeops.ops.triton_dot import dot


class _Line(NamedTuple):
    """A program's row or column of a sample: the `index`th of `count`, with `length` positions."""

    sample: Any
    index: Any
    count: Any
    length: Any


@triton.jit
def _number(code, x):
    """From 16 times its whole vectors of `x`, plus the rest: Triton looks only for multiples of 16."""
    return code - code // 16 * (16 - 128 // x.data.dtype.element_ty.primitive_bitwidth)


@triton.jit
def _line(sample, index, h, w, S: tl.constexpr):
    if S.columns:
        return _Line(sample, index, w, h)
    else:
        return _Line(sample, index, h, w)


@triton.jit
def _offset(steps, x, AXIS: tl.constexpr, S: tl.constexpr):
    return steps.to(tl.int64 if S.far else tl.int32) * _number(x.strides[AXIS], x)


@triton.jit
def _at(x, line, position, channel, S: tl.constexpr):
    first = x.data + line.sample.to(tl.int64) * _number(x.strides[0], x)
    first += _offset(line.index, x, 1 + S.columns, S)
    return first + _offset(channel, x, 3, S) + _offset(position, x, 2 - S.columns, S)


@triton.jit
def _pixels(x, line, position, channel, width, S: tl.constexpr):
    """Pointers into a map, and which of them exist."""
    return _at(x, line, position, channel, S), (channel < width) & (position < line.length)


@triton.jit
def _slots(weights, line, query, key, S: tl.constexpr):
    """Pointers to the weights of these queries and keys, and which of them exist."""
    if S.squares:
        return _pixels(weights, line, query, key, _number(weights.strides[1], weights), S)
    elif S.columns:
        # A column's slots follow the row's, of which there are as many as columns, and skip the pixel itself.
        exists = (key < line.length) & (query < line.length) & (key != query)
        return _at(weights, line, query, line.count + key - (key > query).to(tl.int32), S), exists
    else:
        return _pixels(weights, line, query, key, line.length, S)


@triton.jit
def _runs(weights, line, query, key, S: tl.constexpr):
    """`_slots` for the square tile that starts at this query and key, where slots are contiguous.

    With H+W-1 slots to a pixel they are seldom aligned, and go one by one. The tile is flat, in the order
    [turn, run, warp, lane]: a warp takes one query a turn, in runs of 32 keys. A thread's turns and runs are
    then constants, which leaves it little arithmetic for each element.
    """
    index = tl.arange(0, S.rows * S.rows)
    lane, warp, held = index % 32, index // 32 % S.warps, index // (32 * S.warps)
    turn, run = held // (S.rows // 32) * S.warps, held % (S.rows // 32) * 32
    exists = (turn < line.length - query - warp) & (run < line.length - key - lane)
    first = _at(weights, line, query + warp, key + lane + line.count * S.columns, S)
    step = _offset(turn, weights, 2 - S.columns, S)
    if S.columns:
        # Only the runs near the tile's diagonal have to compare their key with their query.
        near = (run - turn < S.warps) & (run - turn > -32)
        above = tl.where(near, lane - warp > turn - run, run > turn)
        exists &= ~(near & (lane - warp == tl.where(key == query, turn - run, 32)))
        lower, upper = first - tl.cast(key > query, tl.int32), first - tl.cast(key >= query, tl.int32)
        return tl.where(above, upper + step, lower + step) + run, exists
    else:
        return first + step + run, exists


@triton.jit
def _load(where):
    return tl.load(where[0], where[1], other=0.0)


@triton.jit
def _store(where, values):
    tl.store(where[0], values, where[1])


@triton.jit
def _load_weights(weights, line, query, key, S: tl.constexpr):
    """The square tile that starts at this query and key."""
    if S.runs:
        runs = _load(_runs(weights, line, query, key, S)).reshape(
            S.rows // S.warps, S.rows // 32, S.warps, 32
        )
        return runs.permute(0, 2, 1, 3).reshape(S.rows, S.rows)
    else:
        side = tl.arange(0, S.rows)
        return _load(_slots(weights, line, query + side[:, None], key + side[None, :], S))


@triton.jit
def _store_weights(weights, line, query, key, tile, S: tl.constexpr):
    if S.runs:
        runs = tile.to(weights.data.dtype.element_ty).reshape(S.rows // S.warps, S.warps, S.rows // 32, 32)
        _store(_runs(weights, line, query, key, S), runs.permute(0, 2, 1, 3).reshape(S.rows * S.rows))
    else:
        side = tl.arange(0, S.rows)
        _store(_slots(weights, line, query + side[:, None], key + side[None, :], S), tile)


@triton.jit
def _affinity_tile(q, k, out, sample, tile, h, w, width, S: tl.constexpr):
    tiles = tl.cdiv(h if S.columns else w, S.rows)
    line = _line(sample, tile // tiles // tiles, h, w, S)
    query, key, side = tile // tiles % tiles * S.rows, tile % tiles * S.rows, tl.arange(0, S.rows)
    total = tl.full((S.rows, S.rows), 0, tl.float32)
    for start in range(0, width, S.channels):
        channel = start + tl.arange(0, S.channels)
        q_tile = _load(_pixels(q, line, query + side[:, None], channel[None, :], width, S))
        k_tile = _load(_pixels(k, line, key + side[None, :], channel[:, None], width, S))
        total = dot(q_tile, k_tile, total, tl.constexpr(S.precision))
    _store_weights(out, line, query, key, total, S)


@triton.jit(do_not_specialize=["h", "row_tiles", "tiles"])
def affinity(q, k, row_out, column_out, h, w, width, row_tiles, tiles, ROWS: tl.constexpr, S: tl.constexpr):
    """One program per tile of queries and keys. A sample's columns follow its rows, and find it in L2.

    `ROWS` are the rows' settings, and `S` the columns'.
    """
    w, width = _number(w, q), _number(width, q)
    sample, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    if tile < row_tiles:
        _affinity_tile(q, k, row_out, sample, tile, h, w, width, ROWS)
    else:
        _affinity_tile(q, k, column_out, sample, tile - row_tiles, h, w, width, S)


@triton.jit
def _tile(x, line, position, channel, width, S: tl.constexpr):
    position, channel = position + tl.arange(0, S.rows), channel + tl.arange(0, S.channels)
    return _pixels(x, line, position[:, None], channel[None, :], width, S)


@triton.jit
def _load_tile(x, line, position, channel, width, S: tl.constexpr):
    """Zeros, if there is no such map."""
    if x is None:
        return tl.full((S.rows, S.channels), 0, tl.float32)
    else:
        return _load(_tile(x, line, position, channel, width, S))


@triton.jit
def _whole_sums(weights, square, maps, t_maps, line, channel, width, S: tl.constexpr):
    """A slice of a line that is one tile. Every load comes first, so that they wait together."""
    v, begun = (
        _load_tile(maps[0], line, 0, channel, width, S),
        _load_tile(maps[1], line, 0, channel, width, S),
    )
    t_v = _load_tile(t_maps[0], line, 0, channel, width, S)
    t_begun = _load_tile(t_maps[1], line, 0, channel, width, S)
    tile = _load_weights(weights, line, 0, 0, S) if square is None else square
    if maps[0] is not None:
        total = dot(tile, v, begun.to(tl.float32), tl.constexpr(S.precision))
        _store(_tile(maps[2], line, 0, channel, width, S), total)
    if t_maps[0] is not None:
        total = dot(tile.T, t_v, t_begun.to(tl.float32), tl.constexpr(S.precision))
        _store(_tile(t_maps[2], line, 0, channel, width, S), total)


@triton.jit
def _tiled_sum(weights, maps, line, target, channel, width, TRANSPOSED: tl.constexpr, S: tl.constexpr):
    v, begun, out = maps
    total = _load_tile(begun, line, target, channel, width, S).to(tl.float32)
    for source in range(0, line.length, S.rows):
        v_tile = _load_tile(v, line, source, channel, width, S)
        if TRANSPOSED:
            tile = _load_weights(weights, line, source, target, S).T
        else:
            tile = _load_weights(weights, line, target, source, S)
        total = dot(tile, v_tile, total, tl.constexpr(S.precision))
    _store(_tile(out, line, target, channel, width, S), total)


@triton.jit(do_not_specialize=["h", "parts"])
def aggregate(weights, v, begun, out, t_v, t_begun, t_out, h, w, width, parts, S: tl.constexpr):
    """out = begun + weights·v and t_out = t_begun + weightsᵀ·t_v in one direction. Either may be left out.

    One program per tile of positions and each of the channels' `parts`.
    """
    w, width = _number(w, weights), _number(width, weights)
    # The rows go backwards, to begin with what the columns left in L2.
    program = tl.program_id(0) if S.columns else tl.num_programs(0) - 1 - tl.program_id(0)
    channel, tile = program % parts * S.channels, program // parts
    lines, tiles = w if S.columns else h, 1 if S.whole else tl.cdiv(h if S.columns else w, S.rows)
    line = _line(tile // tiles // lines, tile // tiles % lines, h, w, S)
    if S.held:
        square = _load_weights(weights, line, 0, 0, S)
        # Unless the loop names its stages, Triton prefetches only the operands of products, and not `begun`.
        for start in tl.range(channel, width, parts * S.channels, num_stages=S.stages):
            _whole_sums(weights, square, (v, begun, out), (t_v, t_begun, t_out), line, start, width, S)
    elif S.whole:
        _whole_sums(weights, None, (v, begun, out), (t_v, t_begun, t_out), line, channel, width, S)
    else:
        target = tile % tiles * S.rows
        if v is not None:
            _tiled_sum(weights, (v, begun, out), line, target, channel, width, False, S)
        if t_v is not None:
            _tiled_sum(weights, (t_v, t_begun, t_out), line, target, channel, width, True, S)


@triton.jit(do_not_specialize=["h"])
def move_columns(weights, squares, h, w, BACK: tl.constexpr, S: tl.constexpr):
    """Copy the columns' slots to a square of queries and keys for each column, or back.

    One program per query, tile of columns and tile of keys.
    """
    w, keys = _number(w, weights), _number(squares.strides[1], squares)
    program, groups, key_tiles = tl.program_id(0), tl.cdiv(w, S.rows), tl.cdiv(h, S.channels)
    column = program % groups * S.rows + tl.arange(0, S.rows)[:, None]
    key = program // groups % key_tiles * S.channels + tl.arange(0, S.channels)[None, :]
    line = _Line(program // groups // key_tiles // h, column, w, h)
    query = program // groups // key_tiles % h
    pointers, exists = _slots(weights, line, query, key, S)
    slots = pointers, exists & (column < w)
    square = _at(squares, line, query, key, S), (column < w) & (key < keys)
    if BACK:
        _store(slots, _load(square))
    else:
        _store(square, _load(slots))
