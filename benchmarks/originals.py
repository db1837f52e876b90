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


class EMA(nn.Module):
    """Efficient multi-scale attention (Ouyang and others, ICASSP 2023), as the YOLO forks have it."""

    def __init__(self, channels: int, groups: int = 8) -> None:
        super().__init__()
        self.groups, width = groups, channels // groups
        self.pool_h, self.pool_w = nn.AdaptiveAvgPool2d((None, 1)), nn.AdaptiveAvgPool2d((1, None))
        self.agp, self.softmax, self.gn = nn.AdaptiveAvgPool2d(1), nn.Softmax(-1), nn.GroupNorm(width, width)
        self.conv1x1, self.conv3x3 = nn.Conv2d(width, width, 1), nn.Conv2d(width, width, 3, padding=1)

    def across(self, chooser: Tensor, chosen: Tensor) -> Tensor:
        return self.softmax(self.agp(chooser).flatten(1).unsqueeze(1)) @ chosen.flatten(2)

    def forward(self, x: Tensor) -> Tensor:
        b, _, h, w = x.shape
        groups = x.reshape(b * self.groups, -1, h, w)
        strips = self.conv1x1(torch.cat([self.pool_h(groups), self.pool_w(groups).mT], 2))
        rows, cols = strips.split([h, w], 2)
        gated, local = self.gn(groups * rows.sigmoid() * cols.mT.sigmoid()), self.conv3x3(groups)
        weights = self.across(gated, local) + self.across(local, gated)
        return (groups * weights.view(-1, 1, h, w).sigmoid()).reshape(x.shape)


class ELA(nn.Module):
    """Efficient local attention (Xu and Wan, 2024), likewise."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv1d(channels, channels, 7, padding=3, groups=channels, bias=False)
        self.gn, self.sigmoid = nn.GroupNorm(8, channels), nn.Sigmoid()

    def forward(self, x: Tensor) -> Tensor:
        b, c, h, w = x.shape
        rows = self.sigmoid(self.gn(self.conv(x.mean(3, keepdim=True).view(b, c, h))))
        cols = self.sigmoid(self.gn(self.conv(x.mean(2, keepdim=True).view(b, c, w))))
        return x * rows.view(b, c, h, 1) * cols.view(b, c, 1, w)


def conv_norm(ins: int, outs: int, kernel: tuple[int, int], relu: bool = True) -> nn.Sequential:
    conv = nn.Conv2d(ins, outs, kernel, padding=(kernel[0] // 2, kernel[1] // 2), bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outs), *[nn.ReLU(inplace=True)] * relu)


class StripPooling(nn.Module):
    """SPNet's mixed pooling module: a pyramid for what is near, and strips for what is far."""

    def __init__(self, channels: int, pyramid: tuple[int, int] = (20, 12)) -> None:
        super().__init__()
        inner = channels // 4
        self.near, self.far = conv_norm(channels, inner, (1, 1)), conv_norm(channels, inner, (1, 1))
        sizes = (*pyramid, (1, None), (None, 1))
        self.pools = nn.ModuleList(nn.AdaptiveAvgPool2d(size) for size in sizes)
        kernels = (3, 3), (3, 3), (1, 3), (3, 1)
        self.pooled = nn.ModuleList(conv_norm(inner, inner, kernel, False) for kernel in kernels)
        self.full = conv_norm(inner, inner, (3, 3), False)
        self.near_out, self.far_out = conv_norm(inner, inner, (3, 3)), conv_norm(inner, inner, (3, 3))
        self.join = conv_norm(2 * inner, channels, (1, 1), False)
        self.upsampling = {"mode": "bilinear", "align_corners": True}

    def forward(self, x: Tensor) -> Tensor:
        near, far = self.near(x), self.far(x)
        coarse, coarser, cols, rows = (
            F.interpolate(layer(pool(source)), x.shape[2:], **self.upsampling)  # type: ignore[arg-type]
            for source, pool, layer in zip((near, near, far, far), self.pools, self.pooled, strict=True)
        )
        near, far = (
            self.near_out(F.relu_(self.full(near) + coarse + coarser)),
            self.far_out(F.relu_(rows + cols)),
        )
        return F.relu_(x + self.join(torch.cat([near, far], 1)))
