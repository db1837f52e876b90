"""A residual block's last norm, whose result has two readers: the next block's main path and its shortcut.

Each gets a tensor of its own over the same memory. So their gradients arrive apart, and the GPU's kernel adds
them as it reads them, where autograd would take a pass of its own.
"""

from typing import Any

import torch
from torch import Tensor

from gazeops.ops.autograd import keep, kept
from gazeops.ops.base import Op
from gazeops.ops.norm.op import NORM_ACT, TRACKED_NORM_ACT
from gazeops.ops.norm.projected import PROJECTED_NORM_ACT
from gazeops.ops.registration import library


class _Forked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Op, *inputs: Any) -> tuple[Tensor, Tensor]:
        outputs, ctx.op = op.kernel(*inputs), op
        ctx.set_materialize_grads(False)
        keep(ctx, op, inputs, outputs)
        return outputs[0], outputs[0].detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        needs, given = ctx.needs_input_grad[1:], [grad for grad in grads if grad is not None]
        found: Any = ()
        if len(given) == 2 and not torch.is_grad_enabled():
            found = ctx.op.backward(needs, given[0], *kept(ctx), second_grad=given[1])
        elif given:
            found = ctx.op.backward(needs, sum(given[1:], given[0]), *kept(ctx))
        return None, *found, *[None] * (len(needs) - len(found))


def _as_torch_op(op: Op) -> Any:
    """torch.compile takes an op whole, and then traces the function's forward and backward."""
    name = library.define(f"forked_{op.schema.partition('->')[0]} -> (Tensor, Tensor)")
    library.impl(name, lambda *inputs: _Forked.apply(op, *inputs), "CompositeImplicitAutograd")
    return getattr(torch.ops.gazeops, name).default


_TORCH_OPS = {op.name: _as_torch_op(op) for op in (NORM_ACT, TRACKED_NORM_ACT, PROJECTED_NORM_ACT)}


def run_forked(op: Op, inputs: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
    """`op.run_kernel` for a norm, with the result twice."""
    op.check(*inputs)
    if torch.compiler.is_dynamo_compiling():
        return _TORCH_OPS[op.name](*inputs)
    return _Forked.apply(op, *inputs)
