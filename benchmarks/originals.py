"""Layers that compute the way their authors' code does, with the same names: what `accelerate` meets."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class CrissCross(nn.Module):
    """CCNet's: rows and columns are copied out as batches of sequences for four batched products."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.query_conv = nn.Conv2d(channels, channels // 8, 1)
        self.key_conv = nn.Conv2d(channels, channels // 8, 1)
        self.value_conv = nn.Conv2d(channels, channels, 1)
        self.softmax = nn.Softmax(dim=3)
        self.gamma = nn.Parameter(torch.zeros(1))

    def attend(self, x: Tensor) -> Tensor:
        b, _, h, w = x.shape
        maps = self.query_conv(x), self.key_conv(x), self.value_conv(x)
        column_q, column_k, column_v = (m.permute(0, 3, 1, 2).contiguous().flatten(0, 1) for m in maps)
        row_q, row_k, row_v = (m.transpose(1, 2).contiguous().flatten(0, 1) for m in maps)
        centre = torch.full((h,), -torch.inf, device=x.device).diag()
        column = (column_q.mT @ column_k + centre.to(column_q.dtype)).view(b, w, h, h).transpose(1, 2)
        weights = self.softmax(torch.cat([column, (row_q.mT @ row_k).view(b, h, w, w)], 3))
        column = column_v @ weights[..., :h].transpose(1, 2).contiguous().flatten(0, 1).mT
        row = row_v @ weights[..., h:].contiguous().flatten(0, 1).mT
        return column.view(b, w, -1, h).permute(0, 2, 3, 1) + row.view(b, h, -1, w).transpose(1, 2)

    def forward(self, x: Tensor) -> Tensor:
        return self.gamma * self.attend(x) + x


class SPBlock(nn.Module):
    """SPNet's, which returns the gate for its caller to multiply by."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.pool1, self.pool2 = nn.AdaptiveAvgPool2d((None, 1)), nn.AdaptiveAvgPool2d((1, None))
        self.conv1 = nn.Conv2d(channels, channels, (3, 1), padding=(1, 0), bias=False)
        self.bn1 = nn.BatchNorm2d(channels)
        self.conv2 = nn.Conv2d(channels, channels, (1, 3), padding=(0, 1), bias=False)
        self.bn2 = nn.BatchNorm2d(channels)
        self.conv3 = nn.Conv2d(channels, channels, 1)
        self.relu = nn.ReLU()

    def forward(self, x: Tensor) -> Tensor:
        rows, cols = self.bn1(self.conv1(self.pool1(x))), self.bn2(self.conv2(self.pool2(x)))
        return self.conv3(self.relu(rows.expand_as(x) + cols.expand_as(x))).sigmoid()


class HardSwish(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * (F.relu6(x + 3) / 6)


class CoordAtt(nn.Module):
    """Coordinate attention."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden = max(channels // 32, 8)
        self.pool_h, self.pool_w = nn.AdaptiveAvgPool2d((None, 1)), nn.AdaptiveAvgPool2d((1, None))
        self.conv1, self.bn1, self.act = nn.Conv2d(channels, hidden, 1), nn.BatchNorm2d(hidden), HardSwish()
        self.conv_h, self.conv_w = nn.Conv2d(hidden, channels, 1), nn.Conv2d(hidden, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        strips = torch.cat([self.pool_h(x), self.pool_w(x).mT], 2)
        rows, cols = self.act(self.bn1(self.conv1(strips))).split(x.shape[2:], 2)
        return x * self.conv_w(cols.mT).sigmoid() * self.conv_h(rows).sigmoid()
