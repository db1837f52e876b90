"""A transformer's residual sum and the LayerNorm after it, as one op for a GPU under autocast.

The sum stays float32, and the norm's result has the dtype of the branch, in which the next product wants it.
"""

from typing import Any

import torch
from torch import Tensor

from gazeops.ops.autograd import Gradients, Needs
from gazeops.ops.base import Op
from gazeops.ops.norm import op as norm_op
from gazeops.ops.norm import reference
from gazeops.ops.registration import Kernel
from gazeops.ops.tensors import check_leading, check_matches

WIDEST = 1024


class _AddedLayerNorm(Op):
    """Backward keeps the sum alone."""

    schema = (
        "added_layer_norm(Tensor x, Tensor branch, Tensor weight, Tensor bias, float eps) -> (Tensor, Tensor)"
    )
    toolkit, family = "triton", "norm"
    results, batched_inputs, length_axes = 2, 2, (1,)
    kept_outputs, dropped_inputs = (0,), (0, 1)
    reference = staticmethod(reference.added_layer_norm)

    def check(self, x: Tensor, branch: Tensor, weight: Tensor, bias: Tensor, _: float) -> None:
        check_leading("x", x, "B, N, C")
        check_matches("branch", branch, x.shape, "x", x, dtype=False)
        check_matches("weight", weight, x.shape[2:], "x", x)
        check_matches("bias", bias, x.shape[2:], "x", x)

    def unsupported(self, x: Tensor, branch: Tensor, *_: Any) -> str | None:
        is_mixed = x.dtype == torch.float32 and branch.dtype in (torch.float16, torch.bfloat16)
        if not (norm_op.has_gpu_forms(x) and is_mixed):
            return "the kernel adds a 16-bit branch to float32 on a GPU"
        return None if x.numel() > 0 and x.shape[2] <= WIDEST else f"the kernel takes 1 to {WIDEST} channels"

    def unsuited(self, *_: Any) -> str | None:
        return "the compiler fuses these steps itself" if torch.compiler.is_dynamo_compiling() else None

    def allocate(self, x: Tensor, branch: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        return x.new_empty(x.shape), branch.new_empty(x.shape)

    def backward(self, needs: Needs, total_grad: Tensor, grad: Tensor, *saved: Any) -> Gradients:
        _, _, weight, bias, eps, total = saved
        if not torch.is_grad_enabled():
            x_grad, branch_grad, parameter_grads = _backward(total_grad, grad, total, weight, eps)
            return x_grad, branch_grad, *parameter_grads
        leaves = [t if t.requires_grad else t.detach().requires_grad_() for t in (total, weight, bias)]
        leaves = [t.view_as(t) for t in leaves]  # or the way to the weight would lead through the sum too
        outputs = self.run_reference(leaves[0], torch.zeros_like(grad), *leaves[1:], eps)
        x_grad, *parameter_grads = torch.autograd.grad(outputs, leaves, (total_grad, grad), create_graph=True)
        return x_grad, x_grad.to(grad.dtype), *parameter_grads


ADDED_LAYER_NORM = _AddedLayerNorm()


def _check_backward(total_grad: Tensor, grad: Tensor, total: Tensor, weight: Tensor, eps: float) -> None:
    ADDED_LAYER_NORM.check_for_kernel(total, grad, weight, weight, eps)
    check_matches("total_grad", total_grad, total.shape, "total", total)


_backward = Kernel(
    "added_layer_norm_backward(Tensor total_grad, Tensor grad, Tensor total, Tensor weight, float eps) "
    "-> (Tensor, Tensor, Tensor)",
    lambda _, grad, total, weight, eps: (
        *ADDED_LAYER_NORM.allocate(total, grad),
        weight.new_empty(2, len(weight)),
    ),
    check=_check_backward,
    toolkit="triton",
    family="norm",
)
