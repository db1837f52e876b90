"""A user's own networks."""

from torch import nn


def small(width=4, broken=False):
    if broken:
        raise ZeroDivisionError("a fault of the user's")
    return nn.Sequential(nn.Conv2d(3, width, 8, 8), nn.ReLU(), nn.Flatten(), nn.Linear(16 * width, 2))
