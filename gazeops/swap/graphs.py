"""Reading a traced graph: what a node does, and which memory it may share or write."""

from collections.abc import Callable, Collection
from typing import Any

from torch import nn
from torch.fx import Node

# Layers that stay calls in a graph, and of which we know that they return a new tensor and write no input.
KNOWN_LAYERS = (nn.Conv1d, nn.Conv2d, nn.BatchNorm2d, nn.GroupNorm, nn.LayerNorm, nn.Linear)
# Each element of the result depends on the same element of the arguments alone.
POINTWISE = {
    *("add", "sub", "mul", "div", "truediv", "neg", "rsqrt", "sqrt", "clamp"),
    *("relu", "relu6", "leaky_relu", "gelu", "silu", "mish", "sigmoid", "hardsigmoid", "hardswish"),
    *("tanh", "hardtanh"),
}
POOLS = {"adaptive_avg_pool2d", "avg_pool2d", "max_pool2d"}
PRODUCTS = {"matmul", "bmm", "einsum"}
_ALLOCATE = {*POINTWISE, *POOLS, "matmul", "bmm", "site", "mean", "cat", "softmax", "interpolate", "clone"}
_ABOUT_A_TENSOR = {"shape", "size", "dim", "dtype", "device"}


def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    return module(*args, **kwargs)


def unpack(items: Any, length: int) -> tuple[Any, ...]:
    found = tuple(items)
    if len(found) != length:
        raise ValueError(f"expected {length} values to unpack, got {len(found)}")
    return found


def in_place(operation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """`operator.iadd` under the name `add_`. fx would write it as `a += b`, which rebinds an integer a."""

    def function(a: Any, b: Any) -> Any:
        return operation(a, b)

    function.__name__ = f"{operation.__name__[1:]}_"
    return function


def _full_name(node: Any) -> str:
    if not isinstance(node, Node) or node.op not in ("call_function", "call_method"):
        return ""
    if node.target is getattr:
        return str(node.args[1])
    return node.target if isinstance(node.target, str) else node.target.__name__


def name_of(node: Any) -> str:
    """The same for a function, a method and an operator, in place or not. Empty for what is no operation."""
    return _full_name(node).rstrip("_")


def is_in_place(node: Node) -> bool:
    return _full_name(node).endswith("_") or name_of(node) == "setitem" or bool(node.kwargs.get("inplace"))


def argument(node: Node, position: int, name: str = "input", default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def operands(node: Any, name: str) -> tuple[Any, ...]:
    """Both sides of an "add" or a "mul" that has no options; nothing for another node."""
    return node.args if name_of(node) == name and len(node.args) == 2 and not node.kwargs else ()


def source_of(item: Node) -> Any:
    """What an item was taken from, by index or by unpacking."""
    whole = argument(item, 0)
    return argument(whole, 0) if name_of(whole) == "unpack" else whole


def part_of(node: Any) -> Any:
    """The layer that this node calls, if it is a known one without hooks."""
    if name_of(node) != "call" or not argument(node, 0).meta["known"] or len(node.args) != 2:
        return None
    return argument(node, 0).meta["part"]


def is_about_sizes(node: Node) -> bool:
    """Whether it gives a size, a dtype or a device."""
    if name_of(node) in _ABOUT_A_TENSOR:
        return True
    is_arithmetic = name_of(node) in ("unpack", "getitem", "add", "sub", "mul", "floordiv", "truediv", "pow")
    return is_arithmetic and all(map(is_about_sizes, node.all_input_nodes))


def only_user(node: Node) -> Any:
    return next(iter(node.users)) if len(node.users) == 1 else None


def ancestors(end: Node, inputs: Collection[Node] = ()) -> set[Node]:
    """`end` and all that it is computed from, short of these inputs."""
    found, pending = set(), [end]
    while pending:
        if (node := pending.pop()) not in found and node not in inputs:
            found.add(node)
            pending += node.all_input_nodes
    return found


def memory_of(start: Node) -> set[Any]:
    """The nodes whose results this one may be a view of. A call's inputs may all be views of each other."""
    found: set[Any] = set()
    pending = [start]
    while pending:
        if (node := pending.pop()) in found or is_about_sizes(node):
            continue
        found.add("input" if node.op == "placeholder" and "part" not in node.meta else node)
        if is_in_place(node):
            pending += node.all_input_nodes[:1]
        elif "out" in node.kwargs or not (name_of(node) in _ALLOCATE or part_of(node)):
            pending += node.all_input_nodes
    return found


def written_by(node: Node) -> set[Any]:
    """The memory that a node may change. An unknown child may change all that it is given."""
    if is_in_place(node):
        targets = node.all_input_nodes[:1]
    elif "out" in node.kwargs or (name_of(node) == "call" and part_of(node) is None):
        targets = node.all_input_nodes
    else:
        return set()
    return set().union(*map(memory_of, targets))
