"""relu(batch_norm(x) + residual) as one op, with live or frozen statistics. Its output is channels_last.

Backward keeps x and one bit for each element, not the residual or the output.
"""

from typing import Any

import torch
from torch import Tensor

from gazeops.ops import kernels
from gazeops.ops.autograd import Gradients, Needs
from gazeops.ops.base import Op
from gazeops.ops.norm import reference
from gazeops.ops.norm.running import mark_counted
from gazeops.ops.registration import Kernel
from gazeops.ops.tensors import check_leading, check_matches, empty_channels_last, is_channels_last

CHANNEL_STEP = 16


class _Norm(Op):
    """Later outputs: the [mean, variance, rounding of the mean] that were used, and the mask of the ReLU."""

    batched_inputs = 2
    kept_outputs = (1, 2)

    def check(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor, mean: Any, var: Any, *_: Any
    ) -> None:
        check_leading("x", x, "B, C, H, W")
        if residual is not None:
            check_matches("residual", residual, x.shape, "x", x)
        channels = (x.shape[1],)
        check_matches("weight", weight, channels, "x", x, dtype=False)
        check_matches("bias", bias, channels, "weight", weight)
        if mean is not None or var is not None:
            check_matches("mean", mean, channels, "weight", weight)
            check_matches("var", var, channels, "weight", weight)

    def unsuited(self, x: Tensor, *_: Any) -> str | None:
        return None if is_channels_last(x) else "the kernel would have to transpose an NCHW map"

    def allocate(
        self, x: Tensor, residual: Any, weight: Tensor, *later: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        (batch, channels, height, width), (*_, relu) = x.shape, later
        mask = x.new_empty((batch * height * width if relu else 0, channels // 8), dtype=torch.uint8)
        return empty_channels_last(x, x.shape), weight.new_empty((3, channels)), mask


class _NormAct(_Norm):
    """With frozen statistics, or with the batch's own if none are given."""

    schema = (
        "norm_act(Tensor x, Tensor? residual, Tensor weight, Tensor bias, Tensor? mean, Tensor? var, "
        "float eps, bool relu) -> (Tensor, Tensor, Tensor)"
    )
    dropped_inputs = (1,)
    reference = staticmethod(reference.norm_act)

    def unsupported(
        self, x: Tensor, residual: Any, weight: Tensor, bias: Tensor, mean: Any, *_: Any
    ) -> str | None:
        return why_unsupported(x, weight, live=mean is None)

    def launch(
        self,
        x: Tensor,
        residual: Any,
        weight: Tensor,
        bias: Tensor,
        mean: Any,
        var: Any,
        eps: float,
        relu: bool,
        *outputs: Tensor,
    ) -> None:
        kernels.compiled().norm_act(x, residual, weight, bias, mean, var, None, 0.0, eps, relu, *outputs)

    def backward(
        self, needs: Needs, grad: Tensor, *saved: Any, second_grad: Tensor | None = None
    ) -> Gradients:
        x, _, weight, bias, mean, _, eps, relu, moments, mask = saved
        return gradients(needs, grad, x, weight, bias, mean is None, eps, relu, moments, mask, second_grad)


class _TrackedNormAct(_Norm):
    """With the batch's own statistics, which the kernel also adds to the running ones."""

    schema = (
        "tracked_norm_act(Tensor x, Tensor? residual, Tensor weight, Tensor bias, Tensor(a!) mean, "
        "Tensor(b!) var, Tensor(c!) batches, float momentum, float eps, bool relu) "
        "-> (Tensor, Tensor, Tensor)"
    )
    dropped_inputs = (1, 4, 5, 6)
    reference = staticmethod(reference.tracked_norm_act)

    def unsupported(self, x: Tensor, residual: Any, weight: Tensor, *_: Any) -> str | None:
        return why_unsupported(x, weight, live=True)

    def launch(self, *arguments: Any) -> None:
        _x, _residual, _weight, _bias, _mean, _var, batches, *_ = arguments
        mark_counted(batches)
        kernels.compiled().norm_act(*arguments)

    def backward(
        self, needs: Needs, grad: Tensor, *saved: Any, second_grad: Tensor | None = None
    ) -> Gradients:
        x, _, weight, bias, *_, eps, relu, moments, mask = saved
        return gradients(needs, grad, x, weight, bias, True, eps, relu, moments, mask, second_grad)


NORM_ACT = _NormAct()
TRACKED_NORM_ACT = _TrackedNormAct()


def has_gpu_forms(x: Tensor) -> bool:
    """Whether the forms beyond the plain one can run. They save passes over memory, which bound a GPU."""
    return not x.is_cpu


def why_unsupported(x: Tensor, weight: Tensor, live: bool) -> str | None:
    if x.shape[1] % CHANNEL_STEP or weight.dtype != torch.float32:
        return f"the kernel takes multiples of {CHANNEL_STEP} channels, with float32 parameters"
    if live and x.numel() <= x.shape[1]:
        return "the batch is too small to have statistics"
    return None


def gradients(
    needs: Needs,
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    live: bool,
    eps: float,
    relu: bool,
    moments: Tensor,
    mask: Tensor,
    second_grad: Tensor | None = None,
) -> Gradients:
    """`second_grad` is for the CUDA kernel, which adds it to `grad`. See forked.py."""
    (mean, var, *_), (_, residual_needs, *_) = moments, needs
    if torch.is_grad_enabled():  # create_graph=True
        grad = grad * _unpacked(mask, x) if relu else grad
        leaves = [t if t.requires_grad else t.detach().requires_grad_() for t in (x, weight, bias)]
        statistics = (None, None) if live else (mean, var)
        y = NORM_ACT.run_reference(leaves[0], None, *leaves[1:], *statistics, eps, False)
        x_grad, weight_grad, bias_grad = torch.autograd.grad(y, leaves, grad, create_graph=True)
    elif second_grad is not None:
        arguments = x, mask if relu else None, weight, mean, var, eps, live
        x_grad, weight_grad, bias_grad, grad = _forked_backward(grad, second_grad, *arguments)
    else:
        masks_residual = residual_needs and relu
        x_grad, weight_grad, bias_grad, masked = _backward(
            grad, x, mask if relu else None, weight, mean, var, eps, live, masks_residual
        )
        grad = masked if masks_residual else grad
    return x_grad, grad if residual_needs else None, weight_grad, bias_grad


def _unpacked(mask: Tensor, x: Tensor) -> Tensor:
    bits = mask[..., None] >> torch.arange(8, dtype=torch.uint8, device=mask.device) & 1
    return bits.view(x.permute(0, 2, 3, 1).shape).permute(0, 3, 1, 2)


def _allocate_gradients(
    grad: Tensor, x: Tensor, mask: Any, weight: Tensor, *later: Any
) -> tuple[Tensor, ...]:
    *_, masks_residual = later
    masked = empty_channels_last(x, x.shape) if masks_residual else x.new_empty(0)
    return (
        empty_channels_last(x, x.shape),
        weight.new_empty(weight.shape),
        weight.new_empty(weight.shape),
        masked,
    )


def _launch_backward(*arguments: Any) -> None:
    *inputs, masks_residual, x_grad, weight_grad, bias_grad, masked = arguments
    kernels.compiled().norm_act_backward(
        *inputs, x_grad, weight_grad, bias_grad, masked if masks_residual else None
    )


_backward = Kernel(
    "norm_act_backward(Tensor grad, Tensor x, Tensor? mask, Tensor weight, Tensor mean, Tensor var, "
    "float eps, bool live, bool masks_residual) -> (Tensor, Tensor, Tensor, Tensor)",
    _allocate_gradients,
    _launch_backward,
)
_forked_backward = Kernel(
    "forked_norm_act_backward(Tensor grad, Tensor second_grad, Tensor x, Tensor? mask, Tensor weight, "
    "Tensor mean, Tensor var, float eps, bool live) -> (Tensor, Tensor, Tensor, Tensor)",
    lambda _, *inputs: _allocate_gradients(*inputs, True),
)
