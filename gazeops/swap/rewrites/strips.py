"""The means of a map's rows and columns, and what is built from them. Layers in between stay as they are."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.fx import Node

from gazeops.nn.plain import is_plain_conv
from gazeops.nn.strips import StripParts, relu_gated, spnet_gate
from gazeops.ops.strips.op import gate_with_links, pool_for_gate, strip_pool, strip_relu
from gazeops.select import rules
from gazeops.swap import graphs
from gazeops.swap.graphs import ancestors, argument, name_of, only_user, operands, part_of
from gazeops.swap.rewrites.formats import format_of_map, is_nchw_weight
from gazeops.swap.rewrites.sites import between, is_ordinary, pays, replace


class _Pool(NamedTuple):
    node: Node
    axis: int  # 0 for the rows, 1 for the columns
    keeps_axis: bool
    adaptive: bool
    length: Any  # that an adaptive pool was asked for, where None stands for the map's own


def _as_pool(node: Any) -> _Pool | None:
    if name_of(node) == "mean" and "dtype" not in node.kwargs:
        dim, keeps_axis = argument(node, 1, "dim"), argument(node, 2, "keepdim", False)
        dim = dim[0] if isinstance(dim, tuple | list) and len(dim) == 1 else dim
        if dim in (2, 3, -1, -2) and isinstance(keeps_axis, bool):
            return _Pool(node, 3 - dim % 4, keeps_axis, False, None)
    if name_of(node) == "adaptive_avg_pool2d":
        size = argument(node, 1, "output_size")
        for axis in (0, 1) if isinstance(size, tuple | list) and len(size) == 2 else ():
            if size[1 - axis] == 1 and not isinstance(size[axis], int):
                return _Pool(node, axis, True, True, size[axis])
    return None


def _spread(node: Any) -> tuple[Any, Any]:
    """A strip, and the sizes or the tensor that it is stretched to here."""
    name = name_of(node)
    if name in ("expand", "expand_as") and len(node.args) > 1:
        return node.args[0], node.args[1] if len(node.args) == 2 else node.args[1:]
    if name == "interpolate" and node.kwargs["mode"] in ("nearest", "bilinear") and node.kwargs["size"]:
        return argument(node, 0), node.kwargs["size"]
    return node, ()


def _are_only_broadcast(targets: Any, shape: Any) -> bool:
    for target in targets:
        sizes = target.shape if isinstance(target, Tensor) else target
        if not isinstance(sizes, tuple | list) or len(sizes) > 4:
            return False
        if any(asked != -1 and asked != full for asked, full in zip(sizes[::-1], shape[::-1], strict=False)):
            return False
    return True


def _as_strips(first: Any, second: Any, targets: Any) -> tuple[Tensor, Tensor] | None:
    """[B, C, H, 1] and [B, C, 1, W], in either order, as rows and columns."""
    if not (is_ordinary(first) and is_ordinary(second) and first.dim() == second.dim() == 4):
        return None
    rows, cols = (first, second) if first.shape[3] == 1 else (second, first)
    shape = (*rows.shape[:3], cols.shape[3])
    if rows.shape[3] != 1 or cols.shape[:3] != (*shape[:2], 1) or 1 in shape[2:] or rows.dtype != cols.dtype:
        return None
    return (rows.squeeze(3), cols.squeeze(2)) if _are_only_broadcast(targets, shape) else None


def _pool_both(x: Any, gate: str, skip: bool) -> Any:
    """The rows, the columns and the links to a gate; None where PyTorch's own means are as fast."""
    layout = format_of_map(x)
    if layout is None or not pays(rules.swapped_gate(x, layout == torch.channels_last)):
        return None
    return pool_for_gate(x, gate, float(skip)) if gate else (*strip_pool(x), ())


