"""The strip branches' forward kernels. The norms need the whole batch, which parts the last two."""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from gazeops.ops.strips import triton_tiles as tiles


@triton.jit
def reorder(weight1, weight2, reordered1, reordered2, inputs, outputs, S: tl.constexpr):
    tiles.reorder_part(tl.program_id(0), weight1, weight2, reordered1, reordered2, inputs, outputs, S)


@triton.jit(do_not_specialize=tiles.SIZES)
def convolve(
    rows, cols, weight1, weight2, convolved, partials,
    batch, height, width, inputs, outputs, span, S: tl.constexpr,
):  # fmt: skip
    """A program convolves a part for a tile of channels. `partials` is [parts, (mean, squares), outputs]."""
    part, channel = tiles.split(tl.program_id(0), outputs, S.channels)
    side, start = tiles.locate(part, span, batch, height)
    strip, weight = tiles.of_side(side, rows, cols), tiles.of_side(side, weight1, weight2)
    length = tiles.of_side(side, height, width)
    end = tl.minimum(start + span, batch * length)
    mean = tl.full((S.channels,), 0, tl.float32)
    squares = mean  # of the distances from the mean; plain sums of squares would cancel
    for top in range(start, end, S.positions - 2):
        y, position, owned = tiles.convolve_tile(
            strip, weight, top, channel, batch * length, length, outputs, inputs, S.inputs_last, False, S
        )
        mask = owned[:, None] & (channel < outputs)[None, :]
        tl.store(convolved + tiles.in_matrix(side, position, channel, batch, height, outputs), y, mask)
        if S.live:
            count = tl.minimum(end - top, S.positions - 2).to(tl.float32)
            own_mean = tl.div_rn(tl.sum(tl.where(mask, y, 0.0), 0), count)
            distance = tl.where(mask, y - own_mean[None, :], 0.0)
            seen, gap = tl.cast(top - start, tl.float32), own_mean - mean
            step = gap * tl.div_rn(count, seen + count)
            mean += step
            squares += tl.sum(distance * distance, 0) + step * (gap * seen)
    if S.live:
        tl.store(partials + 2 * part * outputs + channel, mean, channel < outputs)
        tl.store(partials + (2 * part + 1) * outputs + channel, squares, channel < outputs)


@triton.jit
def _statistics(means, variances, partials, side, channel, count, row_count, outputs, span, S: tl.constexpr):
    """The mean and the variance that normalise these channels."""
    mask = channel < outputs
    if S.live:
        own, squares, size = tiles.load_parts(partials, side, channel, count, row_count, outputs, 2, span, S)
        # Distances from the first part's mean keep their digits when the mean dwarfs the spread.
        pivot = tl.load(partials + 2 * side * tl.cdiv(row_count, span) * outputs + channel, mask, other=0.0)
        distance = own - pivot[None, :]
        offset = tl.sum(size * distance, 0) / count
        variance = tl.sum(squares + size * distance * distance, 0) / count - offset * offset
        return pivot + offset, tl.where(mask, variance, 1.0)
    else:
        mean, variance = (
            tl.load(means + channel, mask, other=0.0),
            tl.load(variances + channel, mask, other=1.0),
        )
        return mean.to(tl.float32), variance.to(tl.float32)


@triton.jit(do_not_specialize=tiles.SIZES)
def normalise(
    row_out, col_out, statistics, convolved, partials,
    scale1, shift1, mean1, var1, batches1, scale2, shift2, mean2, var2, batches2, mix, bias,
    momentum1, momentum2, eps, batch, height, width, outputs, span, S: tl.constexpr,
):  # fmt: skip
    """The first programs record the statistics. Each of the others makes one tile of the result.

    Every program adds up the parts' statistics for itself, which is quicker than a launch to do it once.
    """
    program, recorders = tl.program_id(0), 2 * tl.cdiv(outputs, S.depth)
    if program < recorders:
        side, own = tiles.split(program, outputs, S.depth)
        means, variances = tiles.of_side(side, mean1, mean2), tiles.of_side(side, var1, var2)
        count = batch * tiles.of_side(side, height, width)
        if S.live:
            batches = tiles.of_side(side, batches1, batches2) + own
            old_mean, old_variance = (
                tl.load(means + own, own < outputs),
                tl.load(variances + own, own < outputs),
            )
            seen = tl.load(batches, own == 0)
        own_mean, own_variance = _statistics(
            means, variances, partials, side, own, count, batch * height, outputs, span, S
        )
        if S.live:
            own_variance *= tl.div_rn(count.to(tl.float32), (count - 1).to(tl.float32))
            momentum = tiles.of_side(side, momentum1, momentum2)
            tl.debug_barrier()  # several warps may read an average that one of them writes
            tl.store(
                means + own, (1 - momentum) * old_mean.to(tl.float32) + momentum * own_mean, own < outputs
            )
            moved = (1 - momentum) * old_variance.to(tl.float32) + momentum * own_variance
            tl.store(variances + own, moved, own < outputs)
            tl.store(batches, seen + 1, own == 0)
        tl.store(statistics + 2 * side * outputs + own, own_mean, own < outputs)
        tl.store(statistics + (2 * side + 1) * outputs + own, own_variance, own < outputs)
    else:
        tile, channel = tiles.split(program - recorders, outputs, S.channels)
        side, top = tiles.locate(tile, S.positions, batch, height)
        means, variances = tiles.of_side(side, mean1, mean2), tiles.of_side(side, var1, var2)
        scales, shifts = tiles.of_side(side, scale1, scale2), tiles.of_side(side, shift1, shift2)
        length = tiles.of_side(side, height, width)
        position, count = top + tl.arange(0, S.positions), batch * length
        result = tl.full((S.positions, S.channels), 0, tl.float32)
        if S.mixes:
            result += tl.load(bias + channel, channel < tiles.of_side(side, outputs, 0), other=0.0).to(
                tl.float32
            )[None, :]
        # Without the 1×1 convolution there is one turn, on the program's own channels.
        for first in range(0, outputs if S.mixes else 1, S.depth):
            source = first + tl.arange(0, S.depth) if S.mixes else channel
            offsets = tiles.in_matrix(side, position, source, batch, height, outputs)
            y = tl.load(
                convolved + offsets, (position < count)[:, None] & (source < outputs)[None, :], other=0.0
            )
            scale = tl.load(scales + source, source < outputs, other=0.0).to(tl.float32)
            shift = tl.load(shifts + source, source < outputs, other=0.0).to(tl.float32)
            if S.mixes:
                mix_offsets, mix_mask = tiles.in_square(channel, source, outputs)
                weights = tl.load(mix + mix_offsets, mix_mask, other=0.0).to(row_out.dtype.element_ty)
            mean, variance = _statistics(
                means, variances, partials, side, source, count, batch * height, outputs, span, S
            )
            z = (y - mean[None, :]) * (scale * tl.rsqrt(variance + eps))[None, :] + shift[None, :]
            result = tiles.add_product(result, z.to(weights.dtype), tl.trans(weights), S) if S.mixes else z
        out = tiles.of_side(side, row_out, col_out)
        tiles.store_strip(out, result, position, position < count, channel, length, outputs, S.outputs_last)
