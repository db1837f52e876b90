"""A stand-in for L2CS-Net's own network and checkpoints, on torchvision's ResNet."""

import torch
import torchvision
from torch import nn


def original_l2cs(path, bins=90, trunk="resnet18", prefix=""):
    """Saves a checkpoint as L2CS-Net does; returns its function from normalised faces to degrees."""
    torch.manual_seed(0)
    net = getattr(torchvision.models, trunk)().eval()
    width = net.fc.in_features
    net.fc = nn.Identity()
    net.fc_yaw_gaze, net.fc_pitch_gaze = nn.Linear(width, bins), nn.Linear(width, bins)
    net.fc_finetune = nn.Linear(width + 3, 3)
    torch.save({prefix + key: value for key, value in net.state_dict().items()}, path)
    step = 4 if bins == 90 else 3

    def degrees(face):
        logits = torch.stack([head(net(face)) for head in (net.fc_yaw_gaze, net.fc_pitch_gaze)], 1)
        return logits.softmax(2) @ torch.arange(float(bins)) * step - bins * step / 2

    return degrees
