"""The projected norm's passes over the maps, which are dense [pixels, channels]. See projected.py.

The mask has a bit for each element, in 32-bit words.
"""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl


@triton.jit
def _rows(tile, pixels, ROWS: tl.constexpr):
    row = tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return row, row < pixels


@triton.jit(do_not_specialize=["pixels", "parts"])
def sum_products(partials, x, grad, second_grad, mask, passed, pixels, outputs, parts, S: tl.constexpr):
    """xᵀ·g, and in a last row Σg, for each part of the pixels. g is what the mask leaves of the gradients.

    It starts at the end of the maps, which their writer has left in the L2.
    """
    part, block = tl.program_id(0) // (outputs // S.outputs), tl.program_id(0) % (outputs // S.outputs)
    source, channel = tl.arange(0, S.inputs), block * S.outputs + tl.arange(0, S.outputs)
    word = block * (S.outputs // 32) + tl.arange(0, S.outputs // 32)
    products = tl.full((S.inputs, S.outputs), 0, tl.float32)
    sums = tl.full((S.pixels, S.outputs), 0, tl.float32)
    tiles = tl.cdiv(pixels, S.pixels)
    for turn in tl.range(part, tiles, parts, num_stages=S.stages):
        row, inside = _rows(tiles - 1 - turn, pixels, S.pixels)
        offsets = row * outputs + channel[None, :]
        # Adding 0 takes g through registers. Else Triton 3.6 refills its buffer while the product reads it.
        second = 0.0
        if second_grad is not None:
            second = tl.load(second_grad + offsets, inside, other=0.0).to(tl.float32)
        g = (tl.load(grad + offsets, inside, other=0.0).to(tl.float32) + second).to(grad.dtype.element_ty)
        if mask is not None:
            words = tl.load(mask + row * (outputs // 32) + word[None, :], inside, other=0)
            bits = (words[:, :, None] >> tl.arange(0, 32)[None, None, :]) & 1
            g = tl.where(tl.reshape(bits, S.pixels, S.outputs) != 0, g, tl.zeros_like(g))
        if passed is not None:
            tl.store(passed + offsets, g, inside)
        sums += g.to(tl.float32)
        narrow = tl.load(x + row * S.inputs + source[None, :], inside, other=0.0)
        products = tl.dot(tl.trans(narrow), g, products)
    partials += part.to(tl.int64) * (S.inputs + 1) * outputs
    tl.store(partials + source[:, None] * outputs + channel[None, :], products)
    tl.store(partials + S.inputs * outputs + channel, tl.sum(sums, 0))


@triton.jit(do_not_specialize=["pixels", "parts"])
def project(out, mask, x, residual, matrix, affine, pixels, outputs, parts, S: tl.constexpr):
    """A program keeps its block of the matrix, and takes one part of the pixels."""
    part, block = tl.program_id(0) // (outputs // S.outputs), tl.program_id(0) % (outputs // S.outputs)
    source, channel = tl.arange(0, S.inputs), block * S.outputs + tl.arange(0, S.outputs)
    word = block * (S.outputs // 32) + tl.arange(0, S.outputs // 32)
    weights = tl.load(matrix + source[:, None] + channel[None, :] * S.inputs)
    scale, shift = tl.load(affine + channel)[None, :], tl.load(affine + outputs + channel)[None, :]
    for tile in tl.range(part, tl.cdiv(pixels, S.pixels), parts, num_stages=S.stages):
        row, inside = _rows(tile, pixels, S.pixels)
        offsets = row * outputs + channel[None, :]
        y = tl.dot(tl.load(x + row * S.inputs + source[None, :], inside, other=0.0), weights) * scale + shift
        if residual is not None:
            y += tl.load(residual + offsets, inside, other=0.0).to(tl.float32)
        if mask is not None:
            bits = tl.where(y <= 0, 0, (1 << tl.arange(0, S.outputs) % 32)[None, :])
            words = tl.sum(tl.reshape(bits, S.pixels, S.outputs // 32, 32), 2)
            tl.store(mask + row * (outputs // 32) + word[None, :], words, inside)
            y = tl.where(y <= 0, 0.0, y)
        tl.store(out + offsets, y.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["pixels"])
def input_gradient(x_grad, grad, x, factors, constant, pixels, outputs, S: tl.constexpr):
    """[grad, x]·factors + constant. With frozen statistics there is neither x's part nor a constant."""
    row, inside = _rows(tl.program_id(0), pixels, S.pixels)
    source, inner = tl.arange(0, S.inputs)[None, :], tl.arange(0, S.outputs)
    total = tl.full((S.pixels, S.inputs), 0, tl.float32)
    for first in range(0, outputs if constant is None else outputs + S.inputs, S.outputs):
        start = tl.where(first < outputs, grad + first, x + (first - outputs))
        length = tl.where(first < outputs, outputs, S.inputs)
        left = tl.load(start + row * length + inner[None, :], inside, other=0.0)
        total = tl.dot(left, tl.load(factors + (first + inner[:, None]) * S.inputs + source), total)
    if constant is not None:
        total += tl.load(constant + source)
    tl.store(x_grad + row * S.inputs + source, total.to(x_grad.dtype.element_ty), inside)
