"""The stand-in for a tensor, a size or a dtype during a trace. It has no value, so no branch can use one.

torch.fx's own Proxy will not do: it turns `+=` into `+`, and gives a silent False to `isinstance`.
"""

import dis
import operator
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from torch import Tensor
from torch.fx import Node

from gazeops.swap import graphs
from gazeops.swap.tracing.reads import Unprovable

if TYPE_CHECKING:
    from gazeops.swap.tracing.trace import Trace

BRANCHES = "its code branches on a size or a value"
_PROPERTIES = {"shape", "dtype", "device", "T", "mT", "data", "is_cuda", "requires_grad", "values", "indices"}


class _Valueless:
    def __bool__(self) -> NoReturn:
        raise Unprovable(BRANCHES)

    def __hash__(self) -> NoReturn:
        raise Unprovable(BRANCHES)

    def __eq__(self, other: object) -> Any:
        raise Unprovable(BRANCHES)


class _Method(_Valueless):
    """Some names are a tensor's method but a plain value of another thing, as in `x.device.type`."""

    def __init__(self, owner: "Symbol", name: str) -> None:
        self.owner, self.name = owner, name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.owner.trace.record(self.name, self.owner, *args, **kwargs)


class Symbol(_Valueless):
    def __init__(self, trace: "Trace", node: Node) -> None:
        self.trace, self.node = trace, node

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        """Makes torch's functions take a symbol for any argument. The trace's mode gets the call first."""
        raise Unprovable("it uses a tensor after its forward has ended")

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        if "isinstance" not in self.trace.follower.names_in_line(sys._getframe(1)):
            return Symbol  # torch asks too, while it sorts a call's arguments
        if self.node not in self.trace.inputs:
            raise Unprovable("its code asks for the type of a result")
        return Tensor

    def __getattr__(self, name: str) -> Any:
        if {"hasattr", "getattr"} & set(self.trace.follower.names_in_line(sys._getframe(1))) and name[
            :2
        ] != "__":
            raise Unprovable("its code asks for the type of a result")
        if name.startswith("_"):
            raise AttributeError(name)
        if name == "ndim":
            return self.dim()
        if name in _PROPERTIES:
            return self.trace.record(getattr, self, name)
        if not callable(getattr(Tensor, name, None)):
            raise Unprovable(f"it reads `{name}` of a tensor")
        return _Method(self, name)

    def dim(self) -> Any:
        return self.trace.rank(self.node) or self.trace.record("dim", self)

    def __len__(self) -> int:
        if (length := self.trace.length(self.node)) is None:
            raise Unprovable("it takes the length of a tensor")
        return length

    def __iter__(self) -> Iterator[Any]:
        caller = sys._getframe(1)
        step = next(step for step in dis.get_instructions(caller.f_code) if step.offset == caller.f_lasti)
        length = step.argval if step.opname == "UNPACK_SEQUENCE" else self.trace.length(self.node)
        if length is None:
            raise Unprovable("it loops over a tensor or over pieces of one")
        items = self.trace.record(graphs.unpack, self, length)
        return iter([items[i] for i in range(length)])

    def __getitem__(self, index: Any) -> Any:
        return self.trace.record(operator.getitem, self, index)

    def __repr__(self) -> str:
        if self.trace.follower.follows(sys._getframe(1)):
            raise Unprovable("it turns a size or a value into text")
        return "Symbol"


def _recorded(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Symbol, *others: Any) -> Any:
        return self.trace.record(function, *((*others, self) if reflected else (self, *others)))

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"):
    _function = getattr(operator, f"__{_name}__")
    setattr(Symbol, f"__{_name}__", _recorded(_function))
    setattr(Symbol, f"__r{_name}__", _recorded(_function, reflected=True))
    setattr(Symbol, f"__i{_name}__", _recorded(graphs.in_place(getattr(operator, f"__i{_name}__"))))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "invert", "abs", "setitem"):
    setattr(Symbol, f"__{_name}__", _recorded(getattr(operator, _name)))
