"""Layers that gate a map by the means of its rows and columns."""

import torch.nn.functional as F
from torch import Tensor, nn

from gazeops.ops.strips import strip_gate, strip_pool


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
        rows, cols = strip_pool(x)
        rows, cols = self.bn1(self.conv1(rows[..., None])), self.bn2(self.conv2(cols[..., None, :]))
        if self.relu:
            return x * self.conv3((rows + cols).relu()).sigmoid()
        return strip_gate(x, self.conv3(rows).squeeze(3), F.conv2d(cols, self.conv3.weight).squeeze(2))
