"""The `self` of a traced forward: it hands out what the real module has, and notes each read."""

import copy
import types
from typing import TYPE_CHECKING, Any, NoReturn

from torch import Tensor, nn

from gazeops.swap.tracing import reads
from gazeops.swap.tracing.reads import MISSING, Unprovable, is_constant, own_class

if TYPE_CHECKING:
    from gazeops.swap.tracing.trace import Trace


def _fields(stand_in: "StandIn") -> tuple["Trace", nn.Module, int]:
    return object.__getattribute__(stand_in, "fields")


def _holds_constants(value: Any) -> bool:
    items = [*value, *value.values()] if type(value) is dict else value
    return type(value) in (list, dict) and all(map(is_constant, items))


class StandIn:
    def __init__(self, trace: "Trace", module: nn.Module, place: int) -> None:
        self.fields = trace, module, place

    def __getattribute__(self, name: str) -> Any:
        trace, module, place = _fields(self)
        if name == "__class__":  # for isinstance() and super()
            return own_class(module)
        if isinstance(getattr(type(module), name, None), property):
            raise Unprovable(f"it reads the property `{name}`")
        value: Any = trace.training if name == "training" else getattr(module, name, MISSING)
        note = trace.reads.add
        if value is MISSING:
            note(place, name, reads.is_same, MISSING)
            raise AttributeError(f"{type(module).__name__} has no attribute {name!r}")
        if name == "_modules":  # how torch's containers reach their children
            note(place, name, reads.has_keys, list(value))
            return {key: getattr(self, key) for key in value}
        if isinstance(value, nn.Module):
            return StandIn(trace, value, note(place, name, reads.has_class, own_class(value)))
        if isinstance(value, Tensor):
            return trace.part(note(place, name, reads.is_tensor), value)
        if isinstance(value, types.MethodType) and value.__self__ is module:
            note(place, name, reads.is_method, value.__func__)
            return types.MethodType(trace.follower.admit(value.__func__, name), self)
        if _holds_constants(value):
            note(place, name, reads.is_equal, copy.copy(value))
            trace.lent.append((value, lent := copy.copy(value)))
            return lent
        return trace.follower.note(place, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        trace, module, place = _fields(self)
        return trace.call(module, place, args, kwargs)

    def __bool__(self) -> bool:
        return len(self) > 0 if hasattr(self.__class__, "__len__") else True

    def __len__(self) -> int:
        return _as_its_class(self, "__len__")

    def __iter__(self) -> Any:
        return _as_its_class(self, "__iter__")

    def __getitem__(self, key: Any) -> Any:
        return _as_its_class(self, "__getitem__", key)

    def __eq__(self, other: object) -> NoReturn:
        raise Unprovable("it compares modules")

    def __repr__(self) -> NoReturn:
        raise Unprovable("it turns a module into text")


def _as_its_class(stand_in: StandIn, name: str, *args: Any) -> Any:
    trace, module, _ = _fields(stand_in)
    return trace.follower.run(getattr(own_class(module), name), stand_in, *args)
