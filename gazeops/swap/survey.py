"""Decides what becomes of one layer: a proof, an exact substitution, or a reason to leave it."""

import inspect
import types
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from gazeops.errors import first_line
from gazeops.nn.trunk import convolution_suits
from gazeops.swap import exact
from gazeops.swap.idle import IdleCalls
from gazeops.swap.program import Program
from gazeops.swap.proof import prove
from gazeops.swap.rewrites import trunks
from gazeops.swap.tracing import own_class

_SDPA_NAMES = {"scaled_dot_product_attention", "ALL_ATTENTION_FUNCTIONS"}  # the second is Hugging Face's


@dataclass(frozen=True, eq=False)
class Swap:
    """It holds no part of a layer, so that like layers and copies share one."""

    kind: str
    programs: tuple[Program, ...] = ()
    otherwise: Callable[..., Any] = exact.unchanged  # for the calls that no program takes
    idle: IdleCalls = field(default_factory=IdleCalls)

    def __deepcopy__(self, _: Any) -> "Swap":
        return self

    def __reduce__(self) -> Any:
        return str, (self.kind,)  # graphs are not stored: a layer that is loaded is proven again

    def serves(self, layer: nn.Module) -> bool:
        return bool(self.programs) and all(p.reads.repeat(layer, in_any_mode=True) for p in self.programs)


def apart[Result](job: Callable[[], Result]) -> Result:
    """Run on a new thread, which has none of the caller's modes (autocast, a default device) or debugger."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(job).result()


def _code_of(function: Any, seen: set[Any]) -> Iterator[types.CodeType]:
    """A function's code, and that of the global functions which it names."""
    function = inspect.unwrap(function) if callable(function) else None
    if not inspect.isfunction(function) or function in seen or function.__module__.startswith("torch."):
        return
    seen.add(function)
    codes = [function.__code__]
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
        yield code
        for name in code.co_names:
            yield from _code_of(function.__globals__.get(name), seen)


def mentions(layer: nn.Module) -> set[str]:
    """The names and keywords in a layer's code. They choose what is tried, never what is right."""
    names: set[str] = set()
    seen: set[Any] = set()
    pending = ["forward"]
    for method in pending:
        for base in own_class(layer).__mro__:
            for code in _code_of(vars(base).get(method), seen):
                keywords = (word for c in code.co_consts for word in (c if isinstance(c, tuple) else (c,)))
                pending += [name for name in code.co_names if name not in names]
                names |= {*code.co_names, *map(str, keywords)}
    return names


def _objection_to_sdpa(layer: nn.Module, names: set[str]) -> str | None:
    """Why the code that names SDPA will not call it, or not in a way that we can take over."""
    chosen = getattr(getattr(layer, "config", None), "_attn_implementation", "sdpa")
    if "ALL_ATTENTION_FUNCTIONS" in names and chosen != "sdpa":
        return f'its attn_implementation is "{chosen}", not "sdpa"'
    if not getattr(layer, "fused_attn", True):
        return "its fused_attn is off"
    if getattr(layer, "is_causal", False) is True:
        return "its attention is causal"
    # Backward would run that part again outside the layer's forward, and so without the substitution.
    return "it checkpoints a part of its own forward" if "checkpoint" in names else None


def _looks_known(layer: nn.Module, names: set[str]) -> bool:
    children = list(layer.children())
    has_softmax = "softmax" in names or any(isinstance(child, nn.Softmax) for child in children)
    sizes = [child.output_size for child in children if isinstance(child, nn.AdaptiveAvgPool2d)]
    has_strips = any(size in ((None, 1), (1, None)) for size in sizes)
    projects = any(isinstance(child, nn.Linear | nn.Conv2d) for child in children)
    return has_strips or (has_softmax and projects)


def survey(layer: nn.Module, parent: nn.Module | None = None) -> Swap | str | None:
    """A swap; or the reason to leave a layer that looks like one of our kinds; or None for any other."""
    try:
        return _survey(layer, parent)
    except Exception as error:  # a module may be anything: lazy, sharded, or a wrapper
        return f"it cannot be examined: {first_line(error)}"


def _survey(layer: nn.Module, parent: nn.Module | None) -> Swap | str | None:
    kind = own_class(layer)
    if isinstance(layer, torch.jit.ScriptModule):
        return "it is compiled TorchScript"
    if not inspect.isfunction(kind.forward):
        return None
    names = mentions(layer)
    if "forward" in vars(layer):
        return "its forward has been replaced on the object" if _looks_known(layer, names) else None
    if kind is nn.Conv2d:
        return Swap(trunks.KIND, otherwise=exact.convolution) if convolution_suits(layer) else None
    if kind is nn.MultiheadAttention:
        own_code = parent is not None and not own_class(parent).forward.__module__.startswith("torch.")
        if parent is not None and own_code and "need_weights" not in mentions(parent):
            return "it is called without need_weights=False, so it must return its weights"
        return Swap("attention", otherwise=exact.multihead)
    if kind.forward.__module__.startswith("torch.nn.") and not isinstance(layer, nn.Sequential):
        return None
    proof = prove(layer)
    objection = _objection_to_sdpa(layer, names) if names & _SDPA_NAMES else "it does not call SDPA"
    otherwise = exact.unchanged if objection else exact.sdpa_calls
    if proof.programs:
        return Swap(", ".join(dict.fromkeys(proof.kinds)), tuple(proof.programs), otherwise)
    if proof.failure is None:
        return next(iter(proof.reasons), None)
    if not objection:
        return Swap("attention", otherwise=otherwise)
    if names & _SDPA_NAMES:
        return objection if "ALL_ATTENTION_FUNCTIONS" in names else f"{objection}, and {proof.failure}"
    return proof.failure if _looks_known(layer, names) else None
