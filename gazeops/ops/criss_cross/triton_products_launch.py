"""Launches affinity and aggregation on [B, C, H, W] maps of any strides."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from gazeops.ops.attention import triton_staging as staging
from gazeops.ops.criss_cross import triton_products
from gazeops.ops.triton_launcher import FULL_GPU, Strided, ceil_div, dot_precision, launch
from gazeops.select.launches import pick

# Up to this many rows, the columns' weights are too few to repay the launch that would transpose them.
_SHORT_COLUMN = 32


class Settings(NamedTuple):
    """Tiles of the weights are `rows` square, and those of the maps `rows` by `channels`."""

    rows: int
    channels: int
    warps: int = 4
    stages: int = 1
    registers: int | None = None
    whole: bool = False  # a line is one tile
    held: bool = False  # and a program keeps its weights while slices of channels pass
    columns: int = 0
    squares: bool = False  # the weights come from `_empty_squares`
    runs: bool = False  # their slots are contiguous
    far: bool = False  # offsets within a sample need 64 bits
    precision: str = "ieee"


_MOVE = Settings(64, 64, columns=1)
_WIDE_AFFINITY = {"64x64": Settings(64, 64, stages=3), "128x128": Settings(128, 32, warps=8, stages=3)}


def _slice(width: int, most: int) -> int:
    return min(max(1 << (width - 1).bit_length(), 16), most)


def _affinity_tiles(x: Tensor, length: int, width: int) -> Settings:
    if x.itemsize > 2:
        return Settings(32, 32, warps=2, stages=2) if length <= 32 else Settings(64, 32, stages=2)
    if length <= 32:
        # Left to itself, ptxas spills a few registers to stay under a round number.
        return Settings(32, 64, warps=2, stages=3, registers=128)
    if width <= 32:
        return Settings(64, _slice(width, 32))
    return pick(x, "criss-cross affinity 16-bit", _WIDE_AFFINITY) if length > 64 else _WIDE_AFFINITY["64x64"]


def _aggregate_tiles(x: Tensor, length: int, width: int, both: bool, unaligned: bool) -> Settings:
    """Slices are halved to spare registers: for `both` products at once, or `unaligned` rows of NCHW."""
    if x.itemsize > 2:
        return Settings(32, 64, stages=2)
    tiled = Settings(64, _slice(width, 128), stages=2)
    if length > 128:
        return tiled
    rows = max(_slice(length, 128), 32)
    channels = _slice(width, (128 if rows == 32 else 64) // (2 if both or unaligned else 1))
    held = width > channels and not both
    whole = Settings(rows, channels, max(rows // 16, 4), stages=1 + held, whole=True, held=held)
    if length <= 64:
        return whole
    launch_name = f"criss-cross aggregate 16-bit {'wide' if held else 'narrow'}"
    return pick(x, launch_name, {"whole lines": whole, "tiles of 64": tiled})


@functools.lru_cache(4096)
def _codes(numbers: tuple[int, ...], itemsize: int, useful: bool = True) -> tuple[int, ...]:
    """As `triton_products._number` reads them.

    Whole vectors show only where they can widen a load, since Triton compiles each pattern of them anew.
    """
    vector = 16 // itemsize
    if useful and all(number % vector == 0 or number == 1 for number in numbers):
        return tuple(number + number // vector * (16 - vector) for number in numbers)
    return tuple(number + max(number - 1, 0) // vector * (16 - vector) for number in numbers)


def _sizes(weights: Tensor, width: int, *maps: Tensor | None) -> tuple[int, ...]:
    """The kernels' h, w and width."""
    _, h, w, _ = weights.shape
    planar = _any_planar(weights, *maps)
    return h, *_codes((w,), weights.itemsize, planar), *_codes((width,), weights.itemsize)


def _strided(*tensors: Tensor | None) -> tuple[Strided | None, ...]:
    return tuple(x if x is None else Strided(x, _codes(x.stride(), x.itemsize)) for x in tensors)


def _last(*maps: Tensor) -> list[Tensor]:
    return [x.permute(0, 2, 3, 1) for x in maps]


def _any_planar(*tensors: Tensor | None) -> bool:
    return any(x is not None and x.stride(2) == 1 and x.stride(3) != 1 for x in tensors)


def _is_far(*tensors: Tensor | None) -> bool:
    return any(x is not None and _span(x.shape, x.stride()) >= 2**31 for x in tensors)


@functools.lru_cache(4096)
def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    return sum(size * stride for size, stride in zip(shape[1:], strides[1:], strict=True))


def _readable(*maps: Tensor) -> Sequence[Tensor]:
    """NCHW maps are transposed, because a column in place would use 2 bytes of every sector."""
    return staging.readable(*maps) if _any_planar(*maps) else maps


