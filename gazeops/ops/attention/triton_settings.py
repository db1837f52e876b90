"""The launch settings of the attention kernels: a short table, looked up by dtype, widths and GPU."""

import functools
from typing import NamedTuple

import torch

# Up to this many keys one program gives a sequence's three gradients in one pass. dq is then rounded once per
# tile of keys, so longer sequences take a second kernel for it.
SINGLE_PASS_KEYS = 512


class Settings(NamedTuple):
    width: int  # tile sizes: channels of q and k,
    v_width: int  # of v,
    queries: int
    keys: int
    query_tail: int = 0  # a smaller tile for a short remainder, so that 197 tokens cost 208 and not 256
    key_tail: int = 0
    sliced: bool = False  # backward walks v's channels tile by tile, so v may have any width
    warps: int = 4
    stages: int = 2
    registers: int | None = None  # a cap, so that more programs share a multiprocessor
    precision: str = "ieee"


class Family(NamedTuple):
    forward: Settings
    backward: Settings
    backward_queries: Settings
    prepare: Settings = Settings(0, 64, 32, 0)


def _half(hopper: bool) -> tuple[Family, ...]:
    # Hopper's products read shared memory. Other GPUs hold both sides in registers, so tiles are smaller.
    if hopper:
        narrow = Settings(16, 64, 64, 64, query_tail=16, stages=3)
        head = Settings(64, 64, 32, 64, query_tail=16, key_tail=16, stages=3)
        wide = Settings(64, 32, 64, 128, query_tail=16, sliced=True, warps=8, stages=3)
    else:
        narrow = Settings(16, 64, 32, 64, stages=3)
        head = Settings(64, 64, 16, 64, stages=3)
        wide = Settings(64, 32, 32, 64, sliced=True, stages=3)
    cap = 168 if hopper else None  # three programs to a multiprocessor
    long, long_and_wide = Settings(64, 64, 64, 64), Settings(256, 64, 32, 32)
    return (
        Family(Settings(16, 64, 64, 64, query_tail=16, key_tail=16, registers=cap), narrow, long),
        Family(Settings(64, 64, 64, 64, query_tail=16, key_tail=16, registers=cap), head, long),
        Family(Settings(64, 128, 64, 64, key_tail=16), wide, long),
        Family(Settings(128, 128, 64, 32), Settings(128, 128, 32, 64, warps=8), long_and_wide),
        Family(Settings(256, 128, 64, 32), Settings(256, 64, 32, 32, sliced=True), long_and_wide),
    )


def _float() -> tuple[Family, ...]:
    # Small tiles, because exact float32 products are unrolled multiply-adds.
    narrow = Settings(16, 32, 32, 32, sliced=True, registers=255)
    head = Settings(64, 16, 32, 32, sliced=True, warps=8, registers=255)
    widest = Settings(256, 32, 16, 16, sliced=True, warps=8, registers=255)
    return (
        Family(Settings(16, 64, 32, 32), narrow, head),
        Family(Settings(64, 64, 32, 32), head, head),
        Family(Settings(256, 64, 16, 16), widest, widest),
    )


@functools.cache
def family(dtype: torch.dtype, width: int, v_width: int, precision: str, hopper: bool) -> Family:
    """The first row of the table that holds these widths."""
    row = next(
        row
        for row in (_float() if dtype == torch.float32 else _half(hopper))
        if width <= row.backward.width and (row.backward.sliced or v_width <= row.backward.v_width)
    )
    return Family(*(settings._replace(precision=precision) for settings in row))
