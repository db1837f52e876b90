"""Launches the criss-cross kernels on [B, C, H, W] maps of any strides."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from gazeops.ops.attention import triton_launch as core
from gazeops.ops.criss_cross import triton_products
from gazeops.ops.triton_launcher import FULL_GPU, Strided, ceil_div, dot_precision, launch
from gazeops.select.launches import pick

# Of v. With its copies and results, such a piece about fills an H100's L2.
PIECE_BYTES = 16 * 2**20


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


def _pieces(kernel: str, v: Tensor, maps: tuple[Tensor, ...], lse: Tensor) -> Iterable[Sequence[Tensor]]:
    """The maps as [B, H, W, C] and then lse, whole or a few samples at a time.

    Pieces bound the temporaries of NCHW, and the rows may find in L2 what the columns left.
    """
    samples, _, h, w = v.shape
    tensors = [*(x.permute(0, 2, 3, 1) for x in maps), lse]
    count = min(ceil_div(v.nbytes, PIECE_BYTES), samples // ceil_div(FULL_GPU, min(h, w)))
    if count > 1 and v.stride(1) == 1:
        count = pick(v, f"criss-cross {kernel} batch channels_last", {"whole": 1, "in pieces": count})
    elif count > 1:
        count = pick(v, f"criss-cross {kernel} batch NCHW", {"in pieces": count, "whole": 1})
    return zip(*(x.tensor_split(count) for x in tensors), strict=True) if count > 1 else [tensors]


def criss_cross_attention(q: Tensor, k: Tensor, v: Tensor, scale: float, out: Tensor, lse: Tensor) -> None:
    for piece in _pieces("forward", v, (q, k, v, out), lse):
        q, k, v, out, lse = piece
        core.attention(q, k, v, None, scale, out, lse, cross=True)


def criss_cross_attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    scale: float,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
) -> None:
    for piece in _pieces("backward", v, (grad, q, k, v, out, dq, dk, dv), lse):
        grad, q, k, v, out, dq, dk, dv, lse = piece
        core.attention_backward(grad, q, k, v, None, out, lse, scale, dq, dk, dv, None, cross=True)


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
