"""Strip pooling layers. The functions take any module with SPNet's children: conv1, bn1, conv2, bn2 and conv3."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gazeops.nn.plain import is_plain, is_plain_conv
from gazeops.ops.strips import gate_by_map, gate_by_spnet, gate_by_strips, strip_pool, strip_relu
from gazeops.ops.strips.branch import BRANCH
from gazeops.ops.strips.shapes import check_map, is_channels_last
from gazeops.ops.strips.spnet import SPNET_GATE
from gazeops.ops.tensors import autocast, autocast_dtype


def _can_fuse_branch(
    strip: Tensor, conv: Any, kernel: tuple[int, int], norm: Any, mix: Tensor | None
) -> bool:
    if not strip.is_cpu or BRANCH.why_reference(strip):
        return False
    if not (is_plain_conv(conv, kernel) and is_plain(norm, nn.BatchNorm2d)):
        return False
    weight, (batch, channels, length) = conv.weight, strip.shape
    return (
        conv.bias is None
        and norm.bias is not None
        and norm.track_running_stats
        and norm.momentum is not None
        and weight.dtype == norm.weight.dtype == torch.float32
        and (mix is None or (mix.dtype == torch.float32 and mix.shape[0] == mix.shape[1]))
        and channels == weight.shape[1]
        and channels % 16 == weight.shape[0] % 16 == 0
        and batch * length > 1
    )


def _branch(
    strip: Tensor, axis: int, conv: Any, norm: Any, mix: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """norm(conv(strip)), then the 1×1 convolution `mix` if given. `axis` is the one that pooling took away."""
    if not _can_fuse_branch(strip, conv, (3, 1) if axis == 3 else (1, 3), norm, mix):
        out = norm(conv(strip.unsqueeze(axis)))
        return (out if mix is None else F.conv2d(out, mix, bias)).squeeze(axis)
    running = norm.running_mean, norm.running_var
    given = (None, None) if norm.training else running
    inputs = *autocast(strip), conv.weight, norm.weight, norm.bias, *given, norm.eps, mix, bias
    out, mean, variance, _ = BRANCH.torch_op(*inputs)
    if norm.training:
        count = strip.shape[0] * strip.shape[2]
        running[0].lerp_(mean, norm.momentum)
        running[1].lerp_(variance * (count / (count - 1)), norm.momentum)
        norm.num_batches_tracked.add_(1)
    return out


def _branches(block: Any, rows: Tensor, cols: Tensor) -> tuple[Tensor, Tensor]:
    return _branch(rows, 3, block.conv1, block.bn1), _branch(cols, 2, block.conv2, block.bn2)


def _can_fuse_conv3(x: Tensor, conv: Any) -> bool:
    return (
        x.is_cpu
        and not SPNET_GATE.why_reference(x)
        and is_plain_conv(conv, (1, 1))
        and conv.bias is not None
        and x.dtype == conv.weight.dtype == torch.float32
        and autocast_dtype(x) is None
        and conv.in_channels == conv.out_channels <= 1024  # each thread keeps a sum of the weight's size
        and conv.in_channels % 16 == 0
        and x.shape[0] > 0
    )


def spnet_gate(x: Tensor, block: Any) -> Tensor:
    """The gate alone, with the ReLU, as SPNet's `SPBlock` returns it."""
    rows, cols = _branches(block, *strip_pool(x))
    conv3, channels_last = block.conv3, is_channels_last(x)
    if _can_fuse_conv3(x, conv3):
        return SPNET_GATE(rows, cols, conv3.weight, conv3.bias, channels_last)
    return conv3(strip_relu(rows, cols, channels_last)).sigmoid()


def strip_pool_gate(x: Tensor, block: Any, relu: bool) -> Tensor:
    """x times its gate."""
    check_map("x", x)
    conv3 = block.conv3
    if relu and _can_fuse_conv3(x, conv3):
        return gate_by_spnet(x, lambda rows, cols: _branches(block, rows, cols), conv3.weight, conv3.bias)

    def logits(rows: Tensor, cols: Tensor) -> Tensor:
        rows, cols = _branches(block, rows, cols)
        if relu:
            return conv3(strip_relu(rows, cols, is_channels_last(x)))
        return conv3(rows[..., None] + cols[..., None, :])

    # With no ReLU before it, conv3 can act on the two strips in place of their sum, the map.
    def separate_logits(rows: Tensor, cols: Tensor) -> tuple[Tensor, Tensor]:
        return (
            _branch(rows, 3, block.conv1, block.bn1, conv3.weight, conv3.bias),
            _branch(cols, 2, block.conv2, block.bn2, conv3.weight),
        )

    if relu or not is_plain_conv(conv3, (1, 1)):
        return gate_by_map(x, logits)
    return gate_by_strips(x, separate_logits)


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
        return strip_pool_gate(x, self, self.relu)
