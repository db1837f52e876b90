"""Small random models whose angles depend on every module, and pictures for them."""

import csv

import cv2
import numpy as np
import torch

from gazeops.models import Framing, create_model
from gazeops.train.data import portrait

TRUNK = {"trunk": "resnet10", "trunk_width": 8, "image_size": 32}
OPTIONS = {"l2cs": TRUNK, "spmcca": TRUNK, "cta": TRUNK | {"vit_width": 32, "vit_depth": 1}}


def tiny_model(name, crop_size=32, **framing):
    torch.manual_seed(0)
    model = create_model(name, False, **OPTIONS[name]).eval().requires_grad_(False)
    for parameter in model.parameters():  # gamma and some norms start at zero, which would hide their modules
        parameter += 0.1 * torch.randn_like(parameter)
    model.framing = Framing(crop_size, **framing)
    return model


def scene(faces):
    """Generated faces side by side, in RGB."""
    tiles = [cv2.resize(portrait.draw(person, 0, np.zeros(2))[0], (96, 96)) for person in range(faces)]
    framed = [np.pad(tile, ((48, 48), (48, 48), (0, 0)), mode="edge") for tile in tiles]
    return np.hstack(framed) if faces else np.tile(np.uint8([90, 120, 150]), (192, 192, 1))


def rows_in(folder):
    with (folder / "gaze.csv").open(newline="") as file:
        return list(csv.DictReader(file))
