"""Strip pooling, and the gates that are built from a map's row and column means."""

from collections.abc import Callable

import torch
from torch import Tensor

from gazeops.ops.strips import reference
from gazeops.ops.strips.gates import MAP_GATE, STRIP_GATE, STRIP_RELU
from gazeops.ops.strips.pool import LINKED_POOL, POOL
from gazeops.ops.strips.shapes import check_map, is_channels_last
from gazeops.ops.strips.spnet import SPNET_GATED
from gazeops.ops.tensors import autocast_dtype

Links = tuple[Tensor | None, ...]
_NO_LINKS: Links = (None, None, None)


def _promoted(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Autocast mixes dtypes, and leaves elementwise ops to take the widest."""
    if len({getattr(t, "dtype", None) for t in tensors}) > 1 and all(autocast_dtype(t) for t in tensors):
        return tuple(t.float() for t in tensors)
    return tensors


def strip_pool(x: Tensor) -> tuple[Tensor, Tensor]:
    """The means of each row and each column: [B, C, H, W] -> rows [B, C, H], cols [B, C, W]."""
    check_map("x", x)
    return POOL(x, is_channels_last(x))


def strip_gate(x: Tensor, rows: Tensor, cols: Tensor) -> Tensor:
    """`x * sigmoid(rows[..., None] + cols[..., None, :])`, for rows [B, C, H] and cols [B, C, W]."""
    return STRIP_GATE(*_promoted(x, rows, cols), False, 0.0, *_NO_LINKS)


def strip_relu(rows: Tensor, cols: Tensor, channels_last: bool = False) -> Tensor:
    """`relu(rows[..., None] + cols[..., None, :])`, as a map in the given format."""
    return STRIP_RELU(*_promoted(rows, cols), channels_last)


def _pool_for_gate(x: Tensor, gate: str, skip: float) -> tuple[Tensor, Tensor, Links]:
    check_map("x", x)
    if POOL.why_reference(x):
        return *reference.pool(x), _NO_LINKS
    if not (x.requires_grad and torch.is_grad_enabled()):
        return *strip_pool(x), _NO_LINKS
    rows, cols, *links = LINKED_POOL.torch_op(x, is_channels_last(x), gate, skip)
    return rows, cols, tuple(links)


def gate_by_strips(
    x: Tensor,
    strips: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
    product: bool = False,
    skip: bool = False,
) -> Tensor:
    """Gate x by `a, b = strips(*strip_pool(x))`, with a backward that writes x's gradient only once.

    The gate is `sigmoid(a[..., None] + b[..., None, :])`, or `a[..., None] * b[..., None, :]` with `product`.
    `skip` adds x to the result.
    """
    rows, cols, links = _pool_for_gate(x, "product" if product else "sum", float(skip))
    wide, rows, cols = _promoted(x, *strips(rows, cols))
    return STRIP_GATE(
        wide, rows, cols, product, float(skip), *(links if wide.dtype == x.dtype else _NO_LINKS)
    )


def gate_by_map(x: Tensor, logits: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """`x * sigmoid(logits(*strip_pool(x)))`, with a backward that writes x's gradient only once."""
    rows, cols, links = _pool_for_gate(x, "map", 0.0)
    wide, values = _promoted(x, logits(rows, cols))
    return MAP_GATE(wide, values, *(links if wide.dtype == x.dtype else _NO_LINKS)[:2])


def gate_by_spnet(
    x: Tensor, strips: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]], weight: Tensor, bias: Tensor
) -> Tensor:
    """`gate_by_map` for logits that are a 1×1 convolution of `strip_relu(*strips(...))`. See spnet.py."""
    rows, cols, links = _pool_for_gate(x, "map", 0.0)
    return SPNET_GATED(x, *strips(rows, cols), weight, bias, *links[:2])
