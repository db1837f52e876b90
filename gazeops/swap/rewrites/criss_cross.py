"""Criss-cross attention, however its rows and columns are moved about.

There are too many ways to write it to match them one by one. It is proven in two steps: between the three
projections and their weighted sum lie only operations that treat all sizes alike, and on a few sizes that
piece of the graph gives our reference's numbers.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx import Node

from gazeops.nn.criss_cross import criss_cross_layer
from gazeops.nn.plain import is_plain_conv
from gazeops.ops.criss_cross import criss_cross_attention, reference
from gazeops.swap.graphs import (
    PRODUCTS,
    ancestors,
    argument,
    is_about_sizes,
    name_of,
    only_user,
    operands,
    part_of,
)
from gazeops.swap.rewrites.formats import format_of_map, is_nchw_weight, with_axis_order
from gazeops.swap.rewrites.sites import cut_out, is_ordinary, nodes_in, replace
from gazeops.swap.tracing import Unprovable

KIND = "criss-cross attention"
_RESHAPES = {"view", "reshape"}
_OPERATIONS = {
    *(*_RESHAPES, "permute", "transpose", "mT", "contiguous", "flatten", "unflatten", "unsqueeze"),
    *("cat", "split", "getitem", "unpack", "expand", "repeat"),
    *(*PRODUCTS, "softmax", "add"),
    # These make the mask for the centre pixel.
    *("tensor", "full", "new_full", "eye", "diag", "neg", "bool", "masked_fill", "to", "type_as", "cuda"),
}
_SIZE_OPERATIONS = {"shape", "size", "dtype", "device", "unpack", "getitem", "add", "mul"}
_LARGEST_AXIS = 4
_PROBES = ((2, 5, 7), (5, 11, 6), (1, 8, 8))  # B, H, W: each is past _LARGEST_AXIS at least once
_FORMATS = (torch.contiguous_format, torch.channels_last)


def _uses_channel_counts(region: set[Node], channels: tuple[int, ...]) -> bool:
    """Raises unless the region has only criss-cross attention's operations, and no constant but an axis."""
    uses = False
    for node in sorted(region):
        name = name_of(node)
        if name not in (_SIZE_OPERATIONS if is_about_sizes(node) else _OPERATIONS):
            raise Unprovable(f"it uses {name or 'another input'}, which {KIND} does not")
        constants: list[Any] = []
        fx.node.map_aggregate((node.args, node.kwargs), constants.append)
        for value in constants:
            if type(value) is int and name in _RESHAPES and value in channels:
                uses = True
            elif (
                (type(value) is int and abs(value) > _LARGEST_AXIS)
                or (type(value) is float and not math.isinf(value))
                or (isinstance(value, torch.dtype) and name == "to" and value != torch.bool)
            ):
                raise Unprovable(f"its {name} has the constant {value}, which {KIND} has not")
    return uses


