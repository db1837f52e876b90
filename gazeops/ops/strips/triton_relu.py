"""The ReLU form's 1×1 convolution, whose input `relu(rows + cols)` is made tile by tile and never stored.

A map is read as a strip of height × width positions. The strips have their channels innermost.
"""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from gazeops.ops.strips import triton_tiles as tiles


@triton.jit
def _plane(height, width, S: tl.constexpr):
    """The pixels of a sample, in a way that tells Triton how wide its loads of an NCHW map can be."""
    return height * width // S.alignment * S.alignment


@triton.jit
def _hidden(rows, cols, pixel, exists, channel, plane, width, channels):
    line = pixel // width
    row = tiles.load_strip(rows, line, exists, channel, 0, channels, True)
    col = tiles.load_strip(cols, (pixel // plane - line) * width + pixel, exists, channel, 0, channels, True)
    total = row.to(tl.float32) + col.to(tl.float32)
    return tl.maximum(total, 0.0, tl.PropagateNan.ALL).to(row.dtype)


@triton.jit
def _sigmoid(x):
    """Triton's `exp` and its division take twice the instructions."""
    root = tl.rsqrt(1 + tl.exp2(x.to(tl.float32) * -1.4426950408889634))
    return root * root


@triton.jit
def _once(tile):
    """The same tile. Triton would compute it anew in the layout of each use, but not through a sum."""
    return tl.sum(tl.reshape(tile, (tile.shape[0], tile.shape[1], 1)), 2)


@triton.jit(do_not_specialize=tiles.SIZES)
def relu_gate(x, rows, cols, mix, bias, out, logits, batch, height, width, channels, S: tl.constexpr):
    tile, channel = tiles.split(tl.program_id(0), channels, S.channels)
    plane, pixel = _plane(height, width, S), tile * S.positions + tl.arange(0, S.positions)
    exists = pixel < batch * plane
    offsets, mask = tiles.in_strip(pixel, exists, channel, plane, channels, S.inputs_last)
    gated = tl.load(x + offsets, mask)
    total = tl.full((S.positions, S.channels), 0, tl.float32)
    total += tl.load(bias + channel, channel < channels, other=0.0).to(tl.float32)[None, :]
    for first in range(0, channels, S.depth):
        source = first + tl.arange(0, S.depth)
        hidden = _hidden(rows, cols, pixel, exists, source, plane, width, channels)
        mix_offsets, mix_mask = tiles.in_square(channel, source, channels)
        weights = tl.load(mix + mix_offsets, mix_mask, other=0.0).to(hidden.dtype)
        # A use of the sum makes Triton wait for it. Else the next turn overwrites `hidden` under the product.
        total = tl.fma(tiles.add_product(total, hidden, tl.trans(weights), S), 1.0, 0.0)
    logit = (total if S.inputs_last else tl.trans(total)).to(gated.dtype)
    tl.store(logits + offsets, logit, mask)
    tl.store(out + offsets, gated.to(tl.float32) * _sigmoid(logit), mask)


@triton.jit(do_not_specialize=tiles.SIZES)
def relu_ungate(
    grad, x, logits, rows, cols, mix, passed, partials, batch, height, width, channels, span, S: tl.constexpr
):
    """`partials` gets each part's gradients of the weight and the bias, and `passed` that of the logits.

    A program that has all channels goes on through the convolution, and passes the gradient of its input.
    """
    program, source = tiles.split(tl.program_id(0), channels, S.sources)
    part, target = tiles.split(program, channels, S.square)
    # Of the programs that share these targets, the first stores what they all compute.
    stored = tl.where(tl.program_id(0) % tl.cdiv(channels, S.sources) == 0, channels, 0)
    plane = _plane(height, width, S)
    mix_offsets, mix_mask = tiles.in_square(target, source, channels)
    if S.whole:
        weights = tl.load(mix + mix_offsets, mix_mask, other=0.0).to(x.dtype.element_ty)
    total = tl.full((S.square, S.sources), 0, tl.float32)
    incoming = tl.full((S.run, S.square) if S.inputs_last else (S.square, S.run), 0, tl.float32)
    for turn in range(tl.cdiv(tl.minimum(span, batch * plane - part * span), S.run)):
        pixel = (part * (span // S.run) + turn) * S.run + tl.arange(0, S.run)
        exists = pixel < batch * plane
        offsets, mask = tiles.in_strip(pixel, exists, target, plane, channels, S.inputs_last)
        g, gated = tl.load(grad + offsets, mask, other=0.0), tl.load(x + offsets, mask, other=0.0)
        gate = _sigmoid(tl.load(logits + offsets, mask, other=0.0))
        hidden = _hidden(rows, cols, pixel, exists, source, plane, width, channels)
        exact = _once(g.to(tl.float32) * gated.to(tl.float32) * (gate * (1 - gate)))
        incoming += exact
        d = exact.to(g.dtype) if S.inputs_last else tl.trans(exact.to(g.dtype))
        total = tiles.add_product(total, tl.trans(d), hidden, S)
        if S.whole:
            dhidden = tiles.add_product(None, d, weights, S)
            tiles.store_strip(passed, dhidden, pixel, exists, source, plane, channels, True)
        else:
            places, _ = tiles.in_strip(pixel, exists, target, plane, channels, True)
            tl.store(passed + places, d, exists[:, None] & (target < stored)[None, :])
    sums = partials + part.to(tl.int64) * (channels + 1) * channels
    tl.store(sums + mix_offsets, total, mix_mask)
    bias_sums = sums + channels.to(tl.int64) * channels + target
    tl.store(bias_sums, tl.sum(incoming, 0 if S.inputs_last else 1), target < stored)


@triton.jit(do_not_specialize=["pixels", "parts", "tiles_end"])
def relu_unmix(
    dlogits, mix, partials, dhidden, dmix, dbias, pixels, channels, parts, tiles_end, S: tl.constexpr
):
    """Backward through the convolution. The last programs add up the parts of `relu_ungate`."""
    program = tl.program_id(0)
    if program < tiles_end:
        tile, channel = tiles.split(program, channels, S.channels)
        pixel = tile * S.positions + tl.arange(0, S.positions)
        result = tl.full((S.positions, S.channels), 0, tl.float32)
        for first in range(0, channels, S.depth):
            target = first + tl.arange(0, S.depth)
            d = tiles.load_strip(dlogits, pixel, pixel < pixels, target, 0, channels, True)
            offsets, mask = tiles.in_square(target, channel, channels)
            result = tiles.add_product(result, d, tl.load(mix + offsets, mask, other=0.0).to(d.dtype), S)
        tiles.store_strip(dhidden, result, pixel, pixel < pixels, channel, 0, channels, True)
    else:
        size = channels.to(tl.int64) * channels
        index, total = tiles.add_parts(program - tiles_end, partials, parts, size + channels, S)
        tl.store(dmix + index, total, index < size)
        tl.store(dbias + (index - size), total, (index >= size) & (index < size + channels))
