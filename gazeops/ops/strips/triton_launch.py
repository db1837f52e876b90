"""Launches the strip layers' Triton kernels. Those for the branches have the signatures of the CPU's."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from gazeops.ops.strips import triton_backward, triton_forward, triton_relu
from gazeops.ops.strips.shapes import check_crossing, check_strips_of
from gazeops.ops.strips.triton_settings import Settings, settings_for
from gazeops.ops.tensors import check_matches, format_of, is_channels_last
from gazeops.ops.triton_launcher import ceil_div, launch

# Parts of a side times channels. Every program of the next launch adds these partial sums up, so their number
# must not grow with the batch.
MAX_PARTIAL_SUMS = 4096


class Sizes(NamedTuple):
    batch: int
    height: int
    width: int

    def parts(self, span: int) -> int:
        """Of both sides together."""
        return ceil_div(self.batch * self.height, span) + ceil_div(self.batch * self.width, span)

    def span(self, step: int, parts: int) -> int:
        """The fewest positions, in whole steps, that cut the longer side into no more than `parts`."""
        return step * ceil_div(self.batch * max(self.height, self.width), step * parts)


def _expect(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype, **tensors: Tensor | None) -> None:
    """The kernels trust their arguments, and anyone can reach them through torch.ops."""
    for name, t in tensors.items():
        if t is not None:
            check_matches(name, t, shape, "rows", like, dtype=False)
            if t.dtype != dtype or not t.is_contiguous():
                raise ValueError(
                    f"{name} must be contiguous {dtype}, got {t.dtype} with strides {t.stride()}"
                )


def _expect_strips(rows: Tensor, sizes: Sizes, channels: int, **strips: Tensor) -> None:
    for (name, strip), length in zip(strips.items(), (sizes.height, sizes.width), strict=True):
        check_matches(name, strip, (sizes.batch, channels, length), "rows", rows)


def _sizes(rows: Tensor, cols: Tensor, weight1: Tensor, weight2: Tensor) -> Sizes:
    check_crossing(rows, cols)
    (batch, inputs, height), width = rows.shape, cols.shape[2]
    if not 1 < batch * min(height, width) <= batch * (height + width) < 2**30:
        raise ValueError("rows and cols must each have more than one position, and under 2^30 together")
    outputs = weight1.shape[0]
    for name, weight, taps in (("weight1", weight1, (3, 1)), ("weight2", weight2, (1, 3))):
        check_matches(name, weight, (outputs, inputs, *taps), "rows", rows, dtype=False)
        layout = torch.channels_last if weight1.stride(1) == 1 else torch.contiguous_format
        if weight.dtype != weight1.dtype or not weight.is_contiguous(memory_format=layout):
            raise ValueError(f"{name} must be dense, with the dtype and the format of the other weight")
    if weight1.dtype not in (torch.float32, rows.dtype):
        raise ValueError(f"weight1 must be float32 or have the dtype of rows, got {weight1.dtype}")
    if inputs % 16 or outputs % 16 or not weight1.numel():
        raise ValueError("weight1 must have a multiple of 16 channels")
    return Sizes(batch, height, width)


def _channels_last(rows: Tensor, cols: Tensor) -> bool:
    return all(
        strip.stride() == (strip.shape[1] * strip.shape[2], 1, strip.shape[1]) for strip in (rows, cols)
    )


def _dense(rows: Tensor, cols: Tensor) -> tuple[Tensor, Tensor, bool]:
    """The strips in one dense format, and whether it is channels_last."""
    return (rows, cols, True) if _channels_last(rows, cols) else (rows.contiguous(), cols.contiguous(), False)


def _or(placeholder: Tensor, *tensors: Tensor | None) -> list[Tensor]:
    """A kernel gets a pointer for each tensor, also for one that its settings tell it to leave alone."""
    return [placeholder if t is None else t for t in tensors]


def _most_parts(channels: int, reader: Settings) -> int:
    return min(ceil_div(MAX_PARTIAL_SUMS, channels), reader.parts)


def _room_to_reorder(rows: Tensor, weight: Tensor, s: Settings) -> tuple[list[Tensor], int]:
    """For both weights in channels_last, and the programs that fill it."""
    return [rows.new_empty(weight.numel()) for _ in range(2)], 2 * ceil_div(weight.numel() // 3, s.pairs)


def strip_branches(
    rows: Tensor, cols: Tensor,
    weight1: Tensor, scale1: Tensor, shift1: Tensor,
    mean1: Tensor, var1: Tensor, batches1: Tensor | None, momentum1: float,
    weight2: Tensor, scale2: Tensor, shift2: Tensor,
    mean2: Tensor, var2: Tensor, batches2: Tensor | None, momentum2: float,
    mix: Tensor | None, bias: Tensor | None, eps: float,
    row_out: Tensor, col_out: Tensor, statistics: Tensor, convolved: Tensor,
) -> None:  # fmt: skip
    sizes = _sizes(rows, cols, weight1, weight2)
    outputs, inputs = weight1.shape[:2]
    _expect(rows, (outputs,), weight1.dtype, scale1=scale1, shift1=shift1, mean1=mean1, var1=var1, bias=bias)
    _expect(rows, (outputs,), weight1.dtype, scale2=scale2, shift2=shift2, mean2=mean2, var2=var2)
    _expect_strips(rows, sizes, outputs, row_out=row_out, col_out=col_out)
    _expect(rows, (), torch.int64, batches1=batches1, batches2=batches2)
    _expect(rows, (outputs, outputs, 1, 1), weight1.dtype, mix=mix)
    rows, cols, inputs_last = _dense(rows, cols)
    live = batches1 is not None

    if weight1.stride(1) != 1:
        s = settings_for("reorder", rows, outputs)
        reordered, programs = _room_to_reorder(rows, weight1, s)
        launch(triton_forward.reorder, programs, (weight1, weight2, *reordered), (inputs, outputs), s)
        weight1, weight2 = reordered

    s = settings_for("convolve", rows, outputs, live=live, inputs_last=inputs_last)
    outputs_last = _channels_last(row_out, col_out)
    last = settings_for(
        "normalise", rows, outputs, live=live, mixes=mix is not None, outputs_last=outputs_last
    )
    span = sizes.span(s.positions - 2, _most_parts(outputs, last))
    partials = statistics.new_empty(sizes.parts(span), 2, outputs) if live else statistics
    tensors = rows, cols, weight1, weight2, convolved, partials
    programs = sizes.parts(span) * ceil_div(outputs, s.channels)
    launch(triton_forward.convolve, programs, tensors, (*sizes, inputs, outputs, span), s)

    norms = scale1, shift1, mean1, var1, batches1, scale2, shift2, mean2, var2, batches2
    launch(
        triton_forward.normalise,
        2 * ceil_div(outputs, last.depth) + sizes.parts(last.positions) * ceil_div(outputs, last.channels),
        (row_out, col_out, statistics, convolved, partials, *_or(statistics, *norms, mix, bias)),
        (float(momentum1), float(momentum2), float(eps), *sizes, outputs, span),
        last,
    )


def strip_branches_backward(
    row_grad: Tensor, col_grad: Tensor, rows: Tensor, cols: Tensor,
    weight1: Tensor, scale1: Tensor, shift1: Tensor, weight2: Tensor, scale2: Tensor, shift2: Tensor,
    mix: Tensor | None, live: bool, eps: float, statistics: Tensor, convolved: Tensor,
    drows: Tensor, dcols: Tensor,
    dweight1: Tensor | None, dscale1: Tensor, dshift1: Tensor,
    dweight2: Tensor | None, dscale2: Tensor, dshift2: Tensor,
    dmix: Tensor | None, dbias: Tensor | None,
) -> None:  # fmt: skip
    sizes = _sizes(rows, cols, weight1, weight2)
    outputs, inputs = weight1.shape[:2]
    _expect_strips(rows, sizes, outputs, row_grad=row_grad, col_grad=col_grad)
    _expect_strips(rows, sizes, inputs, drows=drows, dcols=dcols)
    _expect(rows, (outputs,), weight1.dtype, scale1=scale1, shift1=shift1, scale2=scale2, shift2=shift2)
    _expect(rows, (outputs,), weight1.dtype, bias=dbias)
    _expect(rows, (outputs, outputs, 1, 1), weight1.dtype, mix=mix)
    _expect(rows, (4, outputs), torch.float32, statistics=statistics)
    _expect(rows, (sizes.parts(1), outputs), torch.float32, convolved=convolved)
    rows, cols, inputs_last = _dense(rows, cols)
    row_grad, col_grad, grads_last = _dense(row_grad, col_grad)
    mixes, weights_last = mix is not None, weight1.stride(1) == 1

    s = settings_for("unmix", rows, outputs, live=live, mixes=mixes, grads_last=grads_last)
    second = settings_for("unnormalise", rows, outputs, live=live, mixes=mixes, weights_last=weights_last)
    span = sizes.span(s.positions, _most_parts(outputs, second))
    squares = ceil_div(outputs, s.square) ** 2
    mix_span = sizes.span(s.run, max(s.fill // (2 * squares), 1))
    mix_parts = 0 if dmix is None else sizes.parts(mix_span)
    partials = statistics.new_empty(sizes.parts(span), 3, outputs)
    mix_partials = statistics.new_empty(mix_parts, outputs, outputs) if mix_parts else statistics
    sums = statistics, convolved, torch.empty_like(convolved), partials, mix_partials
    launch(
        triton_backward.unmix,
        sizes.parts(span) * ceil_div(outputs, s.channels) + mix_parts * squares,
        (row_grad, col_grad, scale1, shift1, scale2, shift2, *_or(statistics, mix), *sums),
        (float(eps), *sizes, outputs, span, mix_span, mix_parts * squares),
        s,
    )

    dconvolved = rows.new_empty(convolved.shape)
    weights, programs = ([weight1, weight2], 0) if weights_last else _room_to_reorder(rows, weight1, second)
    norms_end = sizes.parts(second.positions) * ceil_div(outputs, second.channels)
    mix_end = norms_end + (ceil_div(outputs * outputs, second.flat) if mix_parts else 0)
    gradients = _or(scale1, dscale1, dshift1, dscale2, dshift2, dmix, dbias)
    launch(
        triton_backward.unnormalise,
        mix_end + programs,
        (weight1, scale1, weight2, scale2, *sums, dconvolved, *weights, *gradients),
        (float(eps), *sizes, inputs, outputs, span, mix_parts, norms_end, mix_end),
        second,
    )

    form = {
        "inputs_last": inputs_last,
        "outputs_last": _channels_last(drows, dcols),
        "weights_last": weights_last,
    }
    s = settings_for("unconvolve", rows, outputs, **form)
    weights_end = 0 if dweight1 is None else 6 * ceil_div(outputs, s.square) * ceil_div(inputs, s.sources)
    launch(
        triton_backward.unconvolve,
        weights_end + sizes.parts(s.positions - 2) * ceil_div(inputs, s.channels),
        (rows, cols, *weights, dconvolved, drows, dcols, *_or(scale1, dweight1, dweight2)),
        (*sizes, inputs, outputs, weights_end),
        s,
    )


def _relu_form(
    x: Tensor, rows: Tensor, cols: Tensor, mix: Tensor, bias: Tensor, **maps: Tensor
) -> dict[str, int]:
    """Checks what both directions get, and gives the settings that x's layout decides."""
    check_strips_of(x, rows, cols)
    _, channels, height, width = x.shape
    if not _channels_last(rows, cols) or x.numel() // channels >= 2**30:
        raise ValueError("rows and cols must have their channels innermost, and x under 2^30 pixels")
    dtype = x.dtype if mix.dtype == x.dtype else torch.float32
    _expect(rows, (channels, channels, 1, 1), dtype, mix=mix)
    _expect(rows, (channels,), dtype, bias=bias)
    for name, t in maps.items():
        check_matches(name, t, x.shape, "x", x)
        if not t.is_contiguous(memory_format=format_of(x)):
            raise ValueError(f"{name} must be dense, in the format of x")
    last = is_channels_last(x)
    return {"inputs_last": last, "alignment": 1 if last else math.gcd(height * width, 8)}


