"""One branch of the strip gate layer as a single CPU op: 3-tap convolution, BatchNorm, optional 1×1 convolution.

On small maps these decide the layer's time. A GPU leaves them to cuDNN.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gazeops.ops import kernels
from gazeops.ops.op import Gradients, Op, define
from gazeops.ops.strips import reference
from gazeops.ops.strips.shapes import empty_strip
from gazeops.ops.tensors import check_leading


def _empty_like_strip(strip: Tensor, channels: int) -> Tensor:
    return empty_strip(strip, channels, strip.shape[2], strip.stride(1) == 1)


class _Branch(Op):
    # Without `mean` and `variance` the norm is live. The outputs are the result, the statistics that were used,
    # and the convolution's output.
    schema = (
        "strip_branch(Tensor strip, Tensor weight, Tensor scale, Tensor shift, Tensor? mean, Tensor? variance, "
        "float eps, Tensor? mix, Tensor? bias) -> (Tensor, Tensor, Tensor, Tensor)"
    )
    toolkit = "cuda"
    kept_outputs = (1, 2, 3)
    reference = staticmethod(reference.branch)

    def check(self, strip: Tensor, *_: Any) -> None:
        check_leading("strip", strip, "B, C, L")  # the kernel checks the parameters

    def allocate(self, strip: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, ...]:
        channels, positions = weight.shape[0], strip.shape[0] * strip.shape[2]
        statistics = weight.new_empty(channels), weight.new_empty(channels)
        return _empty_like_strip(strip, channels), *statistics, weight.new_empty(positions, channels)

    def launch(self, *arguments: Any) -> None:
        strip, weight, scale, shift, given_mean, given_variance, eps, mix, bias, *outputs = arguments
        live = given_mean is None
        if not live:
            outputs[1].copy_(given_mean)
            outputs[2].copy_(given_variance)
        kernels.compiled().strip_branch(strip, weight, scale, shift, live, eps, mix, bias, *outputs)

    def backward(self, needs: Sequence[bool], grad: Tensor, *saved: Any) -> Gradients:
        strip, weight, scale, shift, given_mean, _, eps, mix, _, *kept = saved
        wanted = [needs[0], needs[1], needs[7]]
        found = _backward(grad, strip, weight, scale, shift, given_mean is None, eps, mix, *kept, wanted)
        strip_grad, weight_grad, mix_grad, scale_grad, shift_grad, bias_grad = found
        grads = strip_grad, weight_grad, scale_grad, shift_grad, None, None, None, mix_grad, bias_grad
        return [g if need else None for g, need in zip(grads, needs, strict=True)]


BRANCH = _Branch()


def _allocate_gradients(grad: Tensor, strip: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    scale, mix, wanted = rest[0], rest[4], rest[-1]
    return (
        _empty_like_strip(strip, strip.shape[1]) if wanted[0] else strip.new_empty(0),
        torch.empty_like(weight) if wanted[1] else weight.new_empty(0),
        torch.empty_like(mix) if wanted[2] else weight.new_empty(0),
        *(torch.empty_like(scale) for _ in range(3)),
    )


def _launch_backward(*arguments: Any) -> None:
    inputs, wanted, grads = arguments[:11], arguments[11], arguments[12:]
    costly = [g if want else None for g, want in zip(grads, wanted, strict=False)]
    kernels.compiled().strip_branch_backward(*inputs, *costly, *grads[3:])


# `wanted` says which of the first three gradients (strip, weight, mix) to compute; the others come back empty.
_backward = define(
    "strip_branch_backward(Tensor grad, Tensor strip, Tensor weight, Tensor scale, Tensor shift, bool live, "
    "float eps, Tensor? mix, Tensor mean, Tensor variance, Tensor convolved, bool[] wanted) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _allocate_gradients,
    _launch_backward,
    "cuda",
)
