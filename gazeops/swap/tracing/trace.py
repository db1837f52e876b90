"""One run of a layer's forward on symbols."""

import operator
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.fx import Node
from torch.overrides import TorchFunctionMode

from gazeops.errors import first_line
from gazeops.swap import graphs
from gazeops.swap.graphs import argument, name_of
from gazeops.swap.tracing.follower import Follower
from gazeops.swap.tracing.reads import Reads, Unprovable, is_constant, own_class, runs_only
from gazeops.swap.tracing.stand_in import StandIn
from gazeops.swap.tracing.symbol import Symbol

_DROPOUTS = (F.dropout, F.dropout2d)
_KEEP_RANK = {"transpose", "contiguous", "softmax", "relu", "sigmoid"}


class _Recorder(TorchFunctionMode):
    """Also sees the calls that have no symbol among their arguments, such as `torch.rand(1)`."""

    def __init__(self, trace: "Trace") -> None:
        super().__init__()
        self.trace = trace

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.trace.record(function, *args, **kwargs or {})


class Trace:
    """The graph's inputs are the call's tensors, then the parts: children that it calls, and weights."""

    def __init__(self, training: bool, assumed_rank: int, inlines: Callable[[nn.Module], bool]) -> None:
        self.training, self.assumed_rank, self.inlines = training, assumed_rank, inlines
        self.graph, self.reads = fx.Graph(), Reads()
        self.follower = Follower(self.reads)
        self.inputs: list[Node] = []
        self.parts: dict[int, Node] = {}  # by their place among the reads
        self.used_rank = False  # of the first input
        self.lent: list[tuple[Any, Any]] = []  # lists and dicts of the layer's, with the copies that it got

    def placeholder(self) -> Node:
        earlier = [*self.inputs, *self.parts.values()]
        with self.graph.inserting_after(earlier[-1]) if earlier else self.graph.inserting_before():
            return self.graph.placeholder(f"input_{len(earlier)}")

    def part(self, place: int, value: Tensor | nn.Module) -> Symbol:
        if place not in self.parts:
            node = self.placeholder()
            self.parts[place], node.meta["part"] = node, value
        return Symbol(self, self.parts[place])

    def record(self, target: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`target` is a function, or the name of a tensor's method."""
        if target in _DROPOUTS and (kwargs["training"] is False or kwargs["p"] == 0):
            return args[0]
        kwargs.pop("_stacklevel", None)  # of softmax, for its warnings
        kind = "call_method" if isinstance(target, str) else "call_function"
        node = self.graph.create_node(kind, target, self.as_nodes(args), self.as_nodes(kwargs))
        if name_of(node) == "relu" and graphs.is_in_place(node):  # its result is often dropped
            args[0].node = node
        return Symbol(self, node)

    def as_nodes(self, value: Any) -> Any:
        kind = type(value)
        if kind is Symbol:
            return value.node
        if kind in (tuple, list):
            return kind(map(self.as_nodes, value))
        if kind is dict:
            return {key: self.as_nodes(item) for key, item in value.items()}
        if kind is slice:
            return slice(*map(self.as_nodes, (value.start, value.stop, value.step)))
        if not is_constant(value):
            raise Unprovable(f"it passes on a {kind.__name__}, which a graph cannot hold")
        return value

    def call(self, module: nn.Module, place: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kind = own_class(module)
        is_bare = runs_only(module, kind.forward) and kind.__call__ is nn.Module.__call__
        is_known = is_bare and kind in graphs.KNOWN_LAYERS
        if is_known or (is_bare and self.inlines(module)):
            self.reads.add(place, "", runs_only, kind.forward)
            if not is_known:
                return self.follower.run(kind.forward, StandIn(self, module, place), *args, **kwargs)
        part = self.part(place, module)
        part.node.meta["known"] = is_known
        return self.record(graphs.call, part, *args, **kwargs)

    def may_be_none(self, node: Node) -> bool:
        return name_of(node) in ("call", "getitem")

    def rank(self, node: Node) -> int | None:
        """The number of axes, where the graph shows it."""
        name = name_of(node)
        if node is self.inputs[0]:
            self.used_rank = True
            return self.assumed_rank
        if name in ("view", "reshape", "permute") and node.op == "call_method" and len(node.args) > 2:
            return len(node.args) - 1
        if name == "call" and isinstance(graphs.part_of(node), nn.Linear | nn.Conv2d | nn.BatchNorm2d):
            return self.rank(argument(node, 1))
        if name == "getitem" and name_of(pieces := graphs.source_of(node)) in ("chunk", "split"):
            return self.rank(argument(pieces, 0)) if isinstance(node.args[1], int) else None
        return self.rank(argument(node, 0)) if name in _KEEP_RANK else None

    def length(self, node: Node) -> int | None:
        """That of a shape, a slice of one, or the equal chunks of a linear layer's result."""
        name = name_of(node)
        if name == "chunk" and isinstance(linear := graphs.part_of(argument(node, 0)), nn.Linear):
            count, axis = argument(node, 1, "chunks"), argument(node, 2, "dim")
            return (
                count if isinstance(count, int) and axis == -1 and linear.out_features % count == 0 else None
            )
        if name == "shape" or (name == "size" and len(node.args) == 1 and not node.kwargs):
            return self.rank(argument(node, 0))
        if node.target is operator.getitem and isinstance(cut := node.args[1], slice):
            whole = self.length(argument(node, 0))
            if whole is not None and len(node.all_input_nodes) == 1:
                return len(range(whole)[cut])
        return None


def trace(
    layer: nn.Module, tensors: list[str], training: bool, rank: int, inlines: Callable[[nn.Module], bool]
) -> Trace:
    """Trace a call that gives tensors for these arguments and leaves the others at their defaults.

    Children for which `inlines` is true are traced through; the others become calls in the graph.
    """
    found = Trace(training, rank, inlines)
    for _ in tensors:
        found.inputs.append(found.placeholder())
    symbols = {name: Symbol(found, node) for name, node in zip(tensors, found.inputs, strict=True)}
    try:
        with _Recorder(found):
            result = found.follower.run(own_class(layer).forward, StandIn(found, layer, 0), **symbols)
    except Unprovable:
        raise
    except Exception as error:  # the user's code, on values that it does not expect
        if isinstance(error, TypeError) and "Symbol" in str(error):
            raise Unprovable("it turns a size or a value into a plain number") from error
        raise Unprovable(f"its trace fails: {first_line(error)}") from error
    if any(original != lent for original, lent in found.lent):
        raise Unprovable("it changes a list or a dict of its own")
    found.graph.output(found.as_nodes(result))
    return found