def _strip(pooled: Any, x: Tensor, axis: int, keeps_axis: bool, adaptive: bool, length: Any) -> Any:
    if pooled is None or (length is not None and length != x.shape[2 + axis]):
        return None
    strip = pooled[axis].unsqueeze(3 - axis) if keeps_axis else pooled[axis]
    # A copy, as the user's code may write to it. An adaptive pool keeps the map's format; a mean does not.
    return strip.clone(memory_format=format_of_map(x) if adaptive else torch.contiguous_format)


def _gated(pooled: Any, x: Tensor, first: Any, second: Any, targets: Any, how: tuple[bool, ...]) -> Any:
    product, skip, x_leads = how
    strips = None if pooled is None else _as_strips(first, second, targets)
    if strips is None or (*strips[0].shape, strips[1].shape[2]) != x.shape:
        return None
    if first.dtype != x.dtype and not torch.is_autocast_enabled(x.device.type):
        return None
    # A product has the format of its first factor.
    if not (x_leads or (x.is_contiguous() and first.is_contiguous() and second.is_contiguous())):
        return None
    return gate_with_links(x, *strips, product, skip, pooled[2])


def _crossed(first: Any, second: Any, targets: Any) -> Tensor | None:
    strips, layout = _as_strips(first, second, targets), format_of_map(first)
    if strips is None or layout is None or layout != format_of_map(second):
        return None
    if not pays(rules.swapped_strip_block(strips[0].numel() * strips[1].shape[2])):
        return None
    return strip_relu(*strips, layout == torch.channels_last)


def _spblock(x: Any, parts: Any, targets: Any, lengths: Any, adaptive: bool, multiplies: bool) -> Any:
    block, layout = StripParts(*parts), format_of_map(x)
    convs = (block.conv1, (3, 1)), (block.conv2, (1, 3)), (block.conv3, (1, 1))
    if layout is None or not pays(rules.swapped_strip_block(x.numel())):
        return None
    if not all(is_plain_conv(conv, kernel) for conv, kernel in convs):
        return None
    width = block.conv3.in_channels
    if block.conv1.out_channels != width or block.conv2.out_channels != width:
        return None
    if multiplies and block.conv3.out_channels != x.shape[1]:
        return None
    if not _are_only_broadcast(targets, (x.shape[0], width, *x.shape[2:])):
        return None
    if any(length is not None and length != side for length, side in zip(lengths, x.shape[2:], strict=True)):
        return None
    # The gate must come out in the format of x, as ours does.
    in_nchw = [is_nchw_weight(conv.weight) for conv, _ in convs]
    if not ((adaptive or not in_nchw[2]) if layout == torch.channels_last else all(in_nchw)):
        return None
    return relu_gated(x, block) if multiplies else spnet_gate(x, block)


def _feeds(node: Any, *kinds: type) -> list[Node]:
    """The calls of layers of these kinds, if the node's result goes through them and nowhere else."""
    calls = []
    for kind in kinds:
        if not isinstance(part_of(node := only_user(node)), kind):
            return []
        calls.append(node)
    return calls


def _crossing(node: Any) -> list[tuple[Any, Any]]:
    """The two sides of `relu(a + b)`, each as in `_spread`."""
    return list(map(_spread, operands(argument(node, 0), "add"))) if name_of(node) == "relu" else []


def _replace_spblock(x: Node, rows: _Pool, cols: _Pool) -> Node | None:
    first, second = (_feeds(pool.node, nn.Conv2d, nn.BatchNorm2d) for pool in (rows, cols))
    if not (first and second and rows.keeps_axis and cols.keeps_axis):
        return None
    for relu in x.graph.nodes:
        sides, mix = _crossing(relu), _feeds(relu, nn.Conv2d)
        if not mix or [strip for strip, _ in sides] not in ([first[1], second[1]], [second[1], first[1]]):
            continue
        kernels = [part_of(call).kernel_size for call in (first[0], second[0], mix[0])]
        if name_of(end := only_user(mix[0])) != "sigmoid" or kernels != [(3, 1), (1, 3), (1, 1)]:
            return None
        if multiplies := operands(only_user(end), "mul") in ((x, end), (end, x)):
            multiplies = not graphs.is_in_place(only_user(end))
        parts = [argument(call, 0) for call in (*first, *second, *mix)]
        sizes = [target for _, target in sides], (rows.length, cols.length)
        how = rows.adaptive and cols.adaptive, multiplies
        return replace(only_user(end) if multiplies else end, _spblock, x, parts, *sizes, *how)
    return None


