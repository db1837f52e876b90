"""A call without its data: what can be stored of it, which calls count as alike, and stand-in inputs."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from gazeops.compat import example_of

type Shape = tuple[int, ...]
# Where the call is made: as a plain call, inside a CUDA graph, or inside a compiled model.
Setting = Literal["eager", "replayed", "compiled"]


class Described(NamedTuple):
    """A tensor without its data."""

    shape: Shape
    strides: Shape
    dtype: str
    needs_gradient: bool

    @classmethod
    def of(cls, x: Tensor) -> "Described":
        shape, strides = (tuple(map(example_of, sizes)) for sizes in (x.shape, x.stride()))
        dtype = str(x.dtype).removeprefix("torch.")
        return cls(shape, strides, dtype, x.requires_grad and torch.is_grad_enabled())

    @property
    def order(self) -> list[int]:
        """The axes from the outermost in memory to the innermost. Expanded ones come first."""
        return sorted(range(len(self.shape)), key=lambda axis: -(self.strides[axis] or math.inf))

    @property
    def layout(self) -> str:
        """The order of the axes after the batch, but for those of size 1, whose place means nothing."""
        return "".join(str(axis) for axis in self.order if axis and self.shape[axis] > 1)

    def resized(self, shape: Shape) -> "Described":
        if shape[1:] == self.shape[1:]:
            return self._replace(shape=shape)
        return self._replace(shape=shape, strides=self._dense_strides(shape))

    def stand_in(self, generator: torch.Generator, batched: bool) -> Tensor:
        """Random values that suit the tensor's part: a variance or a scale is positive, a weight small."""
        count, strides = math.prod(self.shape), self.strides
        span = count and 1 + sum((n - 1) * step for n, step in zip(self.shape, strides, strict=True))
        if not count <= span <= 16 * count:  # expanded, or a small piece of something large
            span, strides = count, self._dense_strides(self.shape)
        values = torch.zeros(span, dtype=getattr(torch, self.dtype), device=generator.device)
        if values.is_floating_point() and len(self.shape) < 2:
            values.uniform_(0.5, 1.5, generator=generator)
        elif values.is_floating_point():
            values.normal_(std=1 if batched else math.prod(self.shape[1:]) ** -0.5, generator=generator)
        elif values.dtype == torch.bool:  # a mask, which hides some keys
            values.bernoulli_(0.75, generator=generator)
        return values.as_strided(self.shape, strides).detach().requires_grad_(self.needs_gradient)

    def _dense_strides(self, shape: Shape) -> Shape:
        order = self.order
        return tuple(
            math.prod(shape[a] for a in order[order.index(axis) + 1 :]) for axis in range(len(shape))
        )


class Call(NamedTuple):
    op: str
    arguments: tuple[Any, ...]  # in the schema's order, with `Described` for tensors
    setting: Setting = "eager"
    tf32: tuple[bool, bool] = (False, False)  # allowed for this call's matrix products, and convolutions

    @classmethod
    def of(cls, op: str, inputs: Sequence[Any], setting: Setting = "eager") -> "Call":
        arguments = tuple(Described.of(x) if isinstance(x, Tensor) else example_of(x) for x in inputs)
        return cls(op, arguments, setting, tf32_for(inputs[0]))

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> "Call":
        op, arguments, setting, tf32 = fields
        described = (
            Described(tuple(x[0]), tuple(x[1]), *x[2:]) if isinstance(x, list) else x for x in arguments
        )
        return cls(op, tuple(described), setting, tuple(tf32))

    @property
    def tensors(self) -> list[Described]:
        return [x for x in self.arguments if isinstance(x, Described)]

    @property
    def trains(self) -> bool:
        return any(x.needs_gradient for x in self.tensors)

    def __str__(self) -> str:
        first = self.tensors[0]
        shapes = dict.fromkeys("×".join(map(str, x.shape)) for x in self.tensors[:4] if len(x.shape) > 1)
        words = [self.op, ", ".join(shapes), first.dtype]
        words += ["channels_last"] * (len(first.shape) == 4 and first.layout == "231")
        words += ["TF32"] * any(self.tf32) + ["forward only"] * (not self.trains)
        return " ".join(words + [self.setting] * (self.setting != "eager"))

    def kind_to_check(self) -> Any:
        """Equal for calls that reach the same binaries and the same branches in them, at any batch size."""

        def kind(x: Any) -> Any:
            if isinstance(x, Described):
                broadcast = x.shape[:1] == (1,) != self.tensors[0].shape[:1]
                return broadcast, [_size_class(n) for n in x.shape[1:]], x.layout, x.dtype, x.needs_gradient
            return math.frexp(x)[1] if isinstance(x, float) else x

        return "check", self.op, self.tf32, [kind(x) for x in self.arguments]

    def family(self) -> Any:
        """Equal for calls that differ mainly in size, so that one's timing says something of another's."""
        # For each tensor: a mask, and still more its gradient, sends PyTorch to another kernel.
        trained = [x.needs_gradient for x in self.tensors]
        return self.op, self.setting, self.tf32, trained, self.tensors[0].dtype, self.tensors[0].layout

    def kind_to_time(self) -> Any:
        """Equal for calls of one family and with the same options, whose sizes are within a factor of 2."""
        options = [x for x in self.arguments if not isinstance(x, Described | float)]
        return "time", self.family(), options, [[(n - 1).bit_length() for n in x.shape] for x in self.tensors]

    def distance(self, other: "Call") -> float:
        """How far the sizes of two calls of one family are apart."""
        mine, theirs = ([n for x in call.tensors[:3] for n in x.shape] for call in (self, other))
        return sum(abs(math.log((a + 1) / (b + 1))) for a, b in zip(mine, theirs, strict=False))


def tf32_for(x: Tensor) -> tuple[bool, bool]:
    if not (x.is_cuda and x.dtype == torch.float32):
        return False, False
    backends: Any = torch.backends
    return backends.cuda.matmul.fp32_precision == "tf32", backends.cudnn.conv.fp32_precision == "tf32"


def _size_class(n: int) -> tuple[int, bool, bool, bool]:
    """The power of two that holds it, whether it leaves a short last tile, and how it aligns."""
    return (n - 1).bit_length(), 0 < n % 64 <= 16, n % 16 == 0, n % 8 == 0