def relu_gate(
    x: Tensor, rows: Tensor, cols: Tensor, mix: Tensor, bias: Tensor, out: Tensor, logits: Tensor
) -> None:
    form = _relu_form(x, rows, cols, mix, bias, out=out, logits=logits)
    batch, channels, height, width = x.shape
    s = settings_for("relu_gate", x, channels, **form)
    programs = ceil_div(batch * height * width, s.positions) * ceil_div(channels, s.channels)
    tensors = x.contiguous(memory_format=format_of(x)), rows, cols, mix, bias, out, logits
    launch(triton_relu.relu_gate, programs, tensors, (batch, height, width, channels), s)


def relu_gate_backward(
    grad: Tensor, x: Tensor, logits: Tensor, rows: Tensor, cols: Tensor, mix: Tensor,
    dhidden: Tensor, dmix: Tensor | None, dbias: Tensor,
) -> None:  # fmt: skip
    """`dhidden`, the gradient of `relu(rows + cols)`, is channels_last."""
    form = _relu_form(x, rows, cols, mix, dbias, grad=grad, logits=logits)
    batch, channels, height, width = x.shape
    pixels = batch * height * width
    s = settings_for("relu_ungate", x, channels, **form)
    squares = ceil_div(channels, s.square) * ceil_div(channels, s.sources)
    s = s._replace(whole=squares == 1)
    span = s.run * ceil_div(pixels, s.run * max(s.fill // squares, 1))
    parts = ceil_div(pixels, span)
    partials = x.new_empty(parts, channels + 1, channels, dtype=torch.float32)
    passed = dhidden if s.whole else torch.empty_like(dhidden)
    tensors = grad, x.contiguous(memory_format=format_of(x)), logits, rows, cols, mix, passed, partials
    launch(triton_relu.relu_ungate, parts * squares, tensors, (batch, height, width, channels, span), s)

    s = settings_for("relu_unmix", x, channels)
    tiles_end = 0 if squares == 1 else ceil_div(pixels, s.positions) * ceil_div(channels, s.channels)
    launch(
        triton_relu.relu_unmix,
        tiles_end + ceil_div((channels + 1) * channels, s.flat),
        (passed, mix, partials, dhidden, torch.empty_like(mix) if dmix is None else dmix, dbias),
        (pixels, channels, parts, tiles_end),
        s,
    )
