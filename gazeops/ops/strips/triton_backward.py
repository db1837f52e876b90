"""The strip branches' three backward kernels. Each gives several jobs to ranges of its programs.

The first leaves `dnorm`, the gradient of the norms' outputs. Its `partials` are [parts, 3, outputs]: each
part's sums of `dnorm`, of `dnorm` times the standardised convolution, and of the incoming gradient. The
second leaves `dconvolved`, in the strips' dtype, so that the third has nothing but matrix products.
"""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from gazeops.ops.strips import triton_tiles as tiles


@triton.jit
def _kept_statistics(statistics, side, channel, count, outputs, eps, S: tl.constexpr):
    """The mean and the inverse deviation that forward used."""
    mean = tl.load(statistics + 2 * side * outputs + channel, channel < outputs, other=0.0)
    variance = tl.load(statistics + (2 * side + 1) * outputs + channel, channel < outputs, other=1.0)
    if S.live:
        variance *= tl.div_rn((count - 1).to(tl.float32), count.to(tl.float32))
    return mean, tl.rsqrt(variance + eps)


@triton.jit
def _norm_output_gradient(
    program, row_grad, col_grad, mix, statistics, convolved, dnorm, partials,
    eps, batch, height, width, outputs, span, S: tl.constexpr,
):  # fmt: skip
    part, channel = tiles.split(program, outputs, S.channels)
    side, start = tiles.locate(part, span, batch, height)
    grad, length = tiles.of_side(side, row_grad, col_grad), tiles.of_side(side, height, width)
    mean, inverse = _kept_statistics(statistics, side, channel, batch * length, outputs, eps, S)
    total = tl.full((S.positions, S.channels), 0, tl.float32)
    moment, incoming = total, total
    for top in range(start, tl.minimum(start + span, batch * length), S.positions):
        position = top + tl.arange(0, S.positions)
        exists = position < batch * length
        offsets = tiles.in_matrix(side, position, channel, batch, height, outputs)
        mask = exists[:, None] & (channel < outputs)[None, :]
        y = tl.load(convolved + offsets, mask, other=0.0)
        d = tiles.load_strip(grad, position, exists, channel, length, outputs, S.grads_last).to(tl.float32)
        if S.mixes:
            incoming += d
            d = tl.full((S.positions, S.channels), 0, tl.float32)
            for first in range(0, outputs, S.depth):
                target = first + tl.arange(0, S.depth)
                g = tiles.load_strip(grad, position, exists, target, length, outputs, S.grads_last)
                mix_offsets, mix_mask = tiles.in_square(target, channel, outputs)
                d = tiles.add_product(d, g, tl.load(mix + mix_offsets, mix_mask, other=0.0).to(g.dtype), S)
        tl.store(dnorm + offsets, d, mask)
        total += d
        moment += d * ((y - mean[None, :]) * inverse[None, :])
    sums = partials + 3 * part * outputs + channel
    tl.store(sums, tl.sum(total, 0), channel < outputs)
    tl.store(sums + outputs, tl.sum(moment, 0), channel < outputs)
    if S.mixes:
        tl.store(sums + 2 * outputs, tl.sum(incoming, 0), channel < outputs)


