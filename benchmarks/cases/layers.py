"""The layers around the attentions, as the models run them, against PyTorch's own."""

import torch
from torch import Tensor, nn

from gazeops.benchmarks.cases import Case, Shape, Workload
from gazeops.nn.trunk import convolve, norm_act


def _norm_act(shape: Shape, device: torch.device, dtype: torch.dtype) -> Workload:
    norm = nn.BatchNorm2d(shape[1], device=device)
    inputs = [torch.randn(shape, device=device, dtype=dtype) for _ in range(2)]
    peers = {"PyTorch": lambda x, residual: norm(x).add_(residual).relu_()}
    size = inputs[0].numel()
    return Workload(
        inputs, lambda x, residual: norm_act(norm, x, residual), peers, 0, 7 * size, [*norm.parameters()]
    )


def _convolution(shape: Shape, device: torch.device, dtype: torch.dtype) -> Workload:
    conv = nn.Conv2d(shape[1], shape[1], 3, padding=1, bias=False, device=device)
    conv.to(memory_format=torch.channels_last)
    mixed = torch.autocast(device.type, dtype, enabled=dtype != torch.float32)

    def ours(x: Tensor) -> Tensor:
        with mixed:
            return convolve(conv, x)

    def plain(x: Tensor) -> Tensor:
        return nn.functional.conv2d(x, conv.weight.to(dtype), padding=1)

    x = torch.randn(shape, device=device, dtype=dtype)
    # Winograd's method takes this many products for each pixel and pair of channels, so that is the floor.
    products = 3 if dtype == torch.float32 else 4
    return Workload(
        [x], ours, {"PyTorch": plain}, 6 * products * x.numel() * shape[1], 5 * x.numel(), [conv.weight]
    )


CASES = [
    Case("norm_act", "B, C, H, W", [(16, 256, 56, 56), (16, 1024, 28, 28)], _norm_act, 1, 1),
    Case("convolution_3x3", "B, C, H, W", [(16, 128, 28, 28), (16, 512, 14, 14)], _convolution, 1, 1),
]
