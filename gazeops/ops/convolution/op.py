"""Convolution on the CPU: channels_last maps in float32 or bfloat16, with weights that stay float32.

It spares mixed precision its casts and PyTorch its weight reordering, and takes 3×3 windows by Winograd's
method. On a GPU, convolutions are left to cuDNN.
"""

from typing import Any

import torch
from torch import Tensor

from gazeops import extension
from gazeops.compat import cpu_has_bfloat16
from gazeops.ops import kernels
from gazeops.ops.autograd import Gradients, Needs
from gazeops.ops.base import Op
from gazeops.ops.convolution import reference
from gazeops.ops.registration import Kernel
from gazeops.ops.tensors import (
    autocast,
    check_leading,
    check_matches,
    empty_channels_last,
    empty_map,
    is_channels_last,
)
from gazeops.select import rules

CHANNEL_STEP = 64


def kernel_dtypes() -> tuple[torch.dtype, ...]:
    has_bfloat16 = extension.instruction_set == "avx512" and cpu_has_bfloat16()
    return (torch.float32, torch.bfloat16) if has_bfloat16 else (torch.float32,)


def output_shape(x: Tensor, weight: Tensor, stride: int, padding: int, dilation: int) -> tuple[int, ...]:
    (batch, _, height, width), (outs, _, rows, columns) = x.shape, weight.shape
    return (
        batch,
        outs,
        (height + 2 * padding - (rows - 1) * dilation - 1) // stride + 1,
        (width + 2 * padding - (columns - 1) * dilation - 1) // stride + 1,
    )


class _Convolution(Op):
    schema = (
        "convolution(Tensor x, Tensor weight, Tensor? bias, int stride, int padding, int dilation) -> Tensor"
    )
    peer_is_a_library = True
    reference = staticmethod(reference.convolution)

    def check(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int, dilation: int
    ) -> None:
        check_leading("x", x, "B, C, H, W")
        check_leading("weight", weight, "outs, C, height, width")
        outs, _, rows, columns = weight.shape
        check_matches("weight", weight, (outs, x.shape[1], rows, columns), "x", x, dtype=False)
        if bias is not None:
            check_matches("bias", bias, (outs,), "weight", weight)
        if stride < 1 or padding < 0 or dilation < 1:
            raise ValueError(
                "stride and dilation must be at least 1, and padding at least 0; "
                f"got stride {stride}, dilation {dilation} and padding {padding}"
            )
        _, _, height, width = output_shape(x, weight, stride, padding, dilation)
        if height < 1 or width < 1:
            raise ValueError(
                f"weight {list(weight.shape)} cannot slide over x {list(x.shape)} "
                f"with stride {stride}, padding {padding} and dilation {dilation}"
            )

    def unsupported(self, x: Tensor, weight: Tensor, *_: Any) -> str | None:
        if x.is_cuda or x.dtype not in kernel_dtypes() or weight.dtype != torch.float32:
            return "the kernel takes float32 weights, and CPU maps in float32 or, with AVX-512 BF16, bfloat16"
        if weight.shape[0] % CHANNEL_STEP or weight.shape[1] % CHANNEL_STEP:
            return f"the kernel takes multiples of {CHANNEL_STEP} channels"
        return None

    def slower(self, x: Tensor, weight: Tensor, *later: Any) -> str | None:
        (batch, _, height, width), (_, _, rows, columns) = x.shape, weight.shape
        return rules.convolution(x.dtype, batch * height * width, rows * columns)

    def allocate(self, x: Tensor, weight: Tensor, bias: Tensor | None, *steps: int) -> Tensor:
        return empty_channels_last(x, output_shape(x, weight, *steps))

    def launch(self, *arguments: Any) -> None:
        *inputs, out = arguments
        no_norm = None, None, None, None, 0.0
        kernels.compiled().convolution(*inputs, *no_norm, None, False, out)

    def backward(
        self, needs: Needs, grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, *steps: int
    ) -> Gradients:
        x_needs, weight_needs, bias_needs, *_ = needs
        # Once for both kernels, where the gradient comes in another layout.
        grad = grad.contiguous(memory_format=torch.channels_last)
        return (
            _input_gradient(grad, x, weight, *steps) if x_needs else None,
            _weight_gradient(grad, x, weight, *steps) if weight_needs else None,
            grad.sum((0, 2, 3)) if bias_needs else None,
        )


CONVOLUTION = _Convolution()

_GRADIENT = "(Tensor grad, Tensor x, Tensor weight, int stride, int padding, int dilation) -> Tensor"
_input_gradient = Kernel(
    f"convolution_input_gradient{_GRADIENT}",
    allocate=lambda grad, x, *_: empty_channels_last(x, x.shape),
    launch=lambda grad, x, weight, *later: kernels.compiled().convolution_input_gradient(
        grad, weight, *later
    ),
)
_weight_gradient = Kernel(
    f"convolution_weight_gradient{_GRADIENT}",
    allocate=lambda grad, x, weight, *_: empty_map(weight),
    launch=lambda grad, x, weight, *later: kernels.compiled().convolution_weight_gradient(grad, x, *later),
)


def _allocate_with_norm(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int, dilation: int, *_: Any
) -> Tensor:
    CONVOLUTION.check_for_kernel(x, weight, bias, stride, padding, dilation)
    return CONVOLUTION.allocate(x, weight, bias, stride, padding, dilation)


# For inference: relu(batch_norm(convolution(x)) + residual) in one pass. The running statistics are
# folded into the sums at each call, so there are no folded weights to go stale.
convolution_norm_act = Kernel(
    "convolution_norm_act(Tensor x, Tensor weight, Tensor? bias, int stride, int padding, int dilation, "
    "Tensor norm_weight, Tensor norm_bias, Tensor mean, Tensor var, float eps, Tensor? residual, "
    "bool relu) -> Tensor",
    allocate=_allocate_with_norm,
    launch=lambda *arguments: kernels.compiled().convolution(*arguments),
)


def kernel_inputs(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int, dilation: int = 1
) -> Any:
    """The op's inputs after autocast, or None if this convolution is better left to PyTorch."""
    if not x.is_cpu or x.dim() != 4 or not is_channels_last(x):
        return None
    inputs = *autocast(x), weight, bias, stride, padding, dilation
    return inputs if CONVOLUTION.takes(*inputs) else None


def pointwise(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.conv2d` with a 1×1 window, on the kernel where it takes the call."""
    inputs = kernel_inputs(x, weight, bias, 1, 0)
    return CONVOLUTION.run_kernel(*inputs) if inputs else torch.conv2d(x, weight, bias)