@triton.jit
def _mix_gradient_part(
    program, row_grad, col_grad, scale1, shift1, scale2, shift2, statistics, convolved, mix_partials,
    eps, batch, height, width, outputs, mix_span, S: tl.constexpr,
):  # fmt: skip
    program, source = tiles.split(program, outputs, S.square)
    part, target = tiles.split(program, outputs, S.square)
    side, start = tiles.locate(part, mix_span, batch, height)
    grad, length = tiles.of_side(side, row_grad, col_grad), tiles.of_side(side, height, width)
    mean, inverse = _kept_statistics(statistics, side, source, batch * length, outputs, eps, S)
    factor = inverse * tl.load(tiles.of_side(side, scale1, scale2) + source, source < outputs, other=0.0).to(
        tl.float32
    )
    shift = tl.load(tiles.of_side(side, shift1, shift2) + source, source < outputs, other=0.0).to(tl.float32)
    total = tl.full((S.square, S.square), 0, tl.float32)
    for top in range(start, tl.minimum(start + mix_span, batch * length), S.run):
        position = top + tl.arange(0, S.run)
        exists = position < batch * length
        g = tiles.load_strip(grad, position, exists, target, length, outputs, S.grads_last)
        offsets = tiles.in_matrix(side, position, source, batch, height, outputs)
        y = tl.load(convolved + offsets, exists[:, None] & (source < outputs)[None, :], other=0.0)
        z = tl.where(exists[:, None], (y - mean[None, :]) * factor[None, :] + shift[None, :], 0.0)
        total = tiles.add_product(total, tl.trans(g), z.to(g.dtype), S)
    mix_offsets, mix_mask = tiles.in_square(target, source, outputs)
    tl.store(mix_partials + part.to(tl.int64) * outputs * outputs + mix_offsets, total, mix_mask)


@triton.jit(do_not_specialize=[*tiles.SIZES, "mix_span", "mix_programs"])
def unmix(
    row_grad, col_grad, scale1, shift1, scale2, shift2, mix, statistics, convolved,
    dnorm, partials, mix_partials,
    eps, batch, height, width, outputs, span, mix_span, mix_programs, S: tl.constexpr,
):  # fmt: skip
    """Backward through the 1×1 convolution, up to the sums that the norms' backward waits for."""
    program = tl.program_id(0)
    norm_programs = tl.num_programs(0) - mix_programs
    if program < norm_programs:
        _norm_output_gradient(
            program, row_grad, col_grad, mix, statistics, convolved, dnorm, partials,
            eps, batch, height, width, outputs, span, S,
        )  # fmt: skip
    elif S.mixes:
        _mix_gradient_part(
            program - norm_programs, row_grad, col_grad, scale1, shift1, scale2, shift2, statistics,
            convolved, mix_partials, eps, batch, height, width, outputs, mix_span, S,
        )  # fmt: skip


@triton.jit
def _norm_input_gradient(
    program, scale1, scale2, statistics, convolved, dnorm, partials,
    dconvolved, dscale1, dshift1, dscale2, dshift2, dbias,
    eps, batch, height, width, outputs, span, S: tl.constexpr,
):  # fmt: skip
    tile, channel = tiles.split(program, outputs, S.channels)
    side, top = tiles.locate(tile, S.positions, batch, height)
    position, count = top + tl.arange(0, S.positions), batch * tiles.of_side(side, height, width)
    offsets = tiles.in_matrix(side, position, channel, batch, height, outputs)
    wanted = channel < outputs
    mask = (position < count)[:, None] & wanted[None, :]
    d = tl.load(dnorm + offsets, mask)
    if S.live:
        y = tl.load(convolved + offsets, mask)
    scale = tl.load(tiles.of_side(side, scale1, scale2) + channel, wanted).to(tl.float32)
    totals, moments, size = tiles.load_parts(
        partials, side, channel, count, batch * height, outputs, 3, span, S
    )
    mean, inverse = _kept_statistics(statistics, side, channel, count, outputs, eps, S)
    total, moment = tl.sum(totals, 0), tl.sum(moments, 0)
    if S.live:
        d -= (total / count)[None, :] + (y - mean[None, :]) * (inverse * moment / count)[None, :]
    tl.store(dconvolved + offsets, d * (inverse * scale)[None, :], mask)
    if top == 0:
        tl.store(tiles.of_side(side, dshift1, dshift2) + channel, total, wanted)
        tl.store(tiles.of_side(side, dscale1, dscale2) + channel, moment, wanted)
        if S.mixes:
            part = tl.arange(0, S.parts)[:, None]
            wanted = channel < tiles.of_side(side, outputs, 0)
            pointers = partials + (3 * part + 2) * outputs + channel[None, :]
            incoming = tl.load(pointers, (size > 0) & wanted[None, :], other=0.0)
            tl.store(dbias + channel, tl.sum(incoming, 0), wanted)


