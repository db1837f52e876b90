"""Strip pooling layers. The functions take any module with SPNet's children: conv1, bn1, conv2, bn2 and conv3."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as every_module

from gazeops.ops.strips import gate_by_map, gate_by_strips, strip_pool, strip_relu
from gazeops.ops.strips.branch import BRANCH
from gazeops.ops.strips.shapes import is_channels_last
from gazeops.ops.tensors import autocast


def _is_plain(module: Any, kind: type) -> bool:
    """Whether computing with the module's parameters does all that calling it would."""
    return type(module) is kind and not (
        "forward" in module.__dict__
        or module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )


def _is_plain_conv(conv: Any, kernel: tuple[int, int]) -> bool:
    return (
        _is_plain(conv, nn.Conv2d)
        and (conv.kernel_size, conv.padding) == (kernel, (kernel[0] // 2, kernel[1] // 2))
        and (conv.stride, conv.dilation, conv.groups, conv.padding_mode) == ((1, 1), (1, 1), 1, "zeros")
    )


def _can_fuse(strip: Tensor, conv: Any, kernel: tuple[int, int], norm: Any, mix: Tensor | None) -> bool:
    if not (strip.is_cpu and _is_plain_conv(conv, kernel) and _is_plain(norm, nn.BatchNorm2d)):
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
        and not BRANCH.why_reference(strip)
    )


def _branch(
    strip: Tensor, axis: int, conv: Any, norm: Any, mix: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """norm(conv(strip)), then the 1×1 convolution `mix` if given. `axis` is the one that pooling took away."""
    if not _can_fuse(strip, conv, (3, 1) if axis == 3 else (1, 3), norm, mix):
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


def spnet_gate(x: Tensor, block: Any) -> Tensor:
    """The gate alone, with the ReLU, as SPNet's `SPBlock` returns it."""
    return block.conv3(strip_relu(*_branches(block, *strip_pool(x)), is_channels_last(x))).sigmoid()


def strip_pool_gate(x: Tensor, block: Any, relu: bool) -> Tensor:
    """x times its gate."""
    conv3 = block.conv3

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

    if relu or not _is_plain_conv(conv3, (1, 1)):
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