def _for_columns(weights: Tensor) -> Tensor:
    """`weights`, or room for the columns' part of NCHW ones: [B, query, column, key], in whole vectors."""
    b, h, w, _ = weights.shape
    if h <= _SHORT_COLUMN or not _any_planar(weights):
        return weights
    return weights.new_empty(b, w, h, ceil_div(h, 8) * 8).transpose(1, 2)


def _move_columns(weights: Tensor, squares: Tensor, back: bool) -> None:
    if squares is not weights:
        b, h, w, _ = weights.shape
        programs = b * h * ceil_div(w, _MOVE.rows) * ceil_div(h, _MOVE.channels)
        numbers = (h, *_codes((w,), weights.itemsize), back)
        settings = _MOVE._replace(far=_is_far(weights, squares))
        launch(triton_products.move_columns, programs, _strided(weights, squares), numbers, settings)


def _directed(tiles: Settings, columns: int, weights: Tensor, used: Tensor, far: bool) -> Settings:
    """The settings for one direction, which takes `used` for its weights."""
    squares, runs = used is not weights, weights.stride(3) == 1
    return Settings(*tiles[:7], columns, squares, runs, far, dot_precision(weights.dtype))


def _affinity(q: Tensor, k: Tensor, out: Tensor, width: int) -> None:
    b, h, w, _ = out.shape
    column_out = _for_columns(out)
    tiles, far = _affinity_tiles(q, max(h, w), width), _is_far(q, k, out, column_out)
    row_tiles = h * ceil_div(w, tiles.rows) ** 2
    all_tiles = row_tiles + w * ceil_div(h, tiles.rows) ** 2
    numbers = (*_sizes(out, width), row_tiles, all_tiles, _directed(tiles, 0, out, out, far))
    settings = _directed(tiles, 1, out, column_out, far)
    launch(triton_products.affinity, b * all_tiles, _strided(q, k, out, column_out), numbers, settings)
    _move_columns(out, column_out, back=True)


_Product = tuple[Tensor, Tensor] | None  # a readable map, and the result of weighting it


def _aggregate(weights: Tensor, plain: _Product, transposed: _Product) -> None:
    """The columns write their sums, and the rows add to them."""
    b, h, w, _ = weights.shape
    column_weights = _for_columns(weights)
    _move_columns(weights, column_weights, back=False)
    column_maps: list[Tensor | None] = []
    row_maps: list[Tensor | None] = []
    for product in (plain, transposed):
        v = begun = out = None
        if product:
            v, out = product
            begun = staging.staged_like(out) if _any_planar(out) else out
            width = out.shape[3]
        column_maps += v, None, begun
        row_maps += v, begun, out
    far = _is_far(weights, column_weights, *row_maps)
    for columns, lines, length, used, maps in (
        (1, w, h, column_weights, column_maps),
        (0, h, w, weights, row_maps),
    ):
        unaligned = not columns and w % 8 != 0 and _any_planar(*maps)
        tiles = _aggregate_tiles(weights, length, width, bool(plain and transposed), unaligned)
        programs, parts = b * lines * ceil_div(length, tiles.rows), ceil_div(width, tiles.channels)
        if tiles.held:
            parts = min(parts, ceil_div(2 * FULL_GPU, max(programs, 1)))
        numbers = (*_sizes(used, width, *maps), parts)
        settings = _directed(tiles, columns, weights, used, far)
        launch(triton_products.aggregate, programs * parts, _strided(used, *maps), numbers, settings)


def criss_cross_affinity(q: Tensor, k: Tensor, out: Tensor) -> None:
    q, k, out = _last(q, k, out)
    q_copy, k_copy = _readable(q, k)
    _affinity(q_copy, k_copy, out, q.shape[3])


def criss_cross_affinity_backward(grad: Tensor, q: Tensor, k: Tensor, dq: Tensor, dk: Tensor) -> None:
    grad, q, k, dq, dk = _last(grad, q, k, dq, dk)
    q, k = _readable(q, k)
    _aggregate(grad, (k, dq), (q, dk))


def criss_cross_aggregate(weights: Tensor, v: Tensor, transposed: bool, out: Tensor) -> None:
    weights, v, out = _last(weights, v, out)
    product = _readable(v)[0], out
    _aggregate(weights, *((None, product) if transposed else (product, None)))


def criss_cross_aggregate_backward(
    grad: Tensor, weights: Tensor, v: Tensor, dweights: Tensor, dv: Tensor
) -> None:
    grad, weights, v, dweights, dv = _last(grad, weights, v, dweights, dv)
    grad, v = _readable(grad, v)
    _affinity(grad, v, dweights, dv.shape[3])
    del v  # a copy's memory can then serve the columns' sums
    _aggregate(weights, None, (grad, dv))
