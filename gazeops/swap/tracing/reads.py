"""What a trace read from the layer and from Python, to be checked again before each run of its graph."""

import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gazeops.compat import has_hooks, is_compiled

MISSING = object()
_SCALARS = (type(None), bool, int, float, str, type(...), torch.dtype, torch.device, torch.memory_format)


class Unprovable(Exception):
    """The reason why a layer is left as it is."""


def own_class(module: nn.Module) -> Any:
    """The module's class, or the one that it had before a swap."""
    found = type(module)
    return found.__base__ if getattr(found, "_gazeops_class", None) is found else found


def is_constant(value: Any) -> bool:
    return type(value) in _SCALARS or (type(value) in (tuple, torch.Size) and all(map(is_constant, value)))


def is_same(value: Any, expected: Any) -> bool:
    return value is expected


def is_equal(value: Any, expected: Any) -> bool:
    return type(value) is type(expected) and value == expected


def is_tensor(value: Any, _: None) -> bool:
    return isinstance(value, Tensor)


def is_method(value: Any, function: Any) -> bool:
    return isinstance(value, types.MethodType) and value.__func__ is function


def has_keys(value: Any, keys: list[str]) -> bool:
    return list(value) == keys


def has_class(value: Any, expected: type) -> bool:
    return own_class(value) is expected


def runs_only(module: Any, forward: Any) -> bool:
    """Whether calling the module comes down to this function."""
    is_own = own_class(module).forward is forward and "forward" not in module.__dict__
    return is_own and not (has_hooks(module) or is_compiled(module))


class Read(NamedTuple):
    owner: Any  # an object outside the layer, or the place of an earlier read's value; 0 is the layer
    name: str  # of the owner's attribute; empty for one more test of the owner itself
    test: Callable[[Any, Any], bool]
    expected: Any


class Reads:
    """Parts are found by their names at each call, so the same reads serve a copy of the layer."""

    def __init__(self) -> None:
        self.entries: list[Read] = []
        self._places: dict[tuple[Any, str], int] = {}

    def add(self, owner: Any, name: str, test: Callable[[Any, Any], bool], expected: Any = None) -> int:
        """Returns the value's place in what `repeat` gives."""
        key = owner if isinstance(owner, int) else ("outside", id(owner)), name
        if key not in self._places:
            self.entries.append(Read(owner, name, test, expected))
            self._places[key] = len(self.entries)
        return self._places[key]

    def repeat(self, layer: nn.Module, in_any_mode: bool = False) -> list[Any] | None:
        """The layer and then each read's value, or None if the trace would now find something else."""
        values: list[Any] = [layer]
        for owner, name, test, expected in self.entries:
            holder = values[owner] if isinstance(owner, int) else owner
            value = getattr(holder, name, MISSING) if name else holder
            if not (test(value, expected) or (in_any_mode and name == "training")):
                return None
            values.append(value)
        return values
