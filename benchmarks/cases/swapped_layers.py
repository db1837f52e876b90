"""Each kind of layer after `accelerate`, against the same layer before it, run eagerly."""

import copy
import functools
import importlib.util
from collections.abc import Callable

import torch
from timm.models.vision_transformer import Attention
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import gazeops
from gazeops.benchmarks import originals
from gazeops.benchmarks.cases import Case, Shape, Workload


def _workload(layer: nn.Module, x: torch.Tensor) -> Workload:
    layer.to(x.device, x.dtype)
    if isinstance(layer, originals.CrissCross):
        nn.init.ones_(layer.gamma)
    original = copy.copy(layer)  # on the same parameters
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        original(x)
    gazeops.accelerate(layer, report=None)
    flops, parameters = 3 * counter.get_total_flops(), list(layer.parameters())
    return Workload([x], layer, {}, flops, 5 * x.numel(), parameters, {"original": original}, x.dim() == 4)


def _on_maps(
    make: Callable[[int], nn.Module], shape: Shape, device: torch.device, dtype: torch.dtype
) -> Workload:
    return _workload(make(shape[1]), torch.randn(shape, device=device, dtype=dtype))


def _vit(shape: Shape, device: torch.device, dtype: torch.dtype) -> Workload:
    b, heads, n, d = shape
    x = torch.randn(b, n, heads * d, device=device, dtype=dtype)
    return _workload(Attention(heads * d, heads, qkv_bias=True), x)


CRISS_CROSS: list[Shape] = [(16, 64, 112, 112), (16, 64, 56, 56), (2, 512, 97, 97), (16, 512, 14, 14)]
STRIPS: list[Shape] = [(16, 64, 112, 112), (16, 128, 56, 56), (16, 256, 28, 28), (16, 512, 14, 14)]
ON_MAPS: dict[str, Callable[[int], nn.Module]] = {
    "criss_cross": originals.CrissCross,
    "spblock": originals.SPBlock,
    "coord_att": originals.CoordAtt,
    "ema": originals.EMA,
    "ela": originals.ELA,
}
if importlib.util.find_spec("timm.layers.coord_attn"):  # older timm has none of these
    from timm.layers import coord_attn

    ON_MAPS |= {
        "timm_coord": coord_attn.CoordAttn,
        "timm_simple_coord": coord_attn.SimpleCoordAttn,
        "timm_efficient_local": coord_attn.EfficientLocalAttn,
        "timm_strip": coord_attn.StripAttn,
    }

CASES = [
    Case(
        f"accelerate_{name}",
        "B, C, H, W",
        CRISS_CROSS if name == "criss_cross" else STRIPS,
        functools.partial(_on_maps, make),
        cpu_target=2,
        gpu_target=2,
    )
    for name, make in ON_MAPS.items()
] + [
    Case("accelerate_vit", "B, heads, N, D", [(256, 6, 197, 64), (1, 6, 197, 64)], _vit, 1, 1, cpu_divisor=16)
]
