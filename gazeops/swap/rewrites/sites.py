"""A site is a piece of a graph with two ways to its result: ours, and the operations that it replaced.

Ours looks at the real tensors and returns None, before it has any effect, unless it covers them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx import Node

from gazeops.backend import current_backend
from gazeops.compat import is_fake
from gazeops.swap.graphs import ancestors, is_about_sizes, memory_of, written_by
from gazeops.swap.idle import note_use


def as_function(graph: fx.Graph) -> Callable[..., Any]:
    for node in graph.nodes:
        node.meta.clear()  # or the function would keep the traced layer's weights alive
    return fx.GraphModule(nn.Module(), graph).forward


def nodes_in(values: Any) -> list[Node]:
    found: list[Node] = []
    fx.map_arg(values, found.append)  # type: ignore[arg-type]
    return list(dict.fromkeys(found))


def cut_out(end: Node, inputs: Sequence[Node], skipped: Sequence[Node] = ()) -> Callable[..., Any]:
    """The function from these nodes to `end`. A skipped node passes its first argument on."""
    graph, region = fx.Graph(), ancestors(end, inputs)
    copies = {node: graph.placeholder(f"input_{i}") for i, node in enumerate(inputs)}
    for node in sorted(region):
        first = node.all_input_nodes[:1]
        copies[node] = copies[first[0]] if node in skipped else graph.node_copy(node, copies.__getitem__)
    graph.output(copies[end])
    return as_function(graph)


def between(first: Node, last: Node) -> list[Node]:
    found = []
    while (first := first.next) is not last:
        found.append(first)
    return found


def _norms_of(node: Node) -> set[nn.Module]:
    parts = (source.meta.get("part") for source in node.all_input_nodes)
    modules = (module for part in parts if isinstance(part, nn.Module) for module in part.modules())
    return {module for module in modules if getattr(module, "running_mean", None) is not None}


def _can_wait(node: Node, end: Node, region: set[Node]) -> bool:
    """Whether a node gives and does the same if it runs as late as `end`."""
    read = set().union(*(memory_of(source) for source in node.all_input_nodes if source not in region))
    norms = _norms_of(node)
    others = (other for other in between(node, end) if other not in region)
    return not any(written_by(other) & read or (norms and norms & _norms_of(other)) for other in others)


def replace(end: Node, ours: Callable[..., Any], *arguments: Any) -> Node | None:
    """Make a site of all that lies between the arguments' nodes and `end`. None if that would be unsound."""
    inputs = nodes_in(arguments)
    region = ancestors(end, inputs)
    inner = [node for node in region if node is not end and not is_about_sizes(node)]
    given = set().union(*map(memory_of, inputs))
    if (
        any(node.op == "placeholder" or written_by(node) & given for node in region)
        or any(node in region for source in inputs for node in ancestors(source) if node in inner)
        or any(not region.issuperset(node.users) for node in inner)
        or any(_is_needed_outside(node, region, inner) for node in region if is_about_sizes(node))
        or not all(_can_wait(node, end, region) for node in inner)
    ):
        return None
    theirs = cut_out(end, inputs)

    def site(our_arguments: tuple[Any, ...], their_arguments: tuple[Any, ...]) -> Any:
        result = ours(*our_arguments)
        if result is None:
            return theirs(*their_arguments)
        note_use()
        return result

    with end.graph.inserting_after(end):
        new = end.graph.call_function(site, (arguments, tuple(inputs)))
    end.replace_all_uses_with(new)
    for node in sorted(region, reverse=True):
        if not node.users:
            end.graph.erase_node(node)
    return new


def _is_needed_outside(size: Node, region: set[Node], inner: list[Node]) -> bool:
    """Whether other nodes use the size of a tensor that the site no longer makes."""
    return not region.issuperset(size.users) and not ancestors(size).isdisjoint(inner)


def pays(rule: bool) -> bool:
    """A rule says whether our ops save more than calling them costs. The native backend does not ask."""
    return rule or current_backend() == "native"


def is_ordinary(x: Any) -> bool:
    """Whether it is a tensor with elements in plain memory: not nested, sparse or sharded."""
    return (
        isinstance(x, Tensor)
        and (type(x) in (Tensor, nn.Parameter) or is_fake(x))
        and x.layout == torch.strided
        and not x.is_nested
        and x.is_floating_point()
        and x.numel() > 0
    )
