"""CTA-Net's spatial attention, on the maps of its eye branch before and after their projection."""

import torch
from torch import Tensor

from gazeops.benchmarks.cases import Case, Shape, Workload
from gazeops.models.gates import SpatialAttention
from gazeops.models.layers import channel_mean

SHAPES: list[Shape] = [(256, 512, 28, 28), (128, 384, 28, 28)]


def _spatial_attention(shape: Shape, device: torch.device, dtype: torch.dtype) -> Workload:
    x = torch.randn(shape, device=device, dtype=dtype)
    layer = SpatialAttention().to(x)

    def plain(x: Tensor) -> Tensor:
        return x * layer.conv(torch.cat([channel_mean(x), x.amax(1, keepdim=True)], 1)).sigmoid()

    return Workload([x], layer, {"plain": plain}, 0, 8 * x.numel(), list(layer.parameters()))


CASES = [Case("spatial_attention", "B, C, H, W", SHAPES, _spatial_attention, 1.5, 1.5, cpu_divisor=16)]