def _axis_orders(theirs: Callable[..., Tensor], channels: tuple[int, ...], gamma: Any) -> Any:
    """For each format, the result's axes from the outermost in. None if the numbers differ from ours."""
    random = functools.partial(torch.randn, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    orders: dict[torch.memory_format, list[int]] = {}
    for (b, h, w), layout in ((probe, layout) for probe in _PROBES for layout in _FORMATS):
        x, q, k, v = (random(b, c, h, w).contiguous(memory_format=layout) for c in channels)
        scale = [] if gamma is None else [random(gamma.shape)]
        expected = reference.attention(q, k, v, 1.0)
        expected = scale[0] * expected + x if scale else expected
        try:
            found = theirs(x, *(lambda _, y=y: y for y in (q, k, v)), *scale)
        except (RuntimeError, ValueError, IndexError):
            return None
        if found.shape != expected.shape or not torch.allclose(found, expected, rtol=1e-9, atol=1e-9):
            return None
        orders.setdefault(layout, sorted(range(4), key=found.stride().__getitem__, reverse=True))
    return [orders[layout] for layout in _FORMATS]


def _attend(x: Any, convs: Any, gamma: Any, channels: Any, orders: Any, x_leads: bool) -> Tensor | None:
    if not (is_ordinary(x) and x.dim() == 4 and all(is_plain_conv(conv, (1, 1)) for conv in convs)):
        return None
    if (x.shape[1], *(conv.out_channels for conv in convs)) != channels:
        return None
    if gamma is not None and (gamma.numel() != 1 or gamma.dim() > 4):
        return None
    in_nchw = format_of_map(x) != torch.channels_last and is_nchw_weight(convs[2].weight)
    layout = torch.contiguous_format if in_nchw else torch.channels_last
    if x_leads and format_of_map(x) != layout:  # a sum has the strides of its first term
        return None
    x = x.contiguous(memory_format=layout)
    if gamma is None:
        out = criss_cross_attention(*(conv(x) for conv in convs)).clone()  # backward needs ours unchanged
    else:
        out = criss_cross_layer(x, convs, gamma)
        # Under autocast, CCNet's gamma of shape (1,) makes the result float32.
        out = out.to(torch.promote_types(out.dtype, gamma.dtype)) if gamma.dim() else out
    order = orders[0 if in_nchw else 1]
    return with_axis_order(out, order)


def _projections(node: Node) -> list[Node]:
    """The nearest convolutions that a node's values come from."""
    found, seen, pending = [], set(), [node]
    while pending:
        if (node := pending.pop()) in seen or is_about_sizes(node):
            continue
        seen.add(node)
        if name_of(node) == "call":
            found.append(node)
        else:
            pending += node.all_input_nodes
    return sorted(found)


def _with_residual(core: Node, x: Node) -> tuple[Node, Any]:
    """The end of `gamma * core + x`, and gamma; or the core itself and None."""
    scaled = only_user(core)
    gamma = next((side for side in operands(scaled, "mul") if side is not core), None)
    is_scalar = isinstance(gamma, Node) and isinstance(gamma.meta.get("part"), Tensor)
    if not is_scalar or gamma.meta["part"].numel() != 1:  # type: ignore[union-attr]
        return core, None
    end = only_user(scaled)
    return (end, gamma) if operands(end, "add") in ((scaled, x), (x, scaled)) else (core, None)


def _rewrite_one(softmax: Node) -> None:
    def joins_two_products(node: Node) -> bool:
        sides = [ancestors(side, before) for side in operands(node, "add") if isinstance(side, Node)]
        return len(sides) == 2 and all(
            softmax in side and any(name_of(inner) in PRODUCTS for inner in side) for side in sides
        )

    before = ancestors(softmax) - {softmax}
    core = next(filter(joins_two_products, softmax.graph.nodes), None)
    scoring = _projections(softmax)
    calls = [*scoring, *(call for call in _projections(core) if call not in scoring)] if core else []
    convs = list(map(part_of, calls))
    if core is None or len(scoring) != 2 or len(calls) != 3 or len({argument(c, 1) for c in calls}) != 1:
        raise Unprovable(f"it has not the three projections of one map that {KIND} has")
    if not all(isinstance(conv, nn.Conv2d) and conv.kernel_size == (1, 1) for conv in convs):
        raise Unprovable("its projections are not plain 1×1 convolutions")
    x = argument(calls[0], 1)
    channels = (convs[0].in_channels, *(conv.out_channels for conv in convs))
    region = ancestors(core, [x, *calls])
    # Few channels show a slice that ends at the number of channels.
    probed = (
        channels if _uses_channel_counts(region, channels) else (3, 2, 2, 3 + (channels[3] != channels[0]))
    )
    end, gamma = _with_residual(core, x) if channels[3] == channels[0] else (core, None)
    x_leads = gamma is not None and argument(end, 0) is x
    if name_of(only_user(end)) == "contiguous":
        end, x_leads = only_user(end), False
    moves = [node for node in region if name_of(node) == "cuda"]  # CCNet's own code has one
    for order in (calls, [calls[1], calls[0], calls[2]]):
        parts = [argument(call, 0) for call in order]
        inputs = nodes_in((x, parts, gamma))
        if len(set(parts)) < 3:
            break
        orders = _axis_orders(cut_out(end, inputs, moves), probed, gamma and gamma.meta["part"])
        if orders is None:
            continue
        if not replace(end, _attend, x, parts, gamma, channels, orders, x_leads):
            raise Unprovable("it changes its input, or uses its attention weights elsewhere")
        return
    raise Unprovable(f"it differs from {KIND} in its output")


def rewrite(graph: fx.Graph, reasons: list[str]) -> list[str]:
    kinds = []
    for node in list(graph.nodes):
        if name_of(node) == "softmax" and name_of(scores := argument(node, 0)) == "cat":
            if not any(name_of(inner) in PRODUCTS for inner in ancestors(scores)):
                continue
            try:
                _rewrite_one(node)
                kinds.append(KIND)
            except Unprovable as reason:
                reasons.append(str(reason))
    return kinds
