"""Runs PyTorch's own convolutions and norms on the fused kernels. One that they do not cover is called.

So is one with hooks, or of another class (SyncBatchNorm, a pruned or parametrised convolution).
"""

from typing import Any

import torch
from torch import Tensor, nn

from gazeops.backend import current_backend
from gazeops.nn.plain import is_plain, is_plain_conv
from gazeops.ops.base import Op
from gazeops.ops.convolution import CONVOLUTION, convolution_norm_act, kernel_inputs
from gazeops.ops.convolution import op as convolution_op
from gazeops.ops.norm import NORM_ACT, POOLED_NORM_ACT, PROJECTED_NORM_ACT, TRACKED_NORM_ACT, run_forked
from gazeops.ops.norm import op as norm_op
from gazeops.ops.norm.running import kernels_can_track
from gazeops.ops.tensors import autocast_dtype
from gazeops.select import rules


def may_rewrite(layer: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether the layer's result may be computed another way. The reference backend always calls it."""
    return current_backend() != "reference" and is_plain(layer, kind)


def convolution_suits(conv: Any) -> bool:
    """Whether the kernel can take this convolution, on the right input."""
    step = convolution_op.CHANNEL_STEP
    return (
        all(type(pair) is tuple and pair[0] == pair[1] for pair in (conv.stride, conv.padding, conv.dilation))
        and (conv.groups, conv.padding_mode) == (1, "zeros")
        and conv.in_channels % step == conv.out_channels % step == 0
    )


def norm_suits(norm: Any) -> bool:
    tracks = norm.track_running_stats and norm.momentum is not None
    return tracks and norm.bias is not None and norm.num_features % norm_op.CHANNEL_STEP == 0


def output_shape(conv: Any, x: Tensor) -> tuple[int, ...]:
    return convolution_op.output_shape(x, conv.weight, conv.stride[0], conv.padding[0], conv.dilation[0])


def fused_convolution(conv: Any, x: Tensor) -> Tensor | None:
    """The result from the layer's parameters, or None where the kernel is not to run."""
    inputs = _convolution_inputs(conv, x)
    return CONVOLUTION.run_kernel(*inputs) if inputs else None


def _norm_call(
    norm: Any, x: Tensor, residual: Tensor | None, relu: bool
) -> tuple[Op, tuple[Any, ...]] | None:
    """The op and its inputs, or None where the kernel is not to run."""
    if not _is_usual(norm) or (residual is not None and residual.dtype != x.dtype):
        return None
    op = TRACKED_NORM_ACT if norm.training else NORM_ACT
    tracking = (norm.num_batches_tracked, norm.momentum) if norm.training else ()
    statistics = norm.running_mean, norm.running_var, *tracking
    inputs = x, residual, norm.weight, norm.bias, *statistics, norm.eps, relu
    return (op, inputs) if op.takes(*inputs) else None


def _projected_inputs(
    conv: Any, norm: Any, x: Tensor, residual: Tensor | None, relu: bool
) -> tuple[Any, ...] | None:
    """Those of the op that takes a 1×1 convolution with its norm, or None where its kernel is not to run."""
    if not (norm_op.has_gpu_forms(x) and _is_usual(norm) and is_plain_conv(conv, (1, 1))):
        return None
    if conv.bias is not None or x.dim() != 4 or not rules.projected_norm(x, conv.out_channels):
        return None
    # The dtype that the convolution would work in must be x's own.
    if autocast_dtype(x) != x.dtype or (residual is not None and residual.dtype != x.dtype):
        return None
    inputs = x, residual, conv.weight, *_live_or_frozen(norm), relu
    return inputs if PROJECTED_NORM_ACT.takes(*inputs) else None


def _live_or_frozen(norm: Any) -> tuple[Any, ...]:
    running = norm.running_mean, norm.running_var, norm.num_batches_tracked
    return norm.weight, norm.bias, *running, norm.training, norm.momentum, norm.eps


def convolve(conv: Any, x: Tensor) -> Tensor:
    out = fused_convolution(conv, x) if may_rewrite(conv, nn.Conv2d) else None
    return conv(x) if out is None else out


def norm_act(norm: Any, x: Tensor, residual: Tensor | None = None, relu: bool = True) -> Tensor:
    """relu(norm(x) + residual); the residual and the ReLU are optional."""
    if call := _norm_call(norm, x, residual, relu):
        return call[0].run_kernel(*call[1])
    x = norm(x) if residual is None else norm(x).add_(residual)
    return x.relu_() if relu else x


def conv_norm_act(
    conv: Any, norm: Any, x: Tensor, residual: Tensor | None = None, relu: bool = True
) -> Tensor:
    """`norm_act` of `conv(x)`. For inference or a frozen trunk on the CPU it is one kernel."""
    if projected := _projected_inputs(conv, norm, x, residual, relu):
        return PROJECTED_NORM_ACT.run_kernel(*projected)
    inputs = _convolution_inputs(conv, x) if may_rewrite(conv, nn.Conv2d) else None
    if not inputs:
        return norm_act(norm, conv(x), residual, relu)
    if not norm.training and _is_usual(norm):
        weight, tensors = norm.weight, (x, conv.weight, conv.bias, norm.weight, norm.bias, residual)
        learns = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
        fits = weight.dtype == torch.float32 and (residual is None or residual.dtype == inputs[0].dtype)
        if fits and not learns:
            statistics = norm.running_mean, norm.running_var, norm.eps
            return convolution_norm_act(*inputs, weight, norm.bias, *statistics, residual, relu)
    return norm_act(norm, CONVOLUTION.run_kernel(*inputs), residual, relu)


def forked_conv_norm_act(conv: Any, norm: Any, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    """`conv_norm_act` twice over, in the same memory, for two readers that leave it as it is.

    The GPU's kernel adds their gradients as it reads them.
    """
    if not (norm_op.has_gpu_forms(x) and torch.is_grad_enabled()):
        return (out := conv_norm_act(conv, norm, x, residual)), out
    if projected := _projected_inputs(conv, norm, x, residual, True):
        return run_forked(PROJECTED_NORM_ACT, projected)
    x = conv(x)
    if call := _norm_call(norm, x, residual, True):
        return run_forked(*call)
    return (out := norm_act(norm, x, residual)), out


def conv_norm_act_pool(conv: Any, norm: Any, pool: Any, x: Tensor) -> Tensor:
    """`pool` of `conv_norm_act`. On a GPU, a ResNet's max-pool comes first and the norm sees what it kept."""
    if not (norm_op.has_gpu_forms(x) and _is_usual(norm) and _is_resnet_pool(pool)):
        return pool(conv_norm_act(conv, norm, x))
    x = conv(x)
    inputs = x, *_live_or_frozen(norm)
    return POOLED_NORM_ACT.run_kernel(*inputs) if POOLED_NORM_ACT.takes(*inputs) else pool(norm_act(norm, x))


def _is_resnet_pool(pool: Any) -> bool:
    if not may_rewrite(pool, nn.MaxPool2d):
        return False
    form = pool.kernel_size, pool.stride, pool.padding, pool.dilation, pool.ceil_mode, pool.return_indices
    return form == (3, 2, 1, 1, False, False)


def _is_usual(norm: Any) -> bool:
    return may_rewrite(norm, nn.BatchNorm2d) and norm.bias is not None and kernels_can_track(norm)


def _convolution_inputs(conv: Any, x: Tensor) -> tuple[Any, ...] | None:
    if not (x.is_cpu and convolution_suits(conv)):
        return None
    return kernel_inputs(x, conv.weight, conv.bias, conv.stride[0], conv.padding[0], conv.dilation[0])
