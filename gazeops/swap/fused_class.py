"""A swap changes a layer's class to a subclass of the same name with another forward.

The object stays, and with it its parameters, hooks, state-dict keys and every place that shares it.
"""

import functools
from typing import Any

from torch import fx, nn

from gazeops import compat
from gazeops.backend import current_backend
from gazeops.swap.proof import defaults_of
from gazeops.swap.survey import Swap, apart, survey
from gazeops.swap.tracing import own_class
from gazeops.swap.tracing.reads import MISSING


def install(swap: Swap, layer: nn.Module) -> None:
    layer.__class__ = _fused_class(own_class(layer))
    vars(layer)["_gazeops"] = swap


def remove(layer: nn.Module) -> None:
    vars(layer).pop("_gazeops", None)
    if own_class(layer) is not type(layer):
        layer.__class__ = own_class(layer)


def _blank(kind: str, original: type) -> nn.Module:
    """Pickles name this function, so it must keep its place, its name and its two arguments."""
    return object.__new__(_fused_class(original))


def _stands_aside(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return (
        current_backend() == "reference"
        or compat.is_exporting()  # such graphs hold none of our ops
        or compat.transforms_gradients()
        or any(isinstance(value, fx.Proxy) for value in (*args, *kwargs.values()))
    )


@functools.cache
def _fused_class(original: Any) -> Any:
    proven_forward = original.forward
    defaults = defaults_of(proven_forward)
    names = list(defaults)

    def beyond_defaults(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        if len(given) != len(args) + len(kwargs):
            return {}
        return {name: value for name, value in given.items() if value is not defaults.get(name, MISSING)}

    @functools.wraps(proven_forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        swap = self._gazeops
        # Someone may have patched the class since, or put a subclass over ours, as a parametrisation does.
        if swap is None or type(self) is not fused or original.forward is not proven_forward:
            return original.forward(self, *args, **kwargs)
        key = swap.idle.key(self.training, args, kwargs)
        if (key is not None and key in swap.idle.known) or _stands_aside(args, kwargs):
            return proven_forward(self, *args, **kwargs)
        given = beyond_defaults(args, kwargs) if swap.programs else {}
        for program in swap.programs:
            if (inputs := program.inputs(self, given)) is not None:
                return swap.idle.watch(key, program.run, *inputs)
        # What keeps a program from running, such as a hook, may be gone by the next call.
        key = None if swap.programs else key
        return swap.idle.watch(key, swap.otherwise, self, proven_forward, *args, **kwargs)

    # torch.compile caches by code object, and gives up on one that has too many variants.
    forward.__code__ = forward.__code__.replace()  # type: ignore[attr-defined]

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        if type(self) is fused:
            self.__class__ = original  # `type(layer)(...)` makes a new layer, which nothing has proven
        original.__init__(self, *args, **kwargs)

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        return _blank, ("", original), self.__getstate__()

    def __setstate__(self: Any, state: Any) -> None:
        original.__setstate__(self, state)
        if not isinstance(self._gazeops, Swap):
            remove(self)
            if isinstance(swap := apart(lambda: survey(self)), Swap):
                install(swap, self)

    def __prepare_scriptable__(self: Any) -> nn.Module:
        plain = object.__new__(original)
        vars(plain).update(vars(self))
        remove(plain)
        return plain

    # Tools tell layers by these names, and Hugging Face writes them into a model's config.
    members = {"__module__": original.__module__, "__qualname__": original.__qualname__, "_gazeops": None}
    methods = {"forward": forward} | {
        method.__name__: method for method in (__init__, __reduce_ex__, __setstate__, __prepare_scriptable__)
    }
    fused = type(original)(original.__name__, (original,), members | methods)
    fused._gazeops_class = fused
    return fused
