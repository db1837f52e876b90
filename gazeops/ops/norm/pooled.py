"""A ResNet's stem after its convolution: max_pool2d(relu(batch_norm(x)), 3, 2, 1), as one op for a GPU.

The normalised map is never written. Backward keeps x, the values that the pool picked, and their places.
"""

from typing import Any

import torch
from torch import Tensor

from gazeops.ops import kernels
from gazeops.ops.autograd import Gradients, Needs
from gazeops.ops.base import Op
from gazeops.ops.norm import op as norm_op
from gazeops.ops.norm import reference
from gazeops.ops.norm.op import NORM_ACT
from gazeops.ops.norm.running import mark_counted
from gazeops.ops.registration import Kernel
from gazeops.ops.tensors import check_map, empty_channels_last


class _PooledNormAct(Op):
    """Later outputs: the norm's moments and mask, the picked values, and four bits for the place of each."""

    schema = (
        "pooled_norm_act(Tensor x, Tensor weight, Tensor bias, Tensor(a!) mean, Tensor(b!) var, "
        "Tensor(c!) batches, bool live, float momentum, float eps) "
        "-> (Tensor, Tensor, Tensor, Tensor, Tensor)"
    )
    kept_outputs = (1, 2, 3, 4)
    dropped_inputs = (3, 4, 5)
    reference = staticmethod(reference.pooled_norm_act)

    def check(self, x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, var: Tensor, *_: Any) -> None:
        check_map("x", x)
        NORM_ACT.check(x, None, weight, bias, mean, var)

    def unsupported(self, x: Tensor, weight: Tensor, *later: Any) -> str | None:
        *_, live, _momentum, _eps = later
        if not norm_op.has_gpu_forms(x):
            return "the kernel is for a GPU"
        return norm_op.why_unsupported(x, weight, live)

    def unsuited(self, x: Tensor, *_: Any) -> str | None:
        return NORM_ACT.unsuited(x)

    def allocate(self, x: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, ...]:
        batch, channels, height, width = x.shape
        picked = empty_channels_last(x, (batch, channels, (height + 1) // 2, (width + 1) // 2))
        out, moments, mask = NORM_ACT.allocate(picked, None, weight, True)
        return out, moments, mask, picked, mask.new_empty((mask.shape[0], channels // 2))

    def launch(self, *arguments: Any) -> None:
        x, weight, bias, mean, var, batches, live, *later = arguments
        if live:
            mark_counted(batches)
        kernels.compiled().pooled_norm_act(x, weight, bias, mean, var, batches if live else None, *later)

    def backward(self, needs: Needs, grad: Tensor, *saved: Any) -> Gradients:
        x, weight, bias, _, _, _, live, _, eps, (mean, var, _), mask, picked, places = saved
        if not torch.is_grad_enabled():
            return _backward(grad, x, mask, picked, places, weight, mean, var, eps, live)
        leaves = [t if t.requires_grad else t.detach().requires_grad_() for t in (x, weight, bias)]
        statistics = (None, None) if live else (mean, var)
        y = NORM_ACT.run_reference(leaves[0], None, *leaves[1:], *statistics, eps, True)
        return torch.autograd.grad(reference.pool(y), leaves, grad, create_graph=True)


POOLED_NORM_ACT = _PooledNormAct()

_backward = Kernel(
    "pooled_norm_act_backward(Tensor grad, Tensor x, Tensor mask, Tensor picked, Tensor places, "
    "Tensor weight, Tensor mean, Tensor var, float eps, bool live) -> (Tensor, Tensor, Tensor)",
    lambda grad, x, mask, picked, places, weight, *_: (
        empty_channels_last(x, x.shape),
        weight.new_empty(weight.shape),
        weight.new_empty(weight.shape),
    ),
)
