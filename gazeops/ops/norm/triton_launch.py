"""Launches the norms' Triton kernels, on arguments that projected.py and layer.py have checked."""

from typing import NamedTuple

import torch
from torch import Tensor

from gazeops.ops.norm import triton_maps, triton_tokens, triton_weights
from gazeops.ops.triton_launcher import ceil_div, launch
from gazeops.select.launches import pick

_MOST_SUMMED = 2**14  # pixels in one float32 sum: the tensor cores round it downwards at each step


class Tile(NamedTuple):
    inputs: int
    pixels: int
    outputs: int
    warps: int
    stages: int
    registers: int | None = None


# By x's channels: (programs, pixels, outputs, warps, stages). All fit in 99 KB of shared memory.
_PASSES = {
    "covariance": {64: [(264, 64, 64, 4, 4)], 128: [(132, 64, 128, 8, 3)]},
    "project": {
        64: [(264, 64, 128, 4, 3), (528, 64, 64, 4, 3)],
        128: [(264, 64, 128, 4, 2), (264, 64, 64, 4, 3)],
    },
    "products": {
        64: [(264, 32, 128, 4, 3), (528, 32, 64, 4, 4)],
        128: [(132, 32, 128, 8, 4), (264, 32, 64, 4, 4)],
    },
}
_GRADIENT = 128, 64, 4, 3  # a program to each tile
_ROWS = {"forward": (2048, 4, 1), "backward": (2048, 4, 3)}  # elements, warps, stages
_ROW_PROGRAMS = 4 * 132


def _dense(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def _floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def _words(mask: Tensor | None) -> Tensor | None:
    return None if mask is None else mask.view(torch.int32)


def _pixels(x: Tensor) -> int:
    return x.numel() // x.shape[1]


def _parts(name: str, x: Tensor, outputs: int) -> tuple[Tile, int]:
    candidates = {"{1}x{2}, {3} warps".format(*row): row for row in _PASSES[name][x.shape[1]]}
    programs, *sizes = pick(x, f"projected norm {name} {x.shape[1]}", candidates)
    tile = Tile(x.shape[1], *sizes)
    return tile, min(ceil_div(programs, outputs // tile.outputs), ceil_div(_pixels(x), tile.pixels))


def _sum_products(name: str, x: Tensor, grad: Tensor, *others: Tensor | None) -> Tensor:
    pixels, outputs = _pixels(x), grad.shape[1]
    tile, parts = _parts(name, x, outputs)
    parts *= ceil_div(pixels, parts * _MOST_SUMMED)
    partials = _floats(x, parts, tile.inputs + 1, outputs)
    programs = parts * (outputs // tile.outputs)
    launch(triton_maps.sum_products, programs, (partials, x, grad, *others), (pixels, outputs, parts), tile)
    return partials.sum(0)


def projected_norm_act(
    x: Tensor, residual: Tensor | None, kernel: Tensor, weight: Tensor, bias: Tensor,
    mean: Tensor, var: Tensor, batches: Tensor, live: bool, momentum: float, eps: float, relu: bool,
    out: Tensor, moments: Tensor, mask: Tensor, matrix: Tensor, spread: Tensor,
) -> None:  # fmt: skip
    x, pixels, (outputs, inputs) = _dense(x), _pixels(x), matrix.shape
    totals = _sum_products("covariance", x, x, None, None, None) if live else None
    affine, parameters = _floats(x, 2, outputs), [t.contiguous() for t in (kernel, weight, bias)]
    tensors = matrix, affine, moments, spread if live else None, totals, *parameters, mean, var, batches
    numbers = float(momentum), float(eps), pixels, outputs
    launch(triton_weights.statistics, outputs // 16, tensors, numbers, Tile(inputs, 0, 16, 4, 1))
    tile, parts = _parts("project", x, outputs)
    residual = None if residual is None else _dense(residual)
    tensors = out, _words(mask if relu else None), x, residual, matrix, affine
    launch(triton_maps.project, parts * (outputs // tile.outputs), tensors, (pixels, outputs, parts), tile)


def projected_norm_act_backward(
    grad: Tensor, second_grad: Tensor | None, x: Tensor, mask: Tensor | None, weight: Tensor,
    moments: Tensor, matrix: Tensor, spread: Tensor | None, eps: float,
    x_grad: Tensor, passed: Tensor, kernel_grad: Tensor, weight_grad: Tensor, bias_grad: Tensor,
) -> None:  # fmt: skip
    grad, x, pixels, (outputs, inputs) = _dense(grad), _dense(x), _pixels(x), matrix.shape
    second_grad = None if second_grad is None else _dense(second_grad)
    written = passed if passed.numel() else None
    totals = _sum_products("products", x, grad, second_grad, _words(mask), written)
    factors, slopes, constant = matrix.new_empty(outputs + inputs, inputs), _floats(x, outputs), None
    scaled, feedback = factors[:outputs], factors[outputs:]
    gradients, sizes = (kernel_grad, weight_grad, bias_grad), (pixels, outputs)
    tensors = *gradients, scaled, slopes, totals, matrix, spread, moments, weight.contiguous()
    tile = Tile(inputs, 0, 8, 4, 1)
    launch(triton_weights.parameter_gradients, outputs // 8, tensors, (float(eps), *sizes), tile)
    if spread is not None:
        constant = _floats(x, inputs)
        sources = feedback, constant, matrix, scaled, slopes, bias_grad, spread
        launch(triton_weights.through_statistics, inputs // 16, sources, sizes, Tile(inputs, 0, 64, 4, 2))
    tile = Tile(inputs, *_GRADIENT)
    maps = x_grad, grad if written is None else written, x, factors, constant
    launch(triton_maps.input_gradient, ceil_div(pixels, tile.pixels), maps, sizes, tile)


def _rows(name: str, x: Tensor) -> tuple[Tile, int]:
    """The tile for [B, N, C] tokens, and how many there are."""
    elements, *settings = _ROWS[name]
    width = 1 << (x.shape[2] - 1).bit_length()
    tile = Tile(width, elements // width, 0, *settings)
    return tile, ceil_div(x.shape[0] * x.shape[1], tile.pixels)


def added_layer_norm(
    x: Tensor, branch: Tensor, weight: Tensor, bias: Tensor, eps: float, total: Tensor, out: Tensor
) -> None:
    (tile, tiles), (batch, length, width) = _rows("forward", x), x.shape
    tensors = total, out, *(t.contiguous() for t in (x, branch, weight, bias))
    launch(triton_tokens.add_and_normalise, tiles, tensors, (float(eps), batch * length, width), tile)


def added_layer_norm_backward(
    total_grad: Tensor, grad: Tensor, total: Tensor, weight: Tensor, eps: float,
    x_grad: Tensor, branch_grad: Tensor, parameter_grads: Tensor,
) -> None:  # fmt: skip
    (tile, tiles), (batch, length, width) = _rows("backward", total), total.shape
    partials = _floats(total, min(tiles, _ROW_PROGRAMS), 2, width)
    tensors = x_grad, branch_grad, partials, *(t.contiguous() for t in (total_grad, grad, total, weight))
    launch(triton_tokens.token_gradients, len(partials), tensors, (float(eps), batch * length, width), tile)
    torch.sum(partials, 0, out=parameter_grads)
