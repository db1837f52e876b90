"""Attention, as a call of `scaled_dot_product_attention` or written out as two products and a softmax."""

import math
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from gazeops.ops.attention import attention, packed_attention
from gazeops.ops.tensors import autocast_dtype
from gazeops.select import rules
from gazeops.swap import graphs
from gazeops.swap.graphs import argument, name_of, only_user, operands
from gazeops.swap.rewrites.sdpa import beats_sdpa, broadcasts_to, fits, sdpa_arguments, with_strides_of_sdpa
from gazeops.swap.rewrites.sites import between, is_ordinary, pays, replace
from gazeops.swap.tracing import Unprovable

type Step = tuple[str, Any]  # what is done to the scores, and with what


def _unpacked(tensors: Any) -> Any:
    """q, k and v, which may come as one [B, N, 3, heads, D]."""
    if len(tensors) == 3:
        return tensors
    (qkv,) = tensors
    is_packed = is_ordinary(qkv) and qkv.dim() == 5 and qkv.shape[2] == 3
    return qkv.detach().permute(2, 0, 3, 1, 4).unbind(0) if is_packed else (None, None, None)


def _attend(tensors: Any, scale: float | None, mask: Tensor | None) -> Tensor:
    if len(tensors) == 1:
        return packed_attention(tensors[0], scale, attn_mask=mask).transpose(1, 2)
    return attention(*tensors, scale=scale, attn_mask=mask)  # type: ignore[misc]


def _called(tensors: Any, mask: Any, scale: Any, merged: bool) -> Tensor | None:
    q, k, v = _unpacked(tensors)
    if not beats_sdpa(q, k, v, mask):
        return None
    out = _attend(tensors, scale, mask)
    return out if merged else with_strides_of_sdpa(out, q, k, v, mask)


def _scale_and_bias(steps: list[Step], q: Tensor, shape: tuple[int, ...]) -> Any:
    """The steps from the product to the softmax as `scale * scores + bias`; None if they are more."""
    scale, bias, original = 1.0, None, shape
    for kind, value in steps:
        if kind in ("mul", "truediv"):
            if not isinstance(value, int | float) or not 0 < value < math.inf:
                return None
            factor = value if kind == "mul" else 1 / value
            scale, bias = scale * factor, None if bias is None else bias * factor
            continue
        known = q.new_zeros(()) if bias is None else bias
        if kind == "reshape":
            bias = known.expand(shape).reshape(*value)
            shape = tuple(bias.shape)
            continue
        if not isinstance(value, Tensor) or value.device != q.device or not broadcasts_to(value, shape):
            return None
        if kind == "masked_fill":
            bias = torch.where(value, -math.inf, known)
        elif not value.is_floating_point():
            return None
        else:
            bias = value if bias is None else bias + value
    return (scale, bias) if shape == original else None


def _written_out(tensors: Any, steps: list[Step], axis: int, merged: bool) -> Tensor | None:
    q, k, v = _unpacked(tensors)
    if not all(is_ordinary(x) and x.dim() == q.dim() for x in (q, k, v)) or q.dim() not in (3, 4):
        return None
    if axis not in (-1, q.dim() - 1) or not pays(rules.swapped_attention(q, k.shape[-2])):
        return None
    if (found := _scale_and_bias(steps, q, (*q.shape[:-1], k.shape[-2]))) is None:
        return None
    scale, bias = found
    if has_no_heads := q.dim() == 3:
        tensors = q, k, v = [x.unsqueeze(1) for x in tensors]
    if bias is not None:
        bias = bias[(None,) * (4 - has_no_heads - bias.dim())]
        bias = bias.unsqueeze(1) if has_no_heads else bias
        if autocast_dtype(q) is None and bias.dtype != q.dtype:
            return None
    if not fits(q, k, v, bias):
        return None
    out = _attend(tensors, scale, bias)
    out = out.squeeze(1) if has_no_heads else out
    # A product's result is contiguous and free to be overwritten, while backward needs ours.
    return out if merged else out.clone(memory_format=torch.contiguous_format)


def _sizes(node: Node) -> tuple[Any, ...]:
    rest = node.args[1:]
    return tuple(rest[0]) if len(rest) == 1 and isinstance(rest[0], tuple | list) else rest


def _swaps(node: Any, *axes: set[int]) -> bool:
    return name_of(node) == "transpose" and set(node.args[1:]) in axes


def _packed(q: Any, k: Any, v: Any) -> Node | None:
    """The [B, N, 3, heads, D] that the three were cut from."""
    if [argument(x, 1) if name_of(x) == "getitem" else None for x in (q, k, v)] != [0, 1, 2]:
        return None
    whole, *others = {graphs.source_of(x) for x in (q, k, v)}
    if name_of(whole) == "unbind" and argument(whole, 1, "dim", 0) == 0:
        whole = argument(whole, 0)
    is_packed = not others and name_of(whole) == "permute" and _sizes(whole) == (2, 0, 3, 1, 4)
    return argument(whole, 0) if is_packed else None


def _is_merged(out: Node) -> bool:
    """Whether the heads are merged at once, so that nothing sees the result's strides or writes to it."""
    moved = only_user(out)
    if not (_swaps(moved, {1, 2}) or (name_of(moved) == "permute" and _sizes(moved) == (0, 2, 1, 3))):
        return False
    if name_of(only_user(moved)) not in ("reshape", "flatten", "contiguous"):
        return False
    output = out.graph.output_node()
    changed = [*map(graphs.written_by, between(out, output)), *map(graphs.memory_of, output.all_input_nodes)]
    return not any(out in memory for memory in changed)


