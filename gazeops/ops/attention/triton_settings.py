"""The candidate launch settings of the attention kernels: a table, looked up by dtype, sizes and GPU."""

import functools
import math
from typing import Any, NamedTuple

import torch

ANY = math.inf
_LENGTHS = 64, 256, ANY  # are tuned apart, also where they share a row


class Settings(NamedTuple):
    width: int  # tile sizes: channels of q and k,
    v_width: int  # of v,
    queries: int
    keys: int
    # A smaller tile for a short remainder, so that 197 tokens cost 208 and not 256. Backward ignores
    # `query_tail`: the ptxas of Triton 3.6 and 3.7 miscompiles such a tail for Hopper.
    query_tail: int = 0
    key_tail: int = 0
    # How backward gets dv, which it rounds once. "held": in registers, if one tile holds v's channels.
    # "streamed": slice by slice, if one tile holds the queries. "apart": from programs of its own.
    dv: str = "held"
    dv_width: int = 0  # the channels of such a program
    dq_apart: bool = False  # two more products, but dq is never read back
    warps: int = 4
    stages: int = 2
    registers: int | None = None  # a cap, so that more programs share a multiprocessor
    precision: str = "ieee"
    planar: int = 0  # v and what has its size are NCHW, and one load takes this many positions
    masked: bool = False
    chains: int = 1  # partial sums in an exact float32 product

    @property
    def one_reader(self) -> bool:
        """Whether backward reads a tile of v in one program only."""
        return self.dv != "apart" and not self.dq_apart


class Row(NamedTuple):
    """The candidates for calls up to these sizes. The first of each kernel is its default."""

    width: int
    v_width: float
    length: float
    forward: tuple[Settings, ...]
    backward: tuple[Settings, ...]


class Launch(NamedTuple):
    name: str
    candidates: dict[str, Settings]


_HEAD_FORWARD = (
    Settings(64, 64, 64, 64, query_tail=16, key_tail=16, registers=168),
    Settings(64, 64, 128, 32, key_tail=16, warps=8, stages=3, registers=128),
)
_WIDE_FORWARD = (
    Settings(64, 128, 128, 32, warps=8, stages=3, registers=128),
    Settings(64, 128, 64, 64, key_tail=16),
)
_LEAN = Settings(64, 64, 32, 64, dq_apart=True, stages=3, registers=128)  # 16 warps to a multiprocessor
# Under Triton 3.9, a second stage spills on sm_120, and the lack of a cap on sm_100.
_APART = Settings(64, 64, 32, 64, dq_apart=True, stages=1, registers=255)
_WINDOW = Settings(32, 32, 64, 64, dv="streamed", stages=3, registers=168)
_WIDE = Settings(64, 64, 64, 64, dv="apart", dv_width=128, stages=3)

_SHORT = Row(
    128, ANY, 32,
    (Settings(128, 128, 32, 32, stages=1), Settings(128, 256, 32, 32, warps=8, stages=1)),
    (Settings(128, 64, 32, 32, dv="streamed", stages=3), Settings(128, 128, 32, 32, dv="streamed", warps=8)),
)  # fmt: skip
_WIDEST = Row(
    256, ANY, ANY,
    (Settings(256, 128, 32, 32),),
    (Settings(256, 64, 32, 32, dv="apart", dv_width=128, dq_apart=True),),
)  # fmt: skip

# In 16 bits, a row ends at 1024 tokens unless dq is apart, so that dq has few parts.
_HOPPER: tuple[Row, ...] = (
    Row(
        16, 64, 1024,
        (Settings(16, 64, 64, 64, registers=168), _HEAD_FORWARD[1]._replace(width=16, key_tail=0)),
        (Settings(16, 64, 64, 64, stages=3), _LEAN._replace(width=16)),
    ),
    Row(
        32, 32, 64,
        (Settings(32, 32, 64, 64, stages=1),),
        (_WINDOW, Settings(32, 32, 64, 32, dv="streamed", warps=2, stages=3)),
    ),
    Row(
        32, ANY, 64,
        (Settings(32, 128, 64, 64, stages=1), _WIDE_FORWARD[1]),
        (_WINDOW, Settings(32, 64, 64, 64, dv="streamed", stages=3)),
    ),
    Row(
        64, 64, 1024,
        _HEAD_FORWARD,
        (
            _LEAN,
            Settings(64, 64, 32, 64, key_tail=16, stages=3),
            Settings(64, 64, 64, 128, warps=8, stages=3),
        ),
    ),
    Row(64, 64, ANY, _HEAD_FORWARD[:1], (_LEAN,)),
    _SHORT,
    Row(
        64, ANY, 128,
        _WIDE_FORWARD,
        (
            Settings(64, 32, 128, 64, dv="streamed", stages=3),
            Settings(64, 32, 128, 128, dv="streamed", warps=8, stages=3),
            _WIDE,
        ),
    ),
    Row(64, ANY, 1024, _WIDE_FORWARD, (_WIDE, _WIDE._replace(dq_apart=True))),
    _WIDEST,
)  # fmt: skip

