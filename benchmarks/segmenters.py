"""CCNet and SPNet in plain PyTorch, from their papers: a dilated ResNet-50 with a head."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gazeops.benchmarks.originals import CrissCross, SPBlock, StripPooling, conv_norm


class Bottleneck(nn.Module):
    def __init__(self, ins: int, width: int, stride: int, dilation: int, strips: bool) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(ins, width, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, stride, dilation, dilation, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.spm = SPBlock(width) if strips else None
        self.conv3, self.bn3 = nn.Conv2d(width, 4 * width, 1, bias=False), nn.BatchNorm2d(4 * width)
        self.relu = nn.ReLU(inplace=True)
        self.downsample = None
        if ins != 4 * width:
            self.downsample = nn.Sequential(
                nn.Conv2d(ins, 4 * width, 1, stride, bias=False), nn.BatchNorm2d(4 * width)
            )

    def forward(self, x: Tensor) -> Tensor:
        out = self.relu(self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x))))))
        if self.spm is not None:
            out = out * self.spm(out)
        out = self.bn3(self.conv3(out))
        out += x if self.downsample is None else self.downsample(x)
        return self.relu(out)


def _trunk(strips: bool) -> nn.Sequential:
    """With a stem of three convolutions and an output stride of 8. SPNet gates the ends of its stages."""
    stem = nn.Conv2d(3, 64, 3, 2, 1, bias=False), nn.BatchNorm2d(64), nn.ReLU(inplace=True)
    layers = [*stem, *conv_norm(64, 64, (3, 3)), *conv_norm(64, 128, (3, 3)), nn.MaxPool2d(3, 2, 1)]
    ins = 128
    for width, depth, stride, dilation in ((64, 3, 1, 1), (128, 4, 2, 1), (256, 6, 1, 2), (512, 3, 1, 4)):
        stage = nn.Sequential()
        for i in range(depth):
            gated = strips and (i == depth - 1 or width == 512)
            stage.append(Bottleneck(ins, width, 1 if i else stride, dilation, gated))
            ins = 4 * width
        layers.append(stage)
    return nn.Sequential(*layers)


class CCNet(nn.Module):
    def __init__(self, classes: int = 19) -> None:
        super().__init__()
        self.trunk = _trunk(strips=False)
        self.before, self.attention, self.after = (
            conv_norm(2048, 512, (3, 3)),
            CrissCross(512),
            conv_norm(512, 512, (3, 3)),
        )
        self.classify = nn.Sequential(
            *conv_norm(2560, 512, (3, 3)), nn.Dropout2d(0.1), nn.Conv2d(512, classes, 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.trunk(x)
        context = self.after(self.attention(self.attention(self.before(x))))
        return self.classify(torch.cat([x, context], 1))


class SPNet(nn.Module):
    def __init__(self, classes: int = 19) -> None:
        super().__init__()
        self.trunk = _trunk(strips=True)
        self.narrow, self.pooling = (
            conv_norm(2048, 1024, (1, 1)),
            nn.Sequential(StripPooling(1024), StripPooling(1024)),
        )
        self.classify = nn.Sequential(
            *conv_norm(1024, 512, (3, 3)), nn.Dropout2d(0.1), nn.Conv2d(512, classes, 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        scores = self.classify(self.pooling(self.narrow(self.trunk(x))))
        return F.interpolate(scores, x.shape[2:], mode="bilinear", align_corners=True)
