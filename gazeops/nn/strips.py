"""Strip pooling layers. The functions take any module with SPNet's children: conv1 to conv3, bn1 and bn2.

On the CPU, kernels stand in for children that are plain float32 modules. Otherwise the children are called.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gazeops.nn.plain import is_plain, is_plain_conv
from gazeops.ops.strips import gate_by_map, gate_by_spnet, gate_by_strips, strip_pool, strip_relu
from gazeops.ops.strips.branches import BRANCHES, LAYER
from gazeops.ops.strips.shapes import check_map, is_channels_last
from gazeops.ops.strips.spnet import SPNET_GATE
from gazeops.ops.tensors import autocast, autocast_dtype


def _fits_kernels(conv: Any, kernel: tuple[int, int], bias: bool) -> bool:
    return (
        is_plain_conv(conv, kernel)
        and (conv.bias is not None) == bias
        and conv.weight.dtype == torch.float32
        and conv.in_channels % 16 == conv.out_channels % 16 == 0
    )


def _is_ordinary(norm: Any) -> bool:
    return (
        is_plain(norm, nn.BatchNorm2d)
        and norm.track_running_stats
        and norm.momentum is not None
        and norm.bias is not None
        and norm.bias.dtype == torch.float32
    )


def _can_fuse_branches(x: Tensor, block: Any) -> bool:
    bn1, bn2 = block.bn1, block.bn2
    return (
        x.is_cpu
        and BRANCHES.takes(x)
        and _fits_kernels(block.conv1, (3, 1), bias=False)
        and _fits_kernels(block.conv2, (1, 3), bias=False)
        and _is_ordinary(bn1)
        and _is_ordinary(bn2)
        and (bn1.training, bn1.eps) == (bn2.training, bn2.eps)
        and x.shape[1] == block.conv1.in_channels  # or the convolution says what is wrong
        and x.shape[0] * x.shape[2] > 1
        and x.shape[0] * x.shape[3] > 1
    )


def _run_fused(op: Any, block: Any, inputs: list[Tensor], extra: tuple[Tensor, ...] = ()) -> Any:
    """Call an op of branches.py with the block's parameters, and keep the norms' running statistics."""
    bn1, bn2 = block.bn1, block.bn2
    parameters = block.conv1.weight, bn1.weight, bn1.bias, block.conv2.weight, bn2.weight, bn2.bias
    running = [bn1.running_mean, bn1.running_var, bn2.running_mean, bn2.running_var]
    outputs = op.torch_op(
        *inputs, *parameters, *extra, None if bn1.training else torch.stack(running), bn1.eps
    )
    if bn1.training:
        momenta = [bn1.momentum, bn1.momentum, bn2.momentum, bn2.momentum]
        for average, value, momentum in zip(running, outputs[op.results].unbind(), momenta, strict=True):
            average.lerp_(value, momentum)
        torch._foreach_add_([bn1.num_batches_tracked, bn2.num_batches_tracked], 1)
    return outputs[: op.results]


def _called_branches(block: Any, rows: Tensor, cols: Tensor) -> tuple[Tensor, Tensor]:
    return block.bn1(block.conv1(rows.unsqueeze(3))), block.bn2(block.conv2(cols.unsqueeze(2)))


def _branches(x: Tensor, block: Any, rows: Tensor, cols: Tensor) -> tuple[Tensor, Tensor]:
    if _can_fuse_branches(x, block):
        return _run_fused(BRANCHES, block, autocast(rows, cols))
    rows, cols = _called_branches(block, rows, cols)
    return rows.squeeze(3), cols.squeeze(2)


def _can_fuse_relu(x: Tensor, conv3: Any) -> bool:
    return (
        x.is_cpu
        and SPNET_GATE.takes(x)
        and _fits_kernels(conv3, (1, 1), bias=True)
        and conv3.in_channels == conv3.out_channels <= 1024  # each thread keeps a sum of the weight's size
        and x.dtype == torch.float32
        and autocast_dtype(x) is None
        and x.shape[0] > 0
    )


def spnet_gate(x: Tensor, block: Any) -> Tensor:
    """The gate alone, with the ReLU, as SPNet's `SPBlock` returns it."""
    rows, cols = _branches(x, block, *strip_pool(x))
    conv3, channels_last = block.conv3, is_channels_last(x)
    if _can_fuse_relu(x, conv3):
        return SPNET_GATE(rows, cols, conv3.weight, conv3.bias, channels_last)
    return conv3(strip_relu(rows, cols, channels_last)).sigmoid()


def _relu_form(x: Tensor, block: Any) -> Tensor:
    conv3 = block.conv3

    def strips(rows: Tensor, cols: Tensor) -> tuple[Tensor, Tensor]:
        return _branches(x, block, rows, cols)

    if _can_fuse_relu(x, conv3):
        return gate_by_spnet(x, strips, conv3.weight, conv3.bias)
    return gate_by_map(x, lambda rows, cols: conv3(strip_relu(*strips(rows, cols), is_channels_last(x))))


def _linear_form(x: Tensor, block: Any) -> Tensor:
    conv3 = block.conv3
    if _can_fuse_branches(x, block) and _fits_kernels(conv3, (1, 1), bias=True):
        return _run_fused(LAYER, block, [x], (conv3.weight, conv3.bias))[0]
    if not is_plain_conv(conv3, (1, 1)):
        return gate_by_map(x, lambda rows, cols: conv3(torch.add(*_called_branches(block, rows, cols))))

    # With no ReLU before it, conv3 can act on the two strips in place of their sum, the map.
    def logits(rows: Tensor, cols: Tensor) -> tuple[Tensor, Tensor]:
        rows, cols = _called_branches(block, rows, cols)
        return conv3(rows).squeeze(3), F.conv2d(cols, conv3.weight).squeeze(2)

    return gate_by_strips(x, logits)


class StripPoolGate(nn.Module):
    """`x * sigmoid(conv3(bn1(conv1(row means)) + bn2(conv2(column means))))`, starting near the identity.

    `relu=True` puts a ReLU before `conv3`, as SPNet does.
    """

    def __init__(self, channels: int, relu: bool = False) -> None:
        super().__init__()
        self.relu = relu
        self.conv1 = nn.Conv2d(channels, channels, (3, 1), padding=(1, 0), bias=False)
        self.bn1 = nn.BatchNorm2d(channels)
        self.conv2 = nn.Conv2d(channels, channels, (1, 3), padding=(0, 1), bias=False)
        self.bn2 = nn.BatchNorm2d(channels)
        self.conv3 = nn.Conv2d(channels, channels, 1)
        # The gate starts near sigmoid(3) = 0.95 everywhere, so that a pretrained trunk's features survive.
        nn.init.normal_(self.conv3.weight, std=0.1 * channels**-0.5)
        nn.init.constant_(self.conv3.bias, 3.0)  # type: ignore[arg-type]

    def forward(self, x: Tensor) -> Tensor:
        check_map("x", x)
        return _relu_form(x, self) if self.relu else _linear_form(x, self)
