"""The kernels of layer.py, on dense [tokens, width] matrices. A program holds whole rows."""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl


@triton.jit
def _place(tile, tokens, width, S: tl.constexpr):
    row, column = tl.cast(tile, tl.int64) * S.pixels + tl.arange(0, S.pixels), tl.arange(0, S.inputs)[None, :]
    return row[:, None] * width + column, (row < tokens)[:, None] & (column < width)


@triton.jit
def _standardise(x, inside, width, eps):
    centred = tl.where(inside, x - tl.sum(x, 1, keep_dims=True) / width, 0.0)
    inverse = tl.rsqrt(tl.sum(centred * centred, 1, keep_dims=True) / width + eps)
    return tl.where(inside, centred * inverse, 0.0), inverse


@triton.jit
def _vector(vector, width, S: tl.constexpr):
    column = tl.arange(0, S.inputs)[None, :]
    return tl.load(vector + column, column < width, other=0.0)


@triton.jit(do_not_specialize=["tokens"])
def add_and_normalise(total, out, x, branch, weight, bias, eps, tokens, width, S: tl.constexpr):
    offsets, inside = _place(tl.program_id(0), tokens, width, S)
    value = tl.load(x + offsets, inside, other=0.0) + tl.load(branch + offsets, inside, other=0.0)
    tl.store(total + offsets, value, inside)
    y = _standardise(value, inside, width, eps)[0] * _vector(weight, width, S) + _vector(bias, width, S)
    tl.store(out + offsets, y.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["tokens"])
def token_gradients(
    x_grad, branch_grad, partials, total_grad, grad, total, weight, eps, tokens, width, S: tl.constexpr
):
    """`partials` gets each program's share of the weight's and the bias's gradients."""
    scale = _vector(weight, width, S)
    weight_grad = tl.full((S.pixels, S.inputs), 0, tl.float32)
    bias_grad = tl.full((S.pixels, S.inputs), 0, tl.float32)
    for tile in tl.range(
        tl.program_id(0), tl.cdiv(tokens, S.pixels), tl.num_programs(0), num_stages=S.stages
    ):
        offsets, inside = _place(tile, tokens, width, S)
        g = tl.load(grad + offsets, inside, other=0.0).to(tl.float32)
        passing = tl.load(total_grad + offsets, inside, other=0.0)
        standard, inverse = _standardise(tl.load(total + offsets, inside, other=0.0), inside, width, eps)
        weight_grad += g * standard
        bias_grad += g
        g *= scale
        g -= (tl.sum(g, 1, keep_dims=True) + standard * tl.sum(g * standard, 1, keep_dims=True)) / width
        g = g * inverse + passing
        tl.store(x_grad + offsets, g, inside)
        tl.store(branch_grad + offsets, g.to(branch_grad.dtype.element_ty), inside)
    column = tl.arange(0, S.inputs)
    partials += tl.program_id(0) * 2 * width + column
    tl.store(partials, tl.sum(weight_grad, 0), column < width)
    tl.store(partials + width, tl.sum(bias_grad, 0), column < width)