def _factors(node: Any, x: Node) -> list[Any]:
    sides = operands(node, "mul") if node is not x else ()
    return [factor for side in sides for factor in _factors(side, x)] if sides else [node]


def _gate_of(x: Node, pools: set[Node]) -> tuple[Node, list[tuple[Any, Any]], tuple[bool, ...]] | None:
    """The end of `x * a * b` or `x * sigmoid(a + b)`, perhaps plus x; a and b; and `_gated`'s `how`."""
    for end in x.graph.nodes:
        factors = _factors(end, x)
        others = [factor for factor in factors if factor is not x]
        if len(others) != len(factors) - 1:
            continue
        if not (product := len(others) == 2):
            is_sum = len(others) == 1 and name_of(others[0]) == "sigmoid"
            others = list(operands(argument(others[0], 0), "add")) if is_sum else []
        if others and all(isinstance(side, Node) and pools & ancestors(side) for side in others):
            skip = operands(only_user(end), "add") in ((x, end), (end, x))
            skip = skip and "input" not in graphs.written_by(only_user(end)) - graphs.memory_of(end)
            how = product, skip, factors[0] is x
            return only_user(end) if skip else end, list(map(_spread, others)), how
    return None


def _rewrite_pair(x: Node, rows: _Pool, cols: _Pool) -> str | None:
    if site := _replace_spblock(x, rows, cols):
        site.meta["keeps_format"] = True
        return "SPBlock"
    graph, pools = x.graph, {rows.node, cols.node}
    gate = _gate_of(x, pools)
    crossings = [
        node
        for node in graph.nodes
        if (sides := _crossing(node))
        and all(isinstance(strip, Node) and pools & ancestors(strip) for strip, _ in sides)
        and all(target != () for _, target in sides)
    ]
    last = max(*pools, *gate[:1] if gate else ())
    if any(graphs.written_by(node) & graphs.memory_of(x) for node in between(min(pools), last)):
        return None
    if not (gate or crossings or rows.adaptive):
        return None
    product, skip, _ = gate[2] if gate else (False, False, False)
    with graph.inserting_before(min(pools)):
        form = ("product" if product else "sum") if gate else ""
        pooled = graph.call_function(_pool_both, (x, form, skip))
    sites = [pooled]
    kind = "strip pooling"
    if gate and replace(gate[0], _gated, pooled, x, *_unzipped(gate[1]), gate[2]):
        kind = "coordinate attention" if product else "strip attention"
    for node in crossings:
        sites.append(replace(node, _crossed, *_unzipped(_crossing(node))))  # type: ignore[arg-type]
    for pool in (rows, cols):
        if (site := replace(pool.node, _strip, pooled, x, *pool[1:])) and pool.adaptive:
            sites.append(site)
    for site in filter(None, sites):
        site.meta["keeps_format"] = True
    return kind


def _unzipped(sides: list[tuple[Any, Any]]) -> tuple[Any, Any, list[Any]]:
    (first, first_target), (second, second_target) = sides
    return first, second, [first_target, second_target]


def rewrite(graph: fx.Graph, reasons: list[str]) -> list[str]:
    kinds = []
    for node in list(graph.nodes):
        rows = _as_pool(node)
        if rows is None or rows.axis != 0:
            continue
        x = argument(node, 0)
        pools = filter(None, map(_as_pool, x.users))
        if cols := next((pool for pool in pools if pool.axis == 1 and argument(pool.node, 0) is x), None):
            if kind := _rewrite_pair(x, rows, cols):
                kinds.append(kind)
            else:
                reasons.append("its strips feed no gate that gazeops has")
    return kinds
