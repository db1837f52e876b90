"""Channel and spatial attention: pool a map, then gate it."""

import torch
from torch import Tensor, nn

from gazeops.models.layers import channel_mean, pixel_mean
from gazeops.nn.plain import is_plain_conv
from gazeops.ops.spatial_attention import spatial_attention
from gazeops.ops.strips import gate_by_strips
from gazeops.ops.strips.pool import POOL
from gazeops.ops.strips.shapes import is_channels_last


class ChannelAttention(nn.Module):
    """Squeeze and excitation: each channel is scaled by a function of all channels' means."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden = max(channels // 16, 8)
        self.fc1 = nn.Linear(channels, hidden)
        self.fc2 = nn.Linear(hidden, channels)

    def factors(self, means: Tensor) -> Tensor:
        return self.fc2(self.fc1(means).relu()).sigmoid()

    def forward(self, x: Tensor) -> Tensor:
        # Only eager PyTorch's backward wastes passes, and only on a large map do they outweigh more Python.
        eager_training = x.requires_grad and torch.is_grad_enabled() and not torch.compiler.is_compiling()
        if not (eager_training and x.numel() >= 2**21 and is_channels_last(x) and POOL.takes(x)):
            return x * self.factors(pixel_mean(x))[..., None, None]

        # It is a product gate whose rows are all alike, and whose columns are 1.
        def strips(rows: Tensor, cols: Tensor) -> tuple[Tensor, Tensor]:
            return self.factors(rows.mean(2))[..., None].expand_as(rows), torch.ones_like(cols)

        return gate_by_strips(x, strips, product=True)


class SpatialAttention(nn.Module):
    """CBAM's: each pixel is scaled by a 7×7 convolution of the mean and maximum over channels."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(2, 1, 7, padding=3)

    def forward(self, x: Tensor) -> Tensor:
        if is_plain_conv(self.conv, (7, 7)) and self.conv.bias is not None:
            return spatial_attention(x, self.conv.weight, self.conv.bias)
        return x * self.conv(torch.cat([channel_mean(x), x.amax(1, keepdim=True)], 1)).sigmoid()
