"""The tiles of the strip branches' kernels.

The products are small, under 1 GFLOP in the models, so time goes into waiting for memory. The tiles are
therefore small enough to give every multiprocessor work, and take the sum in few, deep steps.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gazeops.ops.triton_launcher import is_hopper
from gazeops.select.launches import pick


class Settings(NamedTuple):
    # A program's tile is [positions, channels], and it sums over `depth` channels at a time.
    positions: int
    channels: int
    depth: int
    # A tile of a weight's gradient is [square, sources], and it sums over `run` positions at a time.
    square: int = 32
    sources: int = 32
    run: int = 64
    parts: int = 32  # the most parts of a side, whose sums a program loads at once
    # A program adds up `flat` elements of a 1×1 convolution's gradient, `stack` parts at a time.
    flat: int = 256
    stack: int = 16
    pairs: int = 512  # of channels, whose taps a program reorders
    halo: int = 1
    early: int = 0
    fill: int = 132
    warps: int = 4
    stages: int = 3
    registers: int | None = 255  # left to itself, ptxas spills a few to stay under a round number
    precision: str = "ieee"
    live: bool = False
    mixes: bool = False  # there is a 1×1 convolution after the norms
    whole: bool = False  # a tile has all channels
    alignment: int = 1  # a power of two that divides an NCHW map's pixels
    # Which tensors have their channels innermost.
    inputs_last: bool = False
    outputs_last: bool = False
    grads_last: bool = False
    weights_last: bool = False


# For 16-bit strips.
CANDIDATES = {
    "reorder": {"a": Settings(0, 0, 0)},
    "convolve": {"64x16": Settings(64, 16, 64)},
    "normalise": {"32x32": Settings(32, 32, 64)},
    "unmix": {"32x32": Settings(64, 32, 64)},
    "unnormalise": {"32x32": Settings(32, 32, 64)},
    "unconvolve": {"64x32": Settings(64, 32, 64)},
    "relu_gate": {"a": Settings(64, 64, 64)},
    "relu_ungate": {"a": Settings(0, 0, 0, 64, 64, 32, fill=264)},
    "relu_unmix": {"a": Settings(128, 64, 64)},
}


def _precision(dtype: torch.dtype) -> str:
    """These products stand in for cuDNN's convolutions, so they follow its setting."""
    cudnn: Any = torch.backends.cudnn
    allowed = dtype == torch.float32 and cudnn.enabled and cudnn.conv.fp32_precision == "tf32"
    return "tf32" if allowed else "ieee"


def settings_for(kernel: str, strip: Tensor, channels: int, **form: int) -> Settings:
    wide = strip.dtype == torch.float32
    tile = pick(strip, f"strip {kernel} {'float32' if wide else '16-bit'}", CANDIDATES[kernel])
    # Hopper's products read shared memory. Other GPUs hold both sides in registers, so they take less.
    if tile.positions >= 64 and not wide and not is_hopper(strip.get_device()):
        tile = tile._replace(depth=tile.depth // 2)
    return _fitted(tile, kernel, wide, _precision(strip.dtype), **form)


@functools.cache
def _fitted(
    tile: Settings, kernel: str, wide: bool, precision: str, **form: Any
) -> Settings:
    # float32 takes twice the room, and without tensor cores a thread holds whole rows of the operands.
    shrink = 1 if not wide else 2 if precision == "tf32" else 4
    if kernel == "normalise":  # it reads float32 whatever the strips are
        shrink = max(shrink // 2, 1)
    return tile._replace(depth=tile.depth // shrink, run=tile.run // shrink, precision=precision, **form)
