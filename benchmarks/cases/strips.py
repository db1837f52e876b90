"""The layers that pool strips and gate by them, in training mode.

The weights of the 3-tap convolutions have a memory format too, so they are passed as inputs.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import gazeops
from gazeops.benchmarks.cases import Case, Function, Shape, Workload
from gazeops.nn.strips import spnet_gate

SHAPES: list[Shape] = [(16, 64, 112, 112), (16, 128, 56, 56), (16, 256, 28, 28), (16, 512, 14, 14)]


def _published_pooling(x: Tensor) -> tuple[Tensor, Tensor]:
    return F.adaptive_avg_pool2d(x, (x.shape[2], 1)), F.adaptive_avg_pool2d(x, (1, x.shape[3]))


def _branches(
    layer: Any, pooled: tuple[Tensor, Tensor], weights: tuple[Tensor, ...]
) -> tuple[Tensor, Tensor]:
    rows = layer.bn1(F.conv2d(pooled[0], weights[0], padding=(1, 0)))
    return rows, layer.bn2(F.conv2d(pooled[1], weights[1], padding=(0, 1)))


def _paper(layer: Any, x: Tensor, *weights: Tensor) -> Tensor:
    rows, cols = _branches(layer, _published_pooling(x), weights)
    return x * layer.conv3(rows + cols).sigmoid()


def _separable(layer: Any, x: Tensor, *weights: Tensor) -> Tensor:
    rows, cols = _branches(layer, (x.mean(3, keepdim=True), x.mean(2, keepdim=True)), weights)
    return x * (layer.conv3(rows) + F.conv2d(cols, layer.conv3.weight)).sigmoid()


def _spblock(layer: Any, x: Tensor, *weights: Tensor) -> Tensor:
    rows, cols = _branches(layer, _published_pooling(x), weights)
    return layer.conv3((rows + cols).relu()).sigmoid()


def _coordatt(layer: Any, x: Tensor) -> Tensor:
    rows, cols = _published_pooling(x)
    rows, cols = layer.act(layer.bn1(layer.conv1(torch.cat([rows, cols.mT], 2)))).split(x.shape[2:], 2)
    return x * layer.conv_w(cols.mT).sigmoid() * layer.conv_h(rows).sigmoid()


def _strip_workload(
    call: Callable[[Tensor, Any], Tensor], layer: Any, x: Tensor, peers: dict[str, Function], passes: int
) -> Workload:
    def ours(x: Tensor, row_weight: Tensor, col_weight: Tensor) -> Tensor:
        layer.conv1._parameters["weight"], layer.conv2._parameters["weight"] = row_weight, col_weight
        return call(x, layer)

    layer.to(x)
    layer.conv3.reset_parameters()
    b, c, h, w = x.shape
    mixed = h * w if layer.relu else h + w  # positions that conv3 acts on
    return Workload(
        [x, layer.conv1.weight, layer.conv2.weight],
        ours,
        {name: functools.partial(peer, layer) for name, peer in peers.items()},
        flops=6 * b * c * c * (3 * (h + w) + mixed),
        elements=passes * x.numel() + 3 * 7 * c * c,
        parameters=[p for child in (layer.bn1, layer.bn2, layer.conv3) for p in child.parameters()],
    )


def _gate(shape: Shape, device: torch.device, dtype: torch.dtype) -> Workload:
    x, layer = torch.randn(shape, device=device, dtype=dtype), gazeops.nn.StripPoolGate(shape[1])
    return _strip_workload(lambda x, m: m(x), layer, x, {"paper": _paper, "separable": _separable}, passes=7)


def _relu_gate(shape: Shape, device: torch.device, dtype: torch.dtype) -> Workload:
    x, layer = torch.randn(shape, device=device, dtype=dtype), gazeops.nn.StripPoolGate(shape[1], relu=True)
    peers: dict[str, Function] = {"SPNet": lambda m, x, *weights: x * _spblock(m, x, *weights)}
    return _against_eager(_strip_workload(lambda x, m: m(x), layer, x, peers, passes=7))


def _gate_alone(shape: Shape, device: torch.device, dtype: torch.dtype) -> Workload:
    x, layer = torch.randn(shape, device=device, dtype=dtype), gazeops.nn.StripPoolGate(shape[1], relu=True)
    return _against_eager(_strip_workload(spnet_gate, layer, x, {"SPBlock": _spblock}, passes=4))


def _coord_attention(shape: Shape, device: torch.device, dtype: torch.dtype) -> Workload:
    x = torch.randn(shape, device=device, dtype=dtype)
    layer = gazeops.nn.CoordAttention(shape[1]).to(x)
    flops = 12 * shape[0] * (shape[2] + shape[3]) * layer.conv1.weight.numel()
    peers: dict[str, Function] = {"CoordAtt": functools.partial(_coordatt, layer)}
    return _against_eager(Workload([x], layer, peers, flops, 7 * x.numel(), list(layer.parameters())))


def _against_eager(workload: Workload) -> Workload:
    """These stand in for other people's layers, so the peer is that layer as they run it."""
    workload.peers, workload.eager_peers = {}, workload.peers
    return workload


CASES = [
    Case(name, "B, C, H, W", SHAPES, build, cpu_target=2, gpu_target=2)
    for name, build in {
        "strip_gate_layer": _gate,
        "strip_gate_relu": _relu_gate,
        "spnet_gate": _gate_alone,
        "coord_attention": _coord_attention,
    }.items()
]
