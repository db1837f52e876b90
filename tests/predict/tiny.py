"""Small random models whose angles depend on every module."""

import torch

from gazeops.models import Framing, create_model

TRUNK = {"trunk": "resnet10", "trunk_width": 8, "image_size": 32}
OPTIONS = {"l2cs": TRUNK, "spmcca": TRUNK, "cta": TRUNK | {"vit_width": 32, "vit_depth": 1}}


def tiny_model(name, crop_size=32, **framing):
    torch.manual_seed(0)
    model = create_model(name, False, **OPTIONS[name]).eval().requires_grad_(False)
    for parameter in model.parameters():  # gamma and some norms start at zero, which would hide their modules
        parameter += 0.1 * torch.randn_like(parameter)
    model.framing = Framing(crop_size, **framing)
    return model
