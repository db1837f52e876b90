"""A bottleneck's widening 1×1 convolution with its norm, residual and ReLU, as one op for a GPU.

The convolution y = x·Wᵀ is never written. Its mean and variance follow from the mean and covariance of the
narrow x. Backward needs only xᵀ·g for the parameters, and x's gradient is linear in g and x.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gazeops.ops import kernels
from gazeops.ops.autograd import Gradients, Needs
from gazeops.ops.base import Op
from gazeops.ops.norm import op as norm_op
from gazeops.ops.norm import reference
from gazeops.ops.norm.op import NORM_ACT
from gazeops.ops.norm.running import mark_counted
from gazeops.ops.registration import Kernel
from gazeops.ops.tensors import check_leading, check_map, check_matches, empty_channels_last

INPUTS, OUTPUT_STEP = (64, 128), 128


class _ProjectedNormAct(Op):
    """Later outputs: the moments and the mask, then `matrix` and `spread` as in triton_weights.py."""

    schema = (
        "projected_norm_act(Tensor x, Tensor? residual, Tensor kernel, Tensor weight, Tensor bias, "
        "Tensor(a!) mean, Tensor(b!) var, Tensor(c!) batches, bool live, float momentum, float eps, "
        "bool relu) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
    )
    toolkit, family = "triton", "norm"
    batched_inputs = 2
    kept_outputs = (1, 2, 3, 4)
    dropped_inputs = (1, 5, 6, 7)
    reference = staticmethod(reference.projected_norm_act)

    def check(self, x: Tensor, residual: Tensor | None, kernel: Tensor, *later: Any) -> None:
        check_map("x", x)
        check_leading("kernel", kernel, "outputs, C, 1, 1")
        outputs, (batch, inputs, *sides) = len(kernel), x.shape
        check_matches("kernel", kernel, (outputs, inputs, 1, 1), "x", x, dtype=False)
        if residual is not None:
            check_matches("residual", residual, (batch, outputs, *sides), "x", x)
        for name, vector in zip(("weight", "bias", "mean", "var"), later, strict=False):
            check_matches(name, vector, (outputs,), "kernel", kernel, dtype=False)
        check_matches("batches", later[4], (), "kernel", kernel, dtype=False)

    def unsupported(self, x: Tensor, residual: Any, kernel: Tensor, *later: Any) -> str | None:
        weight, bias, mean, var, *_ = later
        # float16 lacks the range for the matrices of backward.
        if not norm_op.has_gpu_forms(x) or x.dtype != torch.bfloat16:
            return "the kernel is for bfloat16 on a GPU"
        if x.shape[1] not in INPUTS or len(kernel) % OUTPUT_STEP or not 0 < len(kernel) <= 2**16:
            return f"the kernel takes {INPUTS} channels to a multiple of {OUTPUT_STEP}"
        if any(t.dtype != torch.float32 for t in (kernel, weight, bias, mean, var)):
            return "the kernel takes float32 parameters"
        if not (mean.is_contiguous() and var.is_contiguous()):
            return "the running statistics must be contiguous"
        return None if 1 < x.numel() // x.shape[1] < 2**30 else "the kernel takes 2 to 2^30 pixels"

    def unsuited(self, x: Tensor, *_: Any) -> str | None:
        return NORM_ACT.unsuited(x)

    def allocate(self, x: Tensor, residual: Any, kernel: Tensor, *later: Any) -> tuple[Tensor, ...]:
        (batch, inputs, height, width), outputs, (*_, live, _, _, relu) = x.shape, len(kernel), later
        return (
            empty_channels_last(x, (batch, outputs, height, width)),
            kernel.new_empty((2, outputs)),
            x.new_empty((batch * height * width if relu else 0, outputs // 8), dtype=torch.uint8),
            x.new_empty((outputs, inputs)),
            kernel.new_empty((outputs + 1 if live else 0, inputs)),
        )

    def launch(self, *arguments: Any) -> None:
        batches, live = arguments[7:9]
        if live:
            mark_counted(batches)
        kernels.triton_or_cpu(self.family, arguments[0]).projected_norm_act(*arguments)

    def backward(
        self, needs: Needs, grad: Tensor, *saved: Any, second_grad: Tensor | None = None
    ) -> Gradients:
        x, _, kernel, weight, bias, _, _, _, live, _, eps, relu, moments, mask, matrix, spread = saved
        if torch.is_grad_enabled():  # create_graph=True
            x, kernel = (t if t.requires_grad else t.detach().requires_grad_() for t in (x, kernel))
            with torch.autocast(x.device.type, enabled=False):
                y = F.conv2d(x, kernel.to(x.dtype))
            norm = weight, bias, live, eps, relu, moments, mask
            y_grad, residual_grad, *norm_grads = norm_op.gradients(needs, grad, y, *norm)
            x_grad, kernel_grad = torch.autograd.grad([y], (x, kernel), [y_grad], create_graph=True)
            return x_grad, residual_grad, kernel_grad, *norm_grads
        kept = x, mask if relu else None, weight, moments, matrix, spread if live else None
        x_grad, passed, kernel_grad, *norm_grads = _backward(grad, second_grad, *kept, eps)
        residual_grad = passed if relu or second_grad is not None else grad
        # With the kernel's own strides, autograd keeps its gradient without a copy.
        strides = kernel.stride() if kernel.is_contiguous() else (x.shape[1], 1, 1, 1)
        return (
            x_grad,
            residual_grad if needs[1] else None,
            kernel_grad.as_strided(kernel.shape, strides),
            *norm_grads,
        )


PROJECTED_NORM_ACT = _ProjectedNormAct()


def _check_backward(
    grad: Tensor, second_grad: Any, x: Tensor, mask: Any, weight: Tensor,
    moments: Tensor, matrix: Tensor, spread: Any, _: float
) -> None:  # fmt: skip
    """The kernels trust their arguments, and anyone can reach them through torch.ops."""
    check_map("x", x)
    (batch, inputs, height, width), outputs = x.shape, len(weight)
    if inputs not in INPUTS or outputs % OUTPUT_STEP:
        raise ValueError(f"x must have {INPUTS} channels, and weight a multiple of {OUTPUT_STEP}")
    for name, t in (("grad", grad), ("second_grad", second_grad)):
        if t is not None:
            check_matches(name, t, (batch, outputs, height, width), "x", x)
    check_matches("weight", weight, (outputs,), "moments", moments)
    for name, t, shape, dtype in (
        ("mask", mask, (batch * height * width, outputs // 8), torch.uint8),
        ("moments", moments, (2, outputs), torch.float32),
        ("matrix", matrix, (outputs, inputs), x.dtype),
        ("spread", spread, (outputs + 1, inputs), torch.float32),
    ):
        if t is not None:
            check_matches(name, t, shape, "x", x, dtype=False)
            if t.dtype != dtype or not t.is_contiguous():
                raise ValueError(f"{name} must be contiguous {dtype}")


def _allocate_gradients(
    grad: Tensor, second_grad: Any, x: Tensor, mask: Any, weight: Tensor, *_: Any
) -> tuple[Tensor, ...]:
    changed = mask is not None or second_grad is not None
    return (
        empty_channels_last(x, x.shape),
        empty_channels_last(x, grad.shape) if changed else x.new_empty(0),
        weight.new_empty((len(weight), x.shape[1])),
        weight.new_empty(weight.shape),
        weight.new_empty(weight.shape),
    )


_backward = Kernel(
    "projected_norm_act_backward(Tensor grad, Tensor? second_grad, Tensor x, Tensor? mask, Tensor weight, "
    "Tensor moments, Tensor matrix, Tensor? spread, float eps) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _allocate_gradients,
    check=_check_backward,
    toolkit="triton",
    family="norm",
)
