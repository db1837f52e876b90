"""The tiles of the strip layers' Triton kernels.

The branches' products are small, under 1 GFLOP in the models, so time goes into waiting for memory. The tiles
are therefore small enough to give every multiprocessor work, and take the sum in few, deep steps.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gazeops.ops.triton_launcher import is_hopper
from gazeops.select.launches import pick


class Settings(NamedTuple):
    # A program's tile is [positions, channels], and it sums over `depth` channels at a time.
    positions: int = 32
    channels: int = 32
    depth: int = 64
    # A tile of a weight's gradient is [square, sources], and it sums over `run` positions at a time.
    square: int = 32
    sources: int = 32
    run: int = 64
    fill: int = 132  # programs that share the positions of a 1×1 convolution's gradient
    parts: int = 32  # the most parts of a side, whose sums a program loads at once
    # A program adds up `flat` elements of a 1×1 convolution's gradient, `stack` parts at a time.
    flat: int = 128
    stack: int = 32
    pairs: int = 1024  # of channels, whose taps a program reorders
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


# For 16-bit strips on Hopper. Each candidate is the default up to its number of channels.
CANDIDATES: dict[str, dict[int | None, Settings]] = {
    "reorder": {128: Settings(pairs=32, warps=1), None: Settings(pairs=512)},
    "convolve": {None: Settings(64, 16, stages=4)},
    "normalise": {128: Settings(32, 32), None: Settings(32, 32, 128, parts=8, warps=8)},
    "unmix": {128: Settings(64, 32), None: Settings(64, 32, square=64, stages=4)},
    "unnormalise": {128: Settings(), None: Settings(parts=8, flat=1024, stack=4)},
    "unconvolve": {128: Settings(64, 32, run=256), None: Settings(64, 32, square=64, sources=128)},
    "relu_gate": {64: Settings(64, 64, registers=168), None: Settings(128, 128, warps=8)},
    "relu_ungate": {
        64: Settings(square=64, sources=64, fill=264),
        None: Settings(square=128, sources=128, run=32, warps=8, stages=4),
    },
    "relu_unmix": {128: Settings(flat=64, stack=64), None: Settings(128, 128, flat=1024, stack=8, warps=8)},
}


def _precision(dtype: torch.dtype) -> str:
    """These products stand in for cuDNN's convolutions, so they follow its setting."""
    cudnn: Any = torch.backends.cudnn
    allowed = dtype == torch.float32 and cudnn.enabled and cudnn.conv.fp32_precision == "tf32"
    return "tf32" if allowed else "ieee"


def settings_for(kernel: str, strip: Tensor, channels: int, **form: int) -> Settings:
    wide = strip.dtype == torch.float32
    tile = pick(strip, *_offer(kernel, wide, channels))
    return _fitted(tile, wide, is_hopper(strip.get_device()), _precision(strip.dtype), **form)


@functools.cache
def _offer(kernel: str, wide: bool, channels: int) -> tuple[str, dict[str, Settings]]:
    """The launch's name, and its candidates with the default first."""
    tiles = CANDIDATES[kernel]
    default = next(most for most in tiles if most is None or channels <= most)
    offered = {f"for up to {most} channels" if most else "general": tiles[most] for most in (default, *tiles)}
    size = f" to {default} channels" if default else ""
    return f"strip {kernel} {'float32' if wide else '16-bit'}{size}", offered


@functools.cache
def _fitted(tile: Settings, wide: bool, hopper: bool, precision: str, **form: Any) -> Settings:
    # float32 takes twice the room, and without tensor cores a thread holds whole rows of the operands.
    # Hopper's products read shared memory. Other GPUs have less of it, and hold both sides in registers.
    shrink = (2 if precision == "tf32" else 4) if wide else 1 if hopper else 2
    return tile._replace(
        depth=tile.depth // shrink,
        run=tile.run // shrink,
        stages=tile.stages if hopper else min(tile.stages, 3),
        precision=precision,
        **form,
    )