@triton.jit(do_not_specialize=[*tiles.SIZES, "mix_parts", "norms_end", "mix_end"])
def unnormalise(
    weight1, scale1, weight2, scale2, statistics, convolved, dnorm, partials, mix_partials,
    dconvolved, reordered1, reordered2, dscale1, dshift1, dscale2, dshift2, dmix, dbias,
    eps, batch, height, width, inputs, outputs, span, mix_parts, norms_end, mix_end, S: tl.constexpr,
):  # fmt: skip
    """Backward through the norms. Later programs finish `dmix`, and reorder NCHW weights for `unconvolve`."""
    program = tl.program_id(0)
    if program < norms_end:
        _norm_input_gradient(
            program, scale1, scale2, statistics, convolved, dnorm, partials,
            dconvolved, dscale1, dshift1, dscale2, dshift2, dbias,
            eps, batch, height, width, outputs, span, S,
        )  # fmt: skip
    elif program < mix_end:
        if S.mixes:
            size = outputs.to(tl.int64) * outputs
            index, total = tiles.add_parts(program - norms_end, mix_partials, mix_parts, size, S)
            tl.store(dmix + index, total, index < size)
    elif not S.weights_last:
        tiles.reorder_part(program - mix_end, weight1, weight2, reordered1, reordered2, inputs, outputs, S)


@triton.jit
def _weight_gradient(
    program,
    rows,
    cols,
    dconvolved,
    dweight1,
    dweight2,
    batch,
    height,
    width,
    inputs,
    outputs,
    S: tl.constexpr,
):
    """A program walks a whole side for one tap, as no later launch could add up parts."""
    tap = program % 3
    program, source = tiles.split(program // 3, inputs, S.sources)
    side, target = tiles.split(program, outputs, S.square)
    strip, length = tiles.of_side(side, rows, cols), tiles.of_side(side, height, width)
    total = tl.full((S.square, S.sources), 0, tl.float32)
    for top in range(0, batch * length, S.run):
        position = top + tl.arange(0, S.run)
        exists, place = position < batch * length, position % length + (tap - 1)
        offsets = tiles.in_matrix(side, position, target, batch, height, outputs)
        dy = tl.load(dconvolved + offsets, exists[:, None] & (target < outputs)[None, :], other=0.0)
        inside = exists & (place >= 0) & (place < length)
        x = tiles.load_strip(strip, position + (tap - 1), inside, source, length, inputs, S.inputs_last)
        total = tiles.add_product(total, tl.trans(dy), x, S)
    weight_offsets, mask = tiles.in_weight(target, source, tap, inputs, outputs, S.weights_last)
    tl.store(tiles.of_side(side, dweight1, dweight2) + weight_offsets, total, mask)


@triton.jit(do_not_specialize=[*tiles.SIZES, "weights_end"])
def unconvolve(
    rows, cols, weight1, weight2, dconvolved, drows, dcols, dweight1, dweight2,
    batch, height, width, inputs, outputs, weights_end, S: tl.constexpr,
):  # fmt: skip
    """Backward through the convolutions, whose weights come in channels_last."""
    program = tl.program_id(0)
    if program < weights_end:
        _weight_gradient(
            program, rows, cols, dconvolved, dweight1, dweight2, batch, height, width, inputs, outputs, S
        )
    else:
        tile, channel = tiles.split(program - weights_end, inputs, S.channels)
        side, top = tiles.locate(tile, S.positions - 2, batch, height)
        weight, length = tiles.of_side(side, weight1, weight2), tiles.of_side(side, height, width)
        dy = dconvolved + (side * batch * height).to(tl.int64) * outputs
        result, position, owned = tiles.convolve_tile(
            dy, weight, top, channel, batch * length, length, inputs, outputs, True, True, S
        )
        out = tiles.of_side(side, drows, dcols)
        tiles.store_strip(out, result, position, owned, channel, length, inputs, S.outputs_last)
