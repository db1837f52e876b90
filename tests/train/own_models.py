"""Networks as a user would write them."""

import torch
from torch import nn


class Net(nn.Module):
    """With what real models have: `view`, dropout, a lazy layer, tied and unused weights, a mask of -inf."""

    def __init__(self, width=4):
        super().__init__()
        self.trunk = nn.Sequential(nn.Conv2d(3, width, 4, 4), nn.BatchNorm2d(width), nn.ReLU())
        self.drop, self.head = nn.Dropout(0.2), nn.LazyLinear(2)
        self.tied, self.unused = self.trunk[0], nn.Linear(1, 1)
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))

    def forward(self, x):
        return self.head(self.drop(self.trunk(x).view(x.size(0), -1)))


class WithEyes(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(5, 3)

    def forward(self, face, left, right):
        output = self.head(torch.cat([x.mean((2, 3)) for x in (face, left, right)], 1))
        return output[:, :2], output[:, 2]

    def loss(self, output, angles):
        return 100 + (output[0] - angles).square().mean() + output[1] @ angles[:, 0] / 100
