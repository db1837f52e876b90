"""Channel and spatial attention: pool a map, then gate it."""

import torch
from torch import Tensor, nn

from gazeops.models.layers import channel_mean, pixel_mean
from gazeops.nn.plain import is_plain_conv
from gazeops.ops.spatial_attention import spatial_attention


class ChannelAttention(nn.Module):
    """Squeeze and excitation: each channel is scaled by a function of all channels' means."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden = max(channels // 16, 8)
        self.fc1 = nn.Linear(channels, hidden)
        self.fc2 = nn.Linear(hidden, channels)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.fc2(self.fc1(pixel_mean(x)).relu()).sigmoid()[..., None, None]


class SpatialAttention(nn.Module):
    """CBAM's: each pixel is scaled by a 7×7 convolution of the mean and maximum over channels."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(2, 1, 7, padding=3)

    def forward(self, x: Tensor) -> Tensor:
        if is_plain_conv(self.conv, (7, 7)) and self.conv.bias is not None:
            return spatial_attention(x, self.conv.weight, self.conv.bias)
        return x * self.conv(torch.cat([channel_mean(x), x.amax(1, keepdim=True)], 1)).sigmoid()
