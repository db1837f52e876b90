"""Launches affinity and aggregation on [B, C, H, W] maps of any strides."""

from typing import Any, NamedTuple

from torch import Tensor

from gazeops.ops.criss_cross import triton_products
from gazeops.ops.triton_launcher import Strided, ceil_div, dot_precision, launch
from gazeops.select.launches import pick


class Settings(NamedTuple):
    """A product of `lines` times [rows, depth] by [depth, cols] at a time."""

    lines: int
    rows: int
    cols: int
    depth: int
    warps: int = 4
    stages: int = 2
    # Left to itself, ptxas sometimes spills a few registers to stay under a round number.
    registers: int | None = 255
    columns: bool = False
    transposed: bool = False
    precision: str = "ieee"


_ONE_LINE = {"64x64": Settings(1, 64, 64, 32), "128x64": Settings(1, 128, 64, 32, warps=8)}
_ONE_SHORT_LINE = Settings(1, 32, 32, 32, warps=2)
_MANY_LINES = {
    "16 lines": Settings(16, 16, 32, 16, warps=8, stages=1),
    "8 lines": Settings(8, 32, 32, 16, warps=8, stages=1),
}


def _tiles(kernel: Any, x: Tensor, columns: bool, planar: bool) -> Settings:
    candidates = _MANY_LINES if columns and planar else _ONE_LINE
    if candidates is _ONE_LINE and max(x.shape[2:]) <= _ONE_SHORT_LINE.rows:
        return _ONE_SHORT_LINE
    if x.itemsize > 2:  # the other candidates leave float32 too few registers
        return next(iter(candidates.values()))
    layout = ("NCHW columns" if columns else "NCHW rows") if planar else "channels_last"
    return pick(x, f"criss-cross {kernel.__name__} 16-bit {layout}", candidates)


def _rows_then_columns(kernel: Any, maps: tuple[Tensor, ...], transposed: bool) -> None:
    samples, width, h, w = maps[1].shape
    precision = dot_precision(maps[1].dtype)
    strides = [x.stride() for x in maps]
    planar = any(s[3] == 1 for s in strides)
    for columns, lines, length in ((False, h, w), (True, w, h))[: 1 + (h > 1)]:
        line, position = (3, 2) if columns else (2, 3)
        tensors = tuple(
            Strided(x, (s[0], s[line], s[position], s[1])) for x, s in zip(maps, strides, strict=True)
        )
        tiles = _tiles(kernel, maps[1], columns, planar)
        settings = Settings(*tiles[:7], columns, transposed, precision)
        inner = ceil_div(length if kernel is triton_products.affinity else width, tiles.cols)
        programs = samples * ceil_div(lines, tiles.lines) * ceil_div(length, tiles.rows) * inner
        launch(kernel, programs, tensors, (lines, length, width), settings)


def criss_cross_affinity(q: Tensor, k: Tensor, out: Tensor) -> None:
    _rows_then_columns(triton_products.affinity, (q, k, out), False)


def criss_cross_aggregate(weights: Tensor, v: Tensor, transposed: bool, out: Tensor) -> None:
    _rows_then_columns(triton_products.aggregate, (weights, v, out), transposed)