def _replace(end: Node, ours: Any, q: Any, k: Any, v: Any, *rest: Any) -> str | None:
    merged, qkv = _is_merged(end), _packed(q, k, v)
    if qkv and replace(end, ours, [qkv], *rest, merged):
        return "ViT attention"
    return "attention" if replace(end, ours, [q, k, v], *rest, merged) else None


def _factors(node: Any) -> tuple[Any, Any, bool] | None:
    """The two sides of a batched matrix product, and whether it transposes the second."""
    name = name_of(node)
    if name in ("matmul", "bmm"):
        return (node.args[0], node.args[1], False) if len(node.args) == 2 and not node.kwargs else None
    if name != "einsum" or len(node.args) != 3 or not isinstance(node.args[0], str):
        return None
    left, _, rest = node.args[0].replace(" ", "").replace("...", ".").partition(",")
    right, _, out = rest.partition("->")
    batch, i, d, j = left[:-2], left[-2:-1], left[-1:], out[-1:]
    if (
        out != batch + i + j
        or len(set(left + j)) != len(left) + 1
        or right not in (batch + d + j, batch + j + d)
    ):
        return None
    return node.args[1], node.args[2], right == batch + j + d


def _step_back(node: Any) -> tuple[Any, Step] | None:
    """The scores before this node, and what it does to them."""
    name = name_of(node)
    if name in ("view", "reshape") and not node.kwargs:
        return argument(node, 0), ("reshape", node.args[1:])
    if name == "masked_fill" and node.args[2:] == (-math.inf,):
        return argument(node, 0), (name, node.args[1])
    sides = operands(node, name) if name in ("add", "mul", "truediv") else ()
    for scores, value in (sides, sides[::-1])[: 1 if name == "truediv" else 2] if sides else ():
        is_number = not isinstance(value, Node) or graphs.is_about_sizes(value)
        if is_number != (name == "add") and _comes_from_product(scores):
            return scores, (name, value)
    return None


def _comes_from_product(node: Any) -> bool:
    return bool(_factors(node) or ((back := _step_back(node)) and _comes_from_product(back[0])))


def _rewrite_softmax(softmax: Node) -> str:
    scores = argument(softmax, 0)
    steps: list[Step] = []
    while not (product := _factors(scores)):
        if not (back := _step_back(scores)):
            while name_of(scores) in ("add", "mul", "truediv") and name_of(argument(scores, 0)):
                scores = argument(scores, 0)
            if _factors(scores):
                raise Unprovable("its scores are scaled by a tensor, or used twice")
            raise Unprovable(f"its scores pass through {name_of(scores) or 'another layer'}")
        scores = back[0]
        steps.insert(0, back[1])
    weights = softmax
    while name_of(cast := only_user(weights)) == "to" and name_of(argument(cast, 1)) == "dtype":
        weights = cast
    end = only_user(weights)
    weighing = _factors(end)
    if not weighing or weighing[0] is not weights or weighing[2]:
        use = f"pass through {name_of(end)}" if name_of(end) else "are used elsewhere too"
        raise Unprovable(f"its attention weights {use}")
    q, k, transposes = product
    if not transposes:
        if name_of(k) == "mT" or _swaps(k, {-1, -2}):
            k = argument(k, 0)
        else:  # the site takes keys as rows
            with k.graph.inserting_before(scores):
                rows = k.graph.call_method("transpose", (k, -1, -2))
                scores.replace_input_with(k, k.graph.call_method("transpose", (rows, -1, -2)))
            k = rows
    if len(q.users) == 1 and (sides := operands(q, "mul")) and isinstance(sides[1], float):
        q, steps = sides[0], [("mul", sides[1]), *steps]
    if kind := _replace(end, _written_out, q, k, weighing[1], steps, argument(softmax, 1, "dim")):
        return kind
    raise Unprovable("its scores or their factors are changed or used elsewhere")


def _rewrite_call(node: Node) -> str:
    q, k, v, mask, scale, is_plain = sdpa_arguments(*node.args, **node.kwargs)
    if not is_plain:
        raise Unprovable("its attention is causal, or drops weights")
    if kind := _replace(node, _called, q, k, v, mask, scale):
        return kind
    raise Unprovable("its queries, keys or values are changed in place")


def _is_attention(softmax: Node) -> bool:
    """Whether it lies between two products."""
    after = (node for node in softmax.graph.nodes if name_of(node) in graphs.PRODUCTS)
    return any(name_of(node) in graphs.PRODUCTS for node in graphs.ancestors(softmax)) and any(
        softmax in graphs.ancestors(node) for node in after
    )


def rewrite(graph: fx.Graph, reasons: list[str]) -> list[str]:
    kinds = []
    for node in list(graph.nodes):
        try:
            if name_of(node) == "scaled_dot_product_attention":
                kinds.append(_rewrite_call(node))
            elif name_of(node) == "softmax" and _is_attention(node):
                kinds.append(_rewrite_softmax(node))
        except Unprovable as reason:
            reasons.append(str(reason))
    return kinds
