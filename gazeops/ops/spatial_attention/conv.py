"""From the pooled planes to the gate, and back, in float32: by a kernel on the CPU, and by cuDNN on a GPU.

`backward` takes `pixel_dot`'s sums. It returns `pixel_gate_backward`'s planes and the parameters' gradients.
"""

import torch
from torch import Tensor

from gazeops.ops import kernels
from gazeops.ops.spatial_attention import reference


class ByKernel:
    @staticmethod
    def forward(pooled: Tensor, weight: Tensor, bias: Tensor, gate: Tensor) -> None:
        kernels.compiled().pixel_conv(pooled, weight.contiguous(), bias, gate)

    @staticmethod
    def backward(sums: Tensor, pooled: Tensor, weight: Tensor, gate: Tensor, channels: int) -> list[Tensor]:
        batch, _, height, width = sums.shape
        planes, parts = sums.new_empty(batch, 4, height, width), sums.new_empty(batch, weight.numel() + 1)
        kernels.compiled().pixel_conv_backward(
            sums, pooled, weight.contiguous(), gate, channels, planes, parts
        )
        total = parts.sum(0)
        return [planes, total[:-1].view(weight.shape), total[-1:]]


class ByTorch:
    @staticmethod
    def forward(pooled: Tensor, weight: Tensor, bias: Tensor, gate: Tensor) -> None:
        with torch.autocast(pooled.device.type, enabled=False):
            gate.copy_(reference.gate(pooled, weight, bias))

    @staticmethod
    def backward(sums: Tensor, pooled: Tensor, weight: Tensor, gate: Tensor, channels: int) -> list[Tensor]:
        dot, ties = sums.chunk(2, 1)
        geometry = [1, 1], reference.padding(weight), [1, 1], False, [0, 0], 1
        logit_grad = torch.ops.aten.sigmoid_backward(dot, gate)
        pooled_grad, weight_grad, _ = torch.ops.aten.convolution_backward(
            logit_grad, pooled, weight, None, *geometry, [True, True, False]
        )
        mean_grad, peak_grad = pooled_grad.chunk(2, 1)
        # As in amax, channels that tie for the peak share its gradient.
        planes = torch.cat([gate, pooled[:, 1:], mean_grad / channels, peak_grad / ties], 1)
        return [planes.contiguous(), weight_grad, logit_grad.sum(dtype=torch.float64)[None]]


def for_device(x: Tensor) -> type[ByKernel | ByTorch]:
    return ByKernel if x.is_cpu else ByTorch
