"""Strip pooling layers. The functions take `StripParts`, or any module with children of those names.

Kernels stand in for children that are plain modules. Otherwise the children are called.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gazeops.nn.plain import is_plain, is_plain_conv
from gazeops.ops.norm.running import kernels_can_track
from gazeops.ops.strips import branches, gate_by_map, gate_by_strips, strip_pool, strip_relu
from gazeops.ops.strips.op import gate_by_spnet
from gazeops.ops.strips.spnet import SPNET_GATE
from gazeops.ops.tensors import autocast, autocast_dtype, check_map, is_channels_last
from gazeops.select import rules


class StripParts(NamedTuple):
    conv1: Any
    bn1: Any
    conv2: Any
    bn2: Any
    conv3: Any


def _parameter_dtype(x: Tensor, conv: Any) -> torch.dtype:
    """The dtype that the kernels need of all parameters. A GPU's also take a layer that was cast to x's."""
    cast = branches.on_gpu(x) and is_plain(conv, nn.Conv2d) and conv.weight.dtype == x.dtype
    return x.dtype if cast and autocast_dtype(x) in (None, x.dtype) else torch.float32


def _fits_kernels(conv: Any, kernel: tuple[int, int], bias: bool, dtype: torch.dtype) -> bool:
    return (
        is_plain_conv(conv, kernel)
        and (conv.bias is not None) == bias
        and conv.weight.dtype == dtype
        and conv.in_channels % 16 == conv.out_channels % 16 == 0
    )


def _is_ordinary(norm: Any, dtype: torch.dtype) -> bool:
    return (
        is_plain(norm, nn.BatchNorm2d)
        and kernels_can_track(norm, dtype)
        and norm.bias is not None
        and norm.bias.dtype == dtype
    )


def _can_fuse_branches(x: Tensor, block: Any) -> bool:
    conv1, bn1, conv2, bn2 = block.conv1, block.bn1, block.conv2, block.bn2
    dtype = _parameter_dtype(x, conv1)
    return (
        _fits_kernels(conv1, (3, 1), bias=False, dtype=dtype)
        and _fits_kernels(conv2, (1, 3), bias=False, dtype=dtype)
        and conv1.weight.is_contiguous() == conv2.weight.is_contiguous()
        and _is_ordinary(bn1, dtype)
        and _is_ordinary(bn2, dtype)
        and (bn1.training, bn1.eps) == (bn2.training, bn2.eps)
        and bn1.running_mean is not bn2.running_mean  # the branches update theirs at the same time
        and x.shape[1] == conv1.in_channels  # or the convolution says what is wrong
    )


def _branch(conv: Any, norm: Any) -> tuple[Any, ...]:
    """The fields of a `Branch`."""
    running = norm.running_mean, norm.running_var, norm.num_batches_tracked
    return conv.weight, norm.weight, norm.bias, *running, norm.momentum


def _fused(op: Any, block: Any, inputs: Sequence[Tensor], *mix: Tensor) -> Any:
    """The results of an op of branches.py on the block's parameters; None if its kernels are not to run."""
    both = *_branch(block.conv1, block.bn1), *_branch(block.conv2, block.bn2)
    arguments = *inputs, *both, *mix, block.bn1.eps
    return op.run_kernel(*arguments) if op.takes(*arguments) else None


def _whole_layer(x: Tensor, block: Any, live: Any, frozen: Any) -> Tensor | None:
    conv3, dtype = block.conv3, _parameter_dtype(x, block.conv1)
    if not (_can_fuse_branches(x, block) and _fits_kernels(conv3, (1, 1), bias=True, dtype=dtype)):
        return None
    return _fused(live if block.bn1.training else frozen, block, [x], conv3.weight, conv3.bias)


def _called_branches(block: Any, rows: Tensor, cols: Tensor) -> tuple[Tensor, Tensor]:
    return block.bn1(block.conv1(rows.unsqueeze(3))), block.bn2(block.conv2(cols.unsqueeze(2)))


def _branches(x: Tensor, block: Any, rows: Tensor, cols: Tensor) -> tuple[Tensor, Tensor]:
    if _can_fuse_branches(x, block):
        op = branches.BRANCHES if block.bn1.training else branches.FROZEN_BRANCHES
        if (strips := _fused(op, block, autocast(rows, cols))) is not None:
            return strips
    rows, cols = _called_branches(block, rows, cols)
    return rows.squeeze(3), cols.squeeze(2)


def _can_fuse_relu(x: Tensor, conv3: Any) -> bool:
    return (
        x.is_cpu
        and not SPNET_GATE.why_unavailable(x)
        and _fits_kernels(conv3, (1, 1), bias=True, dtype=torch.float32)
        and conv3.in_channels == conv3.out_channels
        and rules.fused_relu_gate(conv3.in_channels)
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


def relu_gated(x: Tensor, block: Any) -> Tensor:
    """x times `spnet_gate`."""
    if (out := _whole_layer(x, block, branches.RELU_LAYER, branches.FROZEN_RELU_LAYER)) is not None:
        return out
    conv3 = block.conv3

    def strips(rows: Tensor, cols: Tensor) -> tuple[Tensor, Tensor]:
        return _branches(x, block, rows, cols)

    if _can_fuse_relu(x, conv3):
        return gate_by_spnet(x, strips, conv3.weight, conv3.bias)
    return gate_by_map(x, lambda rows, cols: conv3(strip_relu(*strips(rows, cols), is_channels_last(x))))


def _linear_form(x: Tensor, block: Any) -> Tensor:
    conv3 = block.conv3
    if (out := _whole_layer(x, block, branches.LAYER, branches.FROZEN_LAYER)) is not None:
        return out
    if not is_plain_conv(conv3, (1, 1)):
        return gate_by_map(x, lambda rows, cols: conv3(torch.add(*_called_branches(block, rows, cols))))

    # With no ReLU before it, conv3 can act on the two strips in place of their sum, the map.
    def logits(rows: Tensor, cols: Tensor) -> tuple[Tensor, Tensor]:
        rows, cols = _called_branches(block, rows, cols)
        return conv3(rows).squeeze(3), F.conv2d(cols, conv3.weight).squeeze(2)

    return gate_by_strips(x, logits)


@torch.fx.wrap
def _gated(x: Tensor, relu: bool, *parts: nn.Module) -> Tensor:
    check_map("x", x)
    return (relu_gated if relu else _linear_form)(x, StripParts(*parts))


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
        return _gated(x, self.relu, self.conv1, self.bn1, self.conv2, self.bn2, self.conv3)
