"""Traces a layer in each way that it may be called, and rewrites the graphs."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from gazeops.swap import graphs
from gazeops.swap.program import Program
from gazeops.swap.rewrites import attention, criss_cross, strips, trunks
from gazeops.swap.rewrites.islands import is_island, is_mostly_on_the_kernel
from gazeops.swap.rewrites.sites import as_function
from gazeops.swap.tracing import Trace, Unprovable, own_class, trace

# The trunk's come last, because the others take convolutions and norms into their own sites.
_REWRITES = (criss_cross.rewrite, strips.rewrite, attention.rewrite, trunks.rewrite)


@dataclass
class Proof:
    programs: list[Program] = field(default_factory=list)
    kinds: list[str] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)  # why something that looks like a kind was not rewritten
    failure: str | None = None  # why the plainest call has no trace


def defaults_of(forward: Callable[..., Any]) -> dict[str, Any]:
    """The named arguments after `self`, in order."""
    _, *parameters = inspect.signature(forward, follow_wrapped=False).parameters.values()
    return {p.name: p.default for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD}


def _calls(layer: nn.Module) -> Iterator[list[str]]:
    """The arguments that are tensors: the required ones, and then with each that defaults to None."""
    defaults = defaults_of(own_class(layer).forward)
    required = [name for name, default in defaults.items() if default is inspect.Parameter.empty]
    yield required
    yield from ([*required, name] for name, default in defaults.items() if default is None)


def _is_small(module: nn.Module) -> bool:
    """Whether to trace through a child in any case: an activation, a pool, a dropout or a learned scale."""
    if next(module.children(), None) is not None:
        return False
    if any(x.numel() > 1 for x in (*module.parameters(), *module.buffers())):
        return False
    return not hasattr(type(module), "_gazeops_class") and _has_trace(module)


def _near(layer: nn.Module) -> Iterator[nn.Module]:
    """The children, and the members of those that only hold modules."""
    for child in layer.children():
        yield from _near(child) if isinstance(child, nn.ModuleList | nn.ModuleDict) else (child,)


def _has_trace(module: nn.Module) -> bool:
    try:
        return bool(_trace(module, next(_calls(module)), True, lambda _: False))
    except Unprovable:
        return False


def _trace(
    layer: nn.Module, tensors: list[str], training: bool, inlines: Callable[[nn.Module], bool]
) -> Trace:
    if not tensors:
        raise Unprovable("its forward names no input")
    has_maps = any(isinstance(module, nn.Conv2d | nn.AdaptiveAvgPool2d) for module in layer.modules())
    has_tokens = any(isinstance(module, nn.Linear) for module in layer.children())
    first, second = (3, 4) if has_tokens or not has_maps else (4, 3)
    try:
        return trace(layer, tensors, training, first, inlines)
    except Unprovable:
        return trace(layer, tensors, training, second, inlines)


def _prove(layer: nn.Module, inlines: Callable[[nn.Module], bool], as_island: bool) -> Proof:
    proof = Proof()
    for number, tensors in enumerate(_calls(layer)):
        for training in (True, False):
            try:
                traced = _trace(layer, tensors, training, inlines)
            except Unprovable as reason:
                proof.failure = proof.failure or (None if number else str(reason))
                if as_island:
                    return Proof()
                continue
            kinds = [kind for rewrite in _REWRITES for kind in rewrite(traced.graph, proof.reasons)]
            if as_island and not is_island(traced.graph):
                return Proof()
            if kinds:
                proof.kinds += kinds
                rank = traced.assumed_rank if traced.used_rank else None
                function, parts = as_function(traced.graph), tuple(traced.parts)
                proof.programs.append(Program(function, tuple(tensors), rank, traced.reads, parts, as_island))
            if not any(read.name == "training" for read in traced.reads.entries):
                break
        if as_island or not proof.programs:
            break
    return proof


def prove(layer: nn.Module) -> Proof:
    if is_mostly_on_the_kernel(layer) and not any(
        isinstance(module, nn.Linear) for module in layer.modules()
    ):
        proof = _prove(layer, lambda child: own_class(child) not in graphs.KNOWN_LAYERS, as_island=True)
        if proof.programs:
            return proof
    return _prove(layer, {child for child in _near(layer) if _is_small(child)}.__contains__, as_island=False)
