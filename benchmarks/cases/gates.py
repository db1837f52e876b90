"""CTA-Net's channel and spatial attention, on the maps of its eye and face branches."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from gazeops.benchmarks.cases import Case, Shape, Workload
from gazeops.models.gates import ChannelAttention, SpatialAttention
from gazeops.models.layers import channel_mean, pixel_mean

SHAPES: list[Shape] = [(256, 512, 28, 28), (128, 384, 28, 28)]


def _channel(layer: ChannelAttention, x: Tensor) -> Tensor:
    return x * layer.factors(pixel_mean(x))[..., None, None]


def _spatial(layer: SpatialAttention, x: Tensor) -> Tensor:
    return x * layer.conv(torch.cat([channel_mean(x), x.amax(1, keepdim=True)], 1)).sigmoid()


def _workload(layer: nn.Module, plain: Callable[..., Tensor], x: Tensor) -> Workload:
    peer = functools.partial(plain, layer.to(x))
    return Workload([x], layer, {"plain": peer}, 0, 7 * x.numel(), list(layer.parameters()))


def _channel_attention(shape: Shape, device: torch.device, dtype: torch.dtype) -> Workload:
    return _workload(ChannelAttention(shape[1]), _channel, torch.randn(shape, device=device, dtype=dtype))


def _spatial_attention(shape: Shape, device: torch.device, dtype: torch.dtype) -> Workload:
    return _workload(SpatialAttention(), _spatial, torch.randn(shape, device=device, dtype=dtype))


CASES = [
    Case(name, "B, C, H, W", SHAPES, build, cpu_target=1.5, gpu_target=1.5, cpu_divisor=16)
    for name, build in {
        "channel_attention": _channel_attention,
        "spatial_attention": _spatial_attention,
    }.items()
]
