"""A few calls of each op, without data: small ones for `gazeops doctor`, real sizes for `gazeops tune`."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from gazeops.ops.attention import ATTENTION, PACKED_ATTENTION
from gazeops.ops.base import Op
from gazeops.ops.convolution import CONVOLUTION
from gazeops.ops.criss_cross import AFFINITY, AGGREGATE, CRISS_CROSS_ATTENTION
from gazeops.ops.norm import ADDED_LAYER_NORM, POOLED_NORM_ACT, PROJECTED_NORM_ACT, TRACKED_NORM_ACT
from gazeops.ops.spatial_attention import SPATIAL_ATTENTION
from gazeops.ops.strips.branches import LAYER
from gazeops.ops.strips.gates import STRIP_GATE
from gazeops.ops.strips.linked import LINKED_POOL
from gazeops.ops.strips.pool import POOL
from gazeops.select.calls import Call, Shape

type Sample = tuple[Op, Call]
Extent = Literal["small", "quick", "full"]

# "quick" takes the first of each list. The maps are [B, C, H, W], the tokens [B, heads, N, D].
_ATTENDED = [(16, 64, 112, 112), (2, 512, 97, 97), (16, 256, 112, 112), (32, 1024, 20, 20), (16, 64, 56, 56)]
_GATED = [(16, 64, 112, 112), (16, 128, 56, 56), (16, 256, 28, 28), (16, 512, 14, 14)]
_TOKENS = [(256, 6, 197, 64), (32, 6, 785, 64), (4096, 3, 49, 32), (1, 6, 197, 64)]
_SMALL_MAP = (4, 64, 20, 24)
_SMALL_TOKENS = [(4, 2, 197, 64), (32, 8, 50, 32)]  # 197 leaves the kernels a short last tile
_LONGEST_WINDOW = 64
_CPU_BATCH_DIVISOR = 4


def _tensor(*shape: int, dtype: torch.dtype = torch.float32, channels_last: bool = False) -> Tensor:
    x = torch.empty(shape, dtype=dtype, device="meta")
    return (x.to(memory_format=torch.channels_last) if channels_last else x).requires_grad_()


def _sample(op: Op, *inputs: Any) -> Sample:
    with torch.enable_grad():
        return op, Call.of(op.name, inputs)


def _norm(channels: int) -> tuple[Tensor, ...]:
    vector, batches = _tensor(channels), torch.empty((), dtype=torch.int64, device="meta")
    return vector, vector, vector.detach(), vector.detach(), batches


def _attended(shape: Shape, **kind: Any) -> Iterator[Sample]:
    b, c, h, w = shape
    q, v, weights = (_tensor(b, channels, h, w, **kind) for channels in (c // 8, c, h + w - 1))
    yield _sample(CRISS_CROSS_ATTENTION, q, q, v, 1.0)
    yield _sample(AFFINITY, q, q)
    yield _sample(AGGREGATE, weights, v)


def _gated(shape: Shape, dtype: torch.dtype, channels_last: bool) -> Iterator[Sample]:
    b, c, h, w = shape
    x, vector = _tensor(*shape, dtype=dtype, channels_last=channels_last), _tensor(c)
    rows, cols = (_tensor(b, c, length, dtype=dtype) for length in (h, w))
    tall, wide, mix = (_tensor(c, c, *taps, channels_last=channels_last) for taps in ((3, 1), (1, 3), (1, 1)))
    norm = *_norm(c), 0.1
    yield _sample(LAYER, x, tall, *norm, wide, *norm, mix, vector, 1e-5)
    yield _sample(POOL, x, channels_last)
    yield _sample(STRIP_GATE, x, rows, cols, False, 0.0)
    yield _sample(LINKED_POOL, x, channels_last, "product", 0.0)
    yield _sample(SPATIAL_ATTENTION, x, _tensor(1, 2, 7, 7), _tensor(1))
    if channels_last:
        yield _sample(TRACKED_NORM_ACT, x, x, *norm, 1e-5, True)


def _gpu_norms(maps: Sequence[Shape], tokens: Shape, dtype: torch.dtype) -> Iterator[Sample]:
    for b, c, h, w in maps:
        x, wide = (_tensor(b, channels, h, w, dtype=dtype, channels_last=True) for channels in (c, 4 * c))
        yield _sample(
            PROJECTED_NORM_ACT, x, wide, _tensor(4 * c, c, 1, 1), *_norm(4 * c), True, 0.1, 1e-5, True
        )
        yield _sample(POOLED_NORM_ACT, x, *_norm(c), True, 0.1, 1e-5)
    b, heads, n, d = tokens
    x, branch, vector = _tensor(b, n, heads * d), _tensor(b, n, heads * d, dtype=dtype), _tensor(heads * d)
    yield _sample(ADDED_LAYER_NORM, x, branch, vector, vector, 1e-6)


def _attending(shape: Shape, dtype: torch.dtype) -> Iterator[Sample]:
    b, heads, n, d = shape
    bias = _tensor(1, heads, n, n, dtype=dtype) if n <= _LONGEST_WINDOW else None  # learned, as in Swin
    yield _sample(PACKED_ATTENTION, _tensor(b, n, 3, heads, d, dtype=dtype), None, d**-0.5)
    yield _sample(ATTENTION, *[_tensor(*shape, dtype=dtype)] * 3, bias, d**-0.5)


def samples(device: torch.device, extent: Extent) -> list[Sample]:
    on_gpu = device.type == "cuda"
    dtype = torch.bfloat16 if on_gpu else torch.float32

    def sizes(real: Sequence[Shape], small: Sequence[Shape]) -> Sequence[Shape]:
        if extent == "small":
            return small
        real = real[: 1 if extent == "quick" else None]
        return real if on_gpu else [(max(b // _CPU_BATCH_DIVISOR, 1), *rest) for b, *rest in real]

    found = [sample for shape in sizes(_TOKENS, _SMALL_TOKENS) for sample in _attending(shape, dtype)]
    for channels_last in (True, False) if extent == "full" else (True,):
        for shape in sizes(_ATTENDED, [_SMALL_MAP]):
            found += _attended(shape, dtype=dtype, channels_last=channels_last)
        for shape in sizes(_GATED, [_SMALL_MAP]):
            found += _gated(shape, dtype, channels_last)
    if on_gpu:
        found += _gpu_norms(sizes(_GATED[:2], [_SMALL_MAP]), sizes(_TOKENS, _SMALL_TOKENS)[0], dtype)
    for b, c, h, w in [] if on_gpu else sizes(_GATED, [_SMALL_MAP]):
        x, weight = _tensor(b, c, h, w, channels_last=True), _tensor(c, c, 3, 3, channels_last=True)
        found.append(_sample(CONVOLUTION, x, weight, None, 1, 1, 1))
    return found