# Hopper's products read shared memory. Most other GPUs hold both sides in registers, so tiles are smaller.
# sm_100 runs tiles of 64 rows in its tensor memory, by other instructions; the last candidates avoid those.
_OTHERS: tuple[Row, ...] = (
    Row(
        16, 64, 1024,
        (Settings(16, 64, 64, 64), Settings(16, 64, 32, 32, warps=2)),
        (Settings(16, 64, 32, 64, stages=3), Settings(16, 64, 32, 32, dq_apart=True, warps=2)),
    ),
    Row(
        64, 64, 1024,
        (Settings(64, 64, 64, 64, key_tail=16), Settings(64, 64, 32, 32, warps=2)),
        (_APART, Settings(64, 64, 32, 32)),
    ),
    Row(64, 64, ANY, (Settings(64, 64, 64, 64, key_tail=16),), (_APART,)),
    _SHORT,
    Row(
        64, ANY, 1024,
        (Settings(64, 128, 64, 32), Settings(64, 128, 32, 32)),
        (
            Settings(64, 32, 32, 64, dv="apart", dv_width=128, stages=3),
            Settings(64, 64, 32, 32, dv="apart", dv_width=128, dq_apart=True),
        ),
    ),
    _WIDEST,
)  # fmt: skip

# A mask is loaded element by element, each with a register and an address, so the tiles are small.
_MASKED: tuple[Row, ...] = (
    Row(32, 32, 64, (Settings(32, 32, 64, 32),), (Settings(32, 32, 32, 64, stages=3),)),
    Row(64, 64, ANY, (Settings(64, 64, 64, 32),), (Settings(64, 64, 32, 64, dq_apart=True),)),
    _WIDEST,
)

# Small tiles, because exact float32 products are unrolled multiply-adds.
_FLOAT32 = (
    # On so few tokens one rounding can decide a gradient's error. The small tiles pay for the chains.
    Row(
        16, 64, 16,
        (Settings(16, 64, 16, 16, chains=4),),
        (Settings(16, 64, 16, 16, registers=255, chains=4),),
    ),
    Row(16, 64, ANY, (Settings(16, 64, 32, 32),), (Settings(16, 64, 16, 32, registers=255),)),
    Row(
        64, ANY, ANY,
        (Settings(64, 64, 32, 32),),
        (Settings(64, 16, 32, 32, dv="apart", dv_width=64, warps=8, registers=255),),
    ),
    Row(
        256, ANY, ANY,
        (Settings(256, 64, 16, 16),),
        (Settings(256, 32, 16, 16, dv="apart", dv_width=64, warps=8, registers=255),),
    ),
)  # fmt: skip


def _name(s: Settings) -> str:
    name = f"{s.queries}x{s.keys}x{s.v_width}, {s.warps} warps"
    return name + ", dq apart" * s.dq_apart + f", dv {s.dv}" * (s.dv != "held")


@functools.lru_cache(1024)
def launches_for(
    dtype: torch.dtype,
    precision: str,
    hopper: bool,
    width: int,
    v_width: int,
    length: int,
    masked: bool = False,
) -> tuple[Launch, Launch]:
    """Forward and backward, from the first row that holds these sizes."""
    kind, rows = "16-bit", _MASKED if masked else _HOPPER if hopper else _OTHERS
    if dtype == torch.float32:
        kind, rows = precision, _FLOAT32
    row = next(row for row in rows if width <= row.width and v_width <= row.v_width and length <= row.length)
    longest = min(most for most in (row.length, *_LENGTHS) if length <= most)
    sizes = f"{'masked ' * masked}{kind} {row.width}/{row.v_width}, length {longest}".replace("inf", "any")
    common: dict[str, Any] = {"precision": precision} | ({"masked": True, "registers": 255} if masked else {})
    forward, backward = (
        {_name(s): s._replace(**common) for s in kernel} for kernel in (row.forward, row.backward)
    )
    return Launch(f"attention forward {sizes}", forward), Launch(f"attention backward {sizes}", backward)


@functools.cache
def for_planar_rows(default: Settings, vector: int, backward: bool) -> Settings:
    """A kernel's default, adapted to the rows of an NCHW map."""
    s = default._replace(planar=vector, query_tail=0, key_tail=0)
    if vector > 1:
        return s
    # Loaded one by one, each element takes a register and an address, so fewer are loaded at a time.
    s = s._replace(registers=255)
    if not backward:
        return s._replace(keys=min(s.keys, 32, 512 * s.warps // s.v_width))  # 16 of v for each thread
    if s.dv == "held":
        return s._replace(queries=min(s.queries, 32), dq_apart=True)
    return s._replace(v_width=min(s.v_width, 32), dv_width=min(s.dv_width, 64))


@functools.cache
def for_mask_gradient(backward: Settings) -> Settings:
    """Its queries are the rows, so the two tile sizes change places."""
    return backward._replace(queries=backward.keys, keys=backward.queries)


@functools.cache
def preparation(rows: Settings) -> Settings:
    """For the pass ahead of a backward with these settings."""
    # With 64 queries Hopper's products take over, and Triton 3.8 refills their buffer while they still read.
    # Left to itself, ptxas spills a few registers to stay under a round number.
    shared = {name: getattr(rows, name) for name in ("precision", "planar", "masked", "chains")}
    return Settings(0, 64, 32, 0, registers=128 if rows.planar else None, **shared)
