"""Brings [sample, line, position, channel] tensors into the one layout that the attention kernels read.

That layout has contiguous channels in whole 16-byte vectors, as channels_last maps and ViT projections do.
Read in place, a column of an NCHW map would use 2 bytes of every 32-byte sector; transposing costs less.
"""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from gazeops.ops.triton_launcher import Strided, ceil_div, launch


class _Settings(NamedTuple):
    pixels: int = 64
    channels: int = 64
    warps: int = 4
    stages: int = 1
    registers: int | None = None


@triton.jit
def transpose(source, target, pixels, source_width, target_width, S: tl.constexpr):
    """Copy [sample, pixel, channel], coalesced on both sides. Channels that only the target has become 0."""
    slices, tiles = tl.cdiv(target_width, S.channels), tl.cdiv(pixels, S.pixels)
    program = tl.program_id(0).to(tl.int64)
    channel = (program % slices * S.channels + tl.arange(0, S.channels))[None, :]
    pixel = (program // slices % tiles * S.pixels + tl.arange(0, S.pixels))[:, None]
    sample = program // slices // tiles
    a, b = source.strides, target.strides
    pointers = source.data + sample * a[0] + pixel * a[1] + channel * a[2]
    values = tl.load(pointers, (pixel < pixels) & (channel < source_width), other=0.0)
    pointers = target.data + sample * b[0] + pixel * b[1] + channel * b[2]
    tl.store(pointers, values, (pixel < pixels) & (channel < target_width))


def _is_planar(x: Tensor) -> bool:
    return x.stride(2) == 1 and x.stride(1) == x.shape[2]


def _transpose(source: Tensor, target: Tensor) -> None:
    samples, lines, positions, width = target.shape
    settings = _Settings()
    programs = samples * ceil_div(lines * positions, settings.pixels) * ceil_div(width, settings.channels)
    tensors = tuple(Strided(x, (x.stride(0), x.stride(2), x.stride(3))) for x in (source, target))
    launch(transpose, programs, tensors, (lines * positions, source.shape[3], width), settings)


def writable(x: Tensor) -> Tensor:
    """`x` if it has the kernels' layout, else an empty tensor that has, with channels rounded up."""
    sample, line, position, channel = x.stride()
    width, vector = x.shape[3], 16 // x.itemsize
    if channel == 1 and (sample | line | position | width) % vector == 0 and x.data_ptr() % 16 == 0:
        return x
    return x.new_empty((*x.shape[:3], ceil_div(width, vector) * vector))


def readable(x: Tensor) -> Tensor:
    """`x`, or a copy in the kernels' layout, padded with zeros."""
    staged = writable(x)
    if staged is x:
        return x
    if _is_planar(x):
        _transpose(x, staged)
    else:
        staged[..., : x.shape[3]] = x
        staged[..., x.shape[3] :] = 0
    return staged


def write_back(staged: Tensor, x: Tensor) -> None:
    """Finish what `staged = writable(x)` began."""
    if staged is x:
        return
    if _is_planar(x):
        _transpose(staged, x)
    else:
        x.copy_(staged[..., : x.shape[3]])
