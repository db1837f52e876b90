"""What the strip branches' kernels share: where a program works, and how it reads and writes its tiles.

A side is the rows (0) or the columns (1). Its positions are counted through all samples, and a tile is
[positions, channels]. A matrix in between two kernels holds the rows' positions, then the columns'.
"""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from gazeops.ops.triton_dot import dot

# Binaries must not depend on these.
SIZES = ["batch", "height", "width", "span"]


@triton.jit
def split(program, channels, TILE: tl.constexpr):
    """What is left of a program's number, and its tile of channels."""
    tiles = tl.cdiv(channels, TILE)
    return program // tiles, program % tiles * TILE + tl.arange(0, TILE)


@triton.jit
def locate(part, span, batch, height):
    """The side and the first position of a part, when each side is cut into parts of `span` positions."""
    row_parts = tl.cdiv(batch * height, span)
    side = (part >= row_parts).to(tl.int32)
    return side, (part - side * row_parts) * span


@triton.jit
def of_side(side, for_rows, for_cols):
    return tl.where(side == 0, for_rows, for_cols)


@triton.jit
def in_matrix(side, position, channel, batch, height, channels):
    return (side * batch * height + position).to(tl.int64)[:, None] * channels + channel[None, :]


@triton.jit
def in_strip(position, wanted, channel, length, channels, CHANNELS_LAST: tl.constexpr):
    """Offsets and a mask, with the axis that is contiguous in memory last: Triton's threads run along it."""
    if CHANNELS_LAST:
        offsets = position.to(tl.int64)[:, None] * channels + channel[None, :]
        return offsets, wanted[:, None] & (channel < channels)[None, :]
    else:
        first = (position // length).to(tl.int64) * channels * length + position % length
        offsets = channel.to(tl.int64)[:, None] * length + first[None, :]
        return offsets, (channel < channels)[:, None] & wanted[None, :]


@triton.jit
def load_strip(strip, position, wanted, channel, length, channels, CHANNELS_LAST: tl.constexpr):
    offsets, mask = in_strip(position, wanted, channel, length, channels, CHANNELS_LAST)
    tile = tl.load(strip + offsets, mask, other=0.0)
    return tile if CHANNELS_LAST else tl.trans(tile)


@triton.jit
def store_strip(strip, tile, position, wanted, channel, length, channels, CHANNELS_LAST: tl.constexpr):
    offsets, mask = in_strip(position, wanted, channel, length, channels, CHANNELS_LAST)
    tile = tile.to(strip.dtype.element_ty)
    tl.store(strip + offsets, tile if CHANNELS_LAST else tl.trans(tile), mask)


@triton.jit
def in_weight(target, source, tap, inputs, outputs, CHANNELS_LAST: tl.constexpr):
    """The offsets of one tap for [target, source] channels, and a mask."""
    within = tap * inputs + source if CHANNELS_LAST else 3 * source + tap
    offsets = target.to(tl.int64)[:, None] * (3 * inputs) + within[None, :]
    return offsets, (target < outputs)[:, None] & (source < inputs)[None, :]


@triton.jit
def in_square(target, source, channels):
    """Offsets into a 1×1 convolution's weight, and a mask."""
    offsets = target.to(tl.int64)[:, None] * channels + source[None, :]
    return offsets, (target < channels)[:, None] & (source < channels)[None, :]


@triton.jit
def add_product(total, a, b, S: tl.constexpr):
    if S.precision == "ieee" and a.dtype == tl.float32:
        # Summed apart, because one long chain loses digits. Triton would fold a plain + into the chain.
        return tl.fma(dot(a, b, None, tl.constexpr(S.precision)), 1.0, total)
    else:
        return dot(a, b, total, tl.constexpr(S.precision))


@triton.jit
def load_parts(partials, side, channel, count, row_count, channels, pitch, span, S: tl.constexpr):
    """The first two sums that each part of a side has left, as [parts, channels], and the parts' sizes."""
    part = tl.arange(0, S.parts)[:, None]
    size = tl.maximum(tl.minimum(count - part * span, span).to(tl.float32), 0.0)
    pointers = partials + (side * tl.cdiv(row_count, span) + part) * (pitch * channels) + channel[None, :]
    mask = (size > 0) & (channel < channels)[None, :]
    return tl.load(pointers, mask, other=0.0), tl.load(pointers + channels, mask, other=0.0), size


@triton.jit
def add_parts(program, partials, parts, size, S: tl.constexpr):
    """Some columns of a [parts, size] matrix, and their sums."""
    index = program.to(tl.int64) * S.flat + tl.arange(0, S.flat)
    total = tl.full((S.stack, S.flat), 0, tl.float32)
    for first in range(0, parts, S.stack):
        part = first + tl.arange(0, S.stack)[:, None]
        mask = (part < parts) & (index < size)[None, :]
        total += tl.load(partials + part * size + index[None, :], mask, other=0.0)
    return index, tl.sum(total, 0)


@triton.jit
def _load_tap(weight, tap, channel, summed, channels, depth, BACKWARD: tl.constexpr):
    """[summed, channel] of a channels_last weight. Backward swaps its two sides, and its outer taps."""
    if BACKWARD:
        offsets, mask = in_weight(summed, channel, 2 - tap, channels, depth, True)
        return tl.load(weight + offsets, mask, other=0.0)
    else:
        offsets, mask = in_weight(channel, summed, tap, depth, channels, True)
        return tl.trans(tl.load(weight + offsets, mask, other=0.0))


@triton.jit
def convolve_tile(
    strip, weight, top, channel, count, length, channels, depth,
    CHANNELS_LAST: tl.constexpr, BACKWARD: tl.constexpr, S: tl.constexpr,
):  # fmt: skip
    """The convolution of a strip of `depth` channels from `top` on; its positions; which of them count.

    The three products are shifted, not the strip, which is then read only once. The tile's ends are lost.
    """
    slot = tl.arange(0, S.positions)
    position = top - 1 + slot
    exists, place = (position >= 0) & (position < count), position % length
    before = tl.full((S.positions, S.channels), 0, tl.float32)
    centre, after = before, before
    for first in range(0, depth, S.depth):
        summed = first + tl.arange(0, S.depth)
        x = load_strip(strip, position, exists, summed, length, depth, CHANNELS_LAST)
        tap0 = _load_tap(weight, 0, channel, summed, channels, depth, BACKWARD).to(x.dtype)
        tap1 = _load_tap(weight, 1, channel, summed, channels, depth, BACKWARD).to(x.dtype)
        tap2 = _load_tap(weight, 2, channel, summed, channels, depth, BACKWARD).to(x.dtype)
        before = add_product(before, x, tap0, S)
        centre = add_product(centre, x, tap1, S)
        after = add_product(after, x, tap2, S)
    slots = tl.broadcast_to(slot[:, None], (S.positions, S.channels))
    before = tl.where(place[:, None] > 0, tl.gather(before, tl.maximum(slots - 1, 0), 0), 0.0)
    after = tl.gather(after, tl.minimum(slots + 1, S.positions - 1), 0)
    result = before + centre + tl.where(place[:, None] < length - 1, after, 0.0)
    return result, position, exists & (slot > 0) & (slot < S.positions - 1)


@triton.jit
def reorder_part(program, weight1, weight2, reordered1, reordered2, inputs, outputs, S: tl.constexpr):
    """Copies some of two NCHW weights to channels_last, which products can load in wide pieces."""
    size = tl.cast(outputs, tl.int64) * inputs
    side, pair = program % 2, (program // 2).to(tl.int64) * S.pairs + tl.arange(0, S.pairs)
    weight = of_side(side, weight1, weight2) + 3 * pair
    out = of_side(side, reordered1, reordered2) + 2 * inputs * (pair // inputs) + pair
    mask = pair < size
    tap0, tap1, tap2 = tl.load(weight, mask), tl.load(weight + 1, mask), tl.load(weight + 2, mask)
    tl.store(out, tap0, mask)
    tl.store(out + inputs, tap1, mask)
    tl.store(out + 2 * inputs, tap2, mask)
