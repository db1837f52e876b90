"""The projected norm's arithmetic between its passes, on matrices of the weight's size. See projected.py.

`totals` are the sums of `sum_products`. `spread` is the matrix times x's covariance, then x's mean as a row.
"""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl


@triton.jit
def _move(address, old_share, addend):
    old = tl.load(address)
    tl.debug_barrier()  # several warps read it, and one of them writes it
    tl.store(address, old * old_share + addend)


@triton.jit(do_not_specialize=["pixels"])
def statistics(
    matrix, affine, moments, spread, totals, kernel, weight, bias, means, variances, batches,
    momentum, eps, pixels, outputs, S: tl.constexpr,
):  # fmt: skip
    """Rounds the convolution's kernel into `matrix`, and finds the norm's scale and shift."""
    source, channel = tl.arange(0, S.inputs), tl.program_id(0) * S.outputs + tl.arange(0, S.outputs)
    row = channel[:, None] * S.inputs
    rounded = tl.load(kernel + row + source[None, :]).to(matrix.dtype.element_ty)
    tl.store(matrix + row + source[None, :], rounded)
    if totals is not None:
        count = tl.cast(pixels, tl.float32)
        share = tl.div_rn(1.0, count)
        x_mean = tl.load(totals + S.inputs * S.inputs + source) * share
        mean = tl.sum(rounded.to(tl.float32) * x_mean[None, :], 1)
        var = tl.full((S.outputs,), 0, tl.float32)
        for first in range(0, S.inputs, 64):
            other = first + tl.arange(0, 64)[None, :]
            other_mean = tl.load(totals + S.inputs * S.inputs + other) * share
            squares = tl.load(totals + source[:, None] * S.inputs + other) * share
            covariance = squares - x_mean[:, None] * other_mean
            high = covariance.to(rounded.dtype)  # in two terms, it keeps 16 bits on the tensor cores
            low = (covariance - high.to(tl.float32)).to(rounded.dtype)
            product = tl.dot(rounded, high, tl.dot(rounded, low))
            tl.store(spread + row + other, product)
            var += tl.sum(product * tl.load(kernel + row + other).to(rounded.dtype).to(tl.float32), 1)
        var = tl.where(var < 0, 0.0, var)
        _move(means + channel, 1 - momentum, momentum * mean)
        _move(variances + channel, 1 - momentum, momentum * var * count / (count - 1))
        if tl.program_id(0) == 0:
            tl.store(spread + outputs * S.inputs + source, x_mean)
            _move(batches, 1, 1)
    else:
        mean, var = tl.load(means + channel), tl.load(variances + channel)
    scale = tl.load(weight + channel) * tl.rsqrt(var + eps)
    tl.store(moments + channel, mean)
    tl.store(moments + outputs + channel, var)
    tl.store(affine + channel, scale)
    tl.store(affine + outputs + channel, tl.load(bias + channel) - mean * scale)


@triton.jit(do_not_specialize=["pixels"])
def parameter_gradients(
    kernel_grad, weight_grad, bias_grad, scaled, slopes, totals, matrix, spread, moments, weight,
    eps, pixels, outputs, S: tl.constexpr,
):  # fmt: skip
    """`slopes` is how much of the centred convolution the batch's variance takes off its gradient."""
    source, channel = tl.arange(0, S.inputs), tl.program_id(0) * S.outputs + tl.arange(0, S.outputs)
    offsets = channel[:, None] * S.inputs + source[None, :]
    rounded = tl.load(matrix + offsets).to(tl.float32)
    products = tl.load(totals + source[None, :] * outputs + channel[:, None])
    total = tl.load(totals + S.inputs * outputs + channel)
    inverse = tl.rsqrt(tl.load(moments + outputs + channel) + eps)
    scale = tl.load(weight + channel) * inverse
    if spread is not None:
        products -= total[:, None] * tl.load(spread + outputs * S.inputs + source)[None, :]
        along = tl.sum(rounded * products, 1) * inverse
        products -= (along * inverse)[:, None] * tl.load(spread + offsets)
        tl.store(slopes + channel, scale * along * inverse / pixels)
    else:
        along = (tl.sum(rounded * products, 1) - total * tl.load(moments + channel)) * inverse
    tl.store(kernel_grad + offsets, scale[:, None] * products)
    tl.store(scaled + offsets, (scale[:, None] * rounded).to(scaled.dtype.element_ty))
    tl.store(weight_grad + channel, along)
    tl.store(bias_grad + channel, total)


@triton.jit(do_not_specialize=["pixels"])
def through_statistics(
    feedback, constant, matrix, scaled, slopes, bias_grad, spread, pixels, outputs, S: tl.constexpr
):
    """What reaches x through the batch's statistics is x·feedback + constant. A program makes 16 columns.

    The constant comes from the matrices as they were rounded, so the means cancel however large they are.
    """
    source, column = tl.arange(0, S.inputs), tl.program_id(0) * 16 + tl.arange(0, 16)
    total = tl.full((S.inputs, 16), 0, tl.float32)
    levels = tl.full((S.outputs, 16), 0, tl.float32)
    for first in tl.range(0, outputs, S.outputs, num_stages=S.stages):
        channel = first + tl.arange(0, S.outputs)
        offsets = channel[:, None] * S.inputs + column[None, :]
        sloped = tl.load(matrix + offsets).to(tl.float32) * -tl.load(slopes + channel)[:, None]
        left = tl.load(matrix + source[:, None] + channel[None, :] * S.inputs)
        total = tl.dot(left, sloped.to(left.dtype), total)
        levels += tl.load(scaled + offsets).to(tl.float32) * tl.load(bias_grad + channel)[:, None]
    rounded = total.to(feedback.dtype.element_ty)
    tl.store(feedback + source[:, None] * S.inputs + column[None, :], rounded)
    of_mean = tl.sum(rounded.to(tl.float32) * tl.load(spread + outputs * S.inputs + source)[:, None], 0)
    tl.store(constant + column, -of_mean - tl.sum(levels, 0) / pixels)
