"""A residual block's last norm, whose result has two readers: the next block's main path and its shortcut.

Each gets a tensor of its own over the same memory. So their gradients arrive apart, and the CUDA kernel adds
them as it reads them, where autograd would take a pass of its own.
"""

from typing import Any

import torch
from torch import Tensor

from gazeops.ops.base import Op
from gazeops.ops.norm.op import NORM_ACT, TRACKED_NORM_ACT, allocate_gradients, gradients
from gazeops.ops.registration import Kernel, library


class _Forked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Op, *inputs: Any) -> tuple[Tensor, Tensor]:
        x, _, weight, bias, mean, *_, ctx.eps, ctx.relu = inputs
        ctx.live = op is TRACKED_NORM_ACT or mean is None
        out, moments, mask = op.kernel(*inputs)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight, bias, moments, mask)
        return out, out.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        (x, weight, bias, moments, mask), (_, *needs) = ctx.saved_tensors, ctx.needs_input_grad
        given = [grad for grad in grads if grad is not None]
        found: Any = ()
        if len(given) == 2 and not torch.is_grad_enabled():
            arguments = x, mask if ctx.relu else None, weight, moments[0], moments[1], ctx.eps, ctx.live
            x_grad, weight_grad, bias_grad, residual_grad = _backward(*given, *arguments)
            found = x_grad, residual_grad if needs[1] else None, weight_grad, bias_grad
        elif given:
            grad = sum(given[1:], given[0])
            found = gradients(needs, grad, x, weight, bias, ctx.live, ctx.eps, ctx.relu, moments, mask)
        return None, *found, *[None] * (len(needs) - len(found))


_backward = Kernel(
    "forked_norm_act_backward(Tensor grad, Tensor second_grad, Tensor x, Tensor? mask, Tensor weight, "
    "Tensor mean, Tensor var, float eps, bool live) -> (Tensor, Tensor, Tensor, Tensor)",
    lambda _, *inputs: allocate_gradients(*inputs, True),
)


def _as_torch_op(op: Op) -> Any:
    """torch.compile takes an op whole, and then traces the function's forward and backward."""
    name = library.define(f"forked_{op.schema.partition('->')[0]} -> (Tensor, Tensor)")
    library.impl(name, lambda *inputs: _Forked.apply(op, *inputs), "CompositeImplicitAutograd")
    return getattr(torch.ops.gazeops, name).default


_FROZEN, _TRACKED = _as_torch_op(NORM_ACT), _as_torch_op(TRACKED_NORM_ACT)


def run_forked(op: Op, inputs: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
    """`op.run_kernel` for either norm, with the result twice."""
    op.check(*inputs)
    if torch.compiler.is_dynamo_compiling():
        return (_TRACKED if op is TRACKED_NORM_ACT else _FROZEN)(*inputs)
    return _Forked.apply(op, *inputs)
