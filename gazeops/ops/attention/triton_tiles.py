"""Device functions that the attention kernels share.

Memory is read in vectors: 16 bytes of a token's channels or, along the rows of an NCHW map, `S.planar`
neighbouring tokens of one channel. Strides and widths arrive as 16 times their number of vectors. Triton then
builds one binary for all shapes, and it has the widest loads.
"""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any, NamedTuple

import triton
import triton.language as tl

from gazeops.ops.triton_dot import dot

LOG2_E = tl.constexpr(1.4426950408889634)


class Sequence(NamedTuple):
    """One line of a tensor. Steps and sizes count elements."""

    first: Any
    token_step: Any
    channel_step: Any
    length: Any
    width: Any


@triton.jit
def elements(size, x):
    """Bytes to elements of `x`, in a way that shows the compiler what the result is a multiple of."""
    return size // 16 * (128 // x.data.dtype.element_ty.primitive_bitwidth)


@triton.jit
def sequence_of(x, index, lines, length, width, PLANAR: tl.constexpr = 0):
    sample, line = (index // lines).to(tl.int64), (index % lines).to(tl.int64)
    offset, step = sample * x.strides[0] + line * x.strides[1], x.strides[2]
    if PLANAR:
        first = x.data + offset // 16 * PLANAR
        return Sequence(first, 1, step // 16 * PLANAR, length // PLANAR * PLANAR, elements(width, x))
    else:
        return Sequence(x.data + elements(offset, x), elements(step, x), 1, length, elements(width, x))


@triton.jit
def _tile(x, token, channel, TOKENS: tl.constexpr, CHANNELS: tl.constexpr):
    """Pointers to the tile that starts at this token and channel, and which of them exist."""
    down, across = token + tl.arange(0, TOKENS)[:, None], channel + tl.arange(0, CHANNELS)[None, :]
    pointers = x.first + down.to(tl.int64) * x.token_step + across.to(tl.int64) * x.channel_step
    return pointers, (down < x.length) & (across < x.width)


@triton.jit
def load(x, token, channel, TOKENS: tl.constexpr, CHANNELS: tl.constexpr, wanted=True):
    """A tile, with zeros for what does not exist or is not wanted."""
    pointers, mask = _tile(x, token, channel, TOKENS, CHANNELS)
    return tl.load(pointers, mask & wanted, other=0.0)


@triton.jit
def sum_so_far(x, token, channel, TOKENS: tl.constexpr, CHANNELS: tl.constexpr, begun):
    """The accumulator to start a product from: what was stored here if `begun`, else zeros.

    Each tile belongs to one program, so adding to it needs no atomics. Loaded ahead of the product and not
    after it, the tile is prefetched like the operands.
    """
    return load(x, token, channel, TOKENS, CHANNELS, begun).to(tl.float32)


@triton.jit
def store(x, token, channel, values):
    # Not the expressions of `_tile`: the pipeliner would keep those of a prefetch in registers until here.
    down, across = tl.arange(0, values.shape[0])[:, None], tl.arange(0, values.shape[1])[None, :]
    corner = x.first + (tl.cast(token, tl.int64) * x.token_step + tl.cast(channel, tl.int64) * x.channel_step)
    pointers = corner + down.to(tl.int64) * x.token_step + across.to(tl.int64) * x.channel_step
    tl.store(pointers, values, (down < x.length - token) & (across < x.width - channel))


@triton.jit
def split(lse):
    """A float64 log-sum-exp as the nearest float32 and the rest."""
    nearest = lse.to(tl.float32)
    return nearest, (lse - nearest).to(tl.float32)


@triton.jit
def pair(low, high):
    """Two float32s in one 64-bit word."""
    return high.to(tl.uint32, bitcast=True).to(tl.int64) << 32 | low.to(tl.uint32, bitcast=True).to(tl.int64)


@triton.jit
def low_half(word):
    return word.to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def product(a, b, acc, S: tl.constexpr):
    if S.chains > 1 and S.precision == "ieee":
        chain = tl.arange(0, a.shape[1]) % S.chains
        total = tl.full((a.shape[0], b.shape[1]), 0, tl.float32)
        for i in range(S.chains):
            terms = tl.where(chain[None, :] == i, a, 0.0), tl.where(chain[:, None] == i, b, 0.0)
            # Triton would fold a plain + into the chain.
            total = tl.fma(dot(*terms, None, "ieee"), 1.0, total)
        return total if acc is None else acc + total
    else:
        return dot(a, b, acc, tl.constexpr(S.precision))


@triton.jit
def wide_product(a, b, a_token, b_token, ROWS: tl.constexpr, COLS: tl.constexpr, S: tl.constexpr):
    """A tile of a·bᵀ, summed slice by slice of the channels."""
    total = tl.full((ROWS, COLS), 0, tl.float32)
    for channel in range(0, a.width, S.v_width):
        a_slice = load(a, a_token, channel, ROWS, S.v_width)
        b_slice = load(b, b_token, channel, COLS, S.v_width)
        total = product(a_slice, tl.trans(b_slice), total, S)
    return total


@triton.jit
def mask_of(mask, index, lines, queries, keys, S: tl.constexpr):
    """A sequence's `attn_mask`, with queries as tokens and keys as channels. Its strides count elements."""
    if S.masked:
        sample, line = (index // lines).to(tl.int64), (index % lines).to(tl.int64)
        first = mask.data + (sample * mask.strides[0] + line * mask.strides[1])
        return Sequence(first, mask.strides[2], mask.strides[3], queries, keys)
    else:
        return 0


@triton.jit
def addends(mask, query, key):
    """What the mask adds to the scores at these positions, and -inf for padding."""
    pointers = mask.first + query.to(tl.int64) * mask.token_step + key.to(tl.int64) * mask.channel_step
    found = tl.load(pointers, (query < mask.length) & (key < mask.width), other=0)
    if found.dtype.is_floating():
        return found.to(tl.float32) + tl.where(key < mask.width, 0.0, -float("inf"))
    else:
        return tl.where(found != 0, 0.0, -float("inf"))


@triton.jit
def scores(a, b, query, key, keys, scale, columns, mask, S: tl.constexpr):
    """scale * a·bᵀ + mask in float32, with -inf for padding and, in a column, for the pixel itself.

    `query` and `key` are the positions, shaped to broadcast along the axis that each lies on.
    """
    if S.masked:
        found = product(a, tl.trans(b), None, S) * scale + addends(mask, query, key)
    else:
        found = product(a, tl.trans(b), None, S) * scale + tl.where(key < keys, 0.0, -float("inf"))
        if columns:
            found = tl.where(query == key, -float("inf"), found)
    return found


@triton.jit
def exp(x):
    # Callers subtract first. Folding log2(e) into the scale would save a product but ruin large scores.
    return tl.exp2(x * LOG2_E)


@triton.jit
def tail_start(length, TILE: tl.constexpr, TAIL: tl.constexpr):
    """Where whole tiles end: what is left after them, if anything, fits in one tail tile."""
    return (length - TAIL + TILE - 1) // TILE * TILE
