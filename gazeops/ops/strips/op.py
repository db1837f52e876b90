"""The calls that users and layers make."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gazeops.compat import any_autocast
from gazeops.ops.strips.gates import STRIP_GATE, STRIP_RELU
from gazeops.ops.strips.linked import LINKED_MAP_GATE, LINKED_POOL, LINKED_STRIP_GATE, LinkedGate
from gazeops.ops.strips.pool import POOL
from gazeops.ops.strips.shapes import handed_out
from gazeops.ops.strips.spnet import SPNET_GATED
from gazeops.ops.tensors import autocast_dtype, is_channels_last

StripsToStrips = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def _promoted(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Autocast mixes dtypes, and leaves elementwise ops to take the widest."""
    if any_autocast() and all(autocast_dtype(t) for t in tensors) and len({t.dtype for t in tensors}) > 1:
        return tuple(t.float() for t in tensors)
    return tensors


def _format_flag(x: Tensor) -> bool:
    # A malformed x gets its error from the op's own check.
    return isinstance(x, Tensor) and x.dim() == 4 and is_channels_last(x)


def strip_pool(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean of each row and of each column of a map, in one pass.

    Args:
        x: [B, C, H, W].

    Returns:
        The rows, [B, C, H], and the columns, [B, C, W].

    Example:
        >>> rows, cols = gazeops.strip_pool(torch.randn(4, 64, 30, 40))
        >>> rows.shape, cols.shape
        (torch.Size([4, 64, 30]), torch.Size([4, 64, 40]))
    """
    return handed_out(*POOL(x, _format_flag(x)))


def strip_gate(x: Tensor, rows: Tensor, cols: Tensor) -> Tensor:
    """`x * sigmoid(rows[..., None] + cols[..., None, :])`, without storing the gate.

    Args:
        x: [B, C, H, W].
        rows: a logit for each row, [B, C, H].
        cols: a logit for each column, [B, C, W].

    Returns:
        [B, C, H, W], in x's memory format.

    Example:
        >>> x = torch.randn(4, 64, 30, 40)
        >>> gazeops.strip_gate(x, *gazeops.strip_pool(x)).shape
        torch.Size([4, 64, 30, 40])
    """
    return STRIP_GATE(*_promoted(x, rows, cols), False, 0.0)


def strip_relu(rows: Tensor, cols: Tensor, channels_last: bool = False) -> Tensor:
    """`relu(rows[..., None] + cols[..., None, :])`, as a map in the given format."""
    return STRIP_RELU(*_promoted(rows, cols), channels_last)


def pool_for_gate(x: Tensor, gate: str, skip: float) -> tuple[Tensor, Tensor, Sequence[Tensor]]:
    """The strips, and the links if backward is to use them: see linked.py."""
    inputs = x, _format_flag(x), gate, skip
    LINKED_POOL.check(*inputs)
    if not (x.requires_grad and torch.is_grad_enabled() and LINKED_POOL.takes(*inputs)):
        return *strip_pool(x), ()
    rows, cols, *links = LINKED_POOL.run_kernel(*inputs)
    return *handed_out(rows, cols), links


def _gate(
    op: LinkedGate,
    x: Tensor,
    operands: Sequence[Tensor],
    options: tuple[bool | float, ...],
    links: Sequence[Tensor],
) -> Tensor:
    wide, *operands = _promoted(x, *operands)
    if links and wide.dtype == x.dtype:
        return op.run_kernel(x, *operands, *options, *links)
    return op.unlinked(wide, *operands, *options)


def gate_with_links(
    x: Tensor, rows: Tensor, cols: Tensor, product: bool, skip: bool, links: Sequence[Tensor]
) -> Tensor:
    """The second half of `gate_by_strips`, whose first is `pool_for_gate`."""
    return _gate(LINKED_STRIP_GATE, x, (rows, cols), (product, float(skip)), links)


def gate_by_strips(x: Tensor, strips: StripsToStrips, product: bool = False, skip: bool = False) -> Tensor:
    """Gate a map by a function of its strips, with a backward that writes the map's gradient only once.

    Args:
        x: [B, C, H, W].
        strips: takes the means of the rows, [B, C, H], and of the columns, [B, C, W]; gives `a` and `b` in
            the same shapes.
        product: the gate is `a[..., None] * b[..., None, :]`, and not the sigmoid of their sum.
        skip: add x to the result.

    Returns:
        [B, C, H, W], in x's memory format.

    Example:
        >>> conv = torch.nn.Conv1d(64, 64, 5, padding=2, groups=64)
        >>> gate_by_strips(torch.randn(4, 64, 30, 40), lambda rows, cols: (conv(rows), conv(cols))).shape
        torch.Size([4, 64, 30, 40])
    """
    rows, cols, links = pool_for_gate(x, "product" if product else "sum", float(skip))
    return gate_with_links(x, *strips(rows, cols), product, skip, links)


def gate_by_map(x: Tensor, logits: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """`x * sigmoid(logits(*strip_pool(x)))`, with a backward that writes x's gradient only once.

    Args:
        x: [B, C, H, W].
        logits: takes the means of the rows, [B, C, H], and of the columns, [B, C, W]; gives [B, C, H, W].

    Returns:
        [B, C, H, W], in x's memory format.

    Example:
        >>> x = torch.randn(4, 64, 30, 40)
        >>> gate_by_map(x, lambda rows, cols: rows[..., None] * cols[:, :, None]).shape
        torch.Size([4, 64, 30, 40])
    """
    rows, cols, links = pool_for_gate(x, "map", 0.0)
    return _gate(LINKED_MAP_GATE, x, [logits(rows, cols)], (), links)


def gate_by_spnet(x: Tensor, strips: StripsToStrips, weight: Tensor, bias: Tensor) -> Tensor:
    """`gate_by_map` for logits that are a 1×1 convolution of `strip_relu(*strips(...))`. See spnet.py."""
    rows, cols, links = pool_for_gate(x, "map", 0.0)
    if not links:
        return SPNET_GATED(x, *strips(rows, cols), weight, bias, None, None)
    grad_link, logit_link, _ = links
    return SPNET_GATED.run_kernel(x, *strips(rows, cols), weight, bias, grad_link, logit_link)
