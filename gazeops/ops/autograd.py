"""Joins an op's kernel and its `backward` to autograd."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gazeops import compat
from gazeops.ops.registration import as_tuple, library

if TYPE_CHECKING:
    from gazeops.ops.base import Op

Gradients = Sequence[Tensor | None]
Needs = Sequence[bool]  # for each input, whether it wants a gradient


def reference_gradients(op: "Op", needs: Needs, grads: Gradients, inputs: Sequence[Any]) -> Gradients:
    """Gradients that can be differentiated again, from a second forward in plain PyTorch."""
    # Fresh views keep the gradients apart when one tensor is passed as several inputs.
    inputs = [x.view_as(x) if need else x for x, need in zip(inputs, needs, strict=True)]
    wanted = [x for x, need in zip(inputs, needs, strict=True) if need]
    outputs = as_tuple(op.differentiable_reference(*inputs))
    found = iter(torch.autograd.grad(outputs, wanted, grads, create_graph=True, allow_unused=True))
    return [next(found) if need else None for need in needs]


def keep(ctx: Any, op: "Op", inputs: Sequence[Any], outputs: Sequence[Tensor]) -> None:
    values = [None if i in op.dropped_inputs else x for i, x in enumerate(inputs)]
    values += [outputs[i] for i in op.kept_outputs]
    ctx.constants = [None if isinstance(x, Tensor) else x for x in values]
    ctx.save_for_backward(*[x if isinstance(x, Tensor) else None for x in values])


def kept(ctx: Any) -> list[Any]:
    """What an op's `backward` takes after the gradients."""
    return [c if t is None else t for t, c in zip(ctx.saved_tensors, ctx.constants, strict=True)]


def _with_gradients(op: "Op", run: Callable[..., Any]) -> Callable[..., Any]:
    """Like torch.library.register_autograd, at a fraction of its cost per call."""

    def forward(ctx: Any, *inputs: Any) -> Any:
        result = run(*inputs)
        outputs = as_tuple(result)
        ctx.mark_non_differentiable(*outputs[op.results :])
        # With one result, backward is not called without its gradient; zeros for the others would be wasted.
        ctx.set_materialize_grads(op.results > 1)
        keep(ctx, op, inputs, outputs)
        return result

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        needs, grads = ctx.needs_input_grad, grads[: op.results]
        if grads[0] is None:
            return (None,) * len(needs)
        values = kept(ctx)
        if torch.is_grad_enabled() and not op.dropped_inputs:  # create_graph=True
            return tuple(reference_gradients(op, needs, grads, values[: len(needs)]))
        found = op.backward(needs, *grads, *values)
        return *found, *[None] * (len(needs) - len(found))

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    apply = compat.bare_apply(type(type(op).__name__, (torch.autograd.Function,), methods))

    def call(*inputs: Any) -> Any:
        return apply(*inputs) if compat.records_gradients(inputs) else run(*inputs)

    return call


def add_autograd(op: "Op") -> Callable[..., Any]:
    """Give the op's `torch.ops` entry its gradients. Returns the same for calls that skip the dispatcher."""

    def below_autograd(*inputs: Any) -> Any:
        with compat.below_autograd():
            return op.torch_op(*inputs)

    library.impl(op.name, _with_gradients(op, below_autograd), "Autograd")
    return _with_gradients(op, op.kernel.run)
