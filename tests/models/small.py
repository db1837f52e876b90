"""Networks small enough for tests, and inputs for them."""

import torch

from gazeops.models import create_model

TRUNK = {"trunk": "resnet10", "trunk_width": 8, "image_size": 48}
SMALL = {"l2cs": TRUNK, "spmcca": TRUNK, "cta": TRUNK | {"vit_width": 32, "vit_depth": 1}}


def small_model(name, **options):
    """With no scale or gamma left at zero, where it would hide whole branches from a test."""
    torch.manual_seed(0)
    model = create_model(name, pretrained_trunk=False, **SMALL[name] | options)
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if key.endswith(("weight", "gamma")) and not parameter.any():
                parameter.uniform_(0.5, 1)
    return model


def crops(batch=3, size=40):
    """A face and two eyes of patterned uint8, the same on every machine."""

    def pattern(channels, side, step):
        count = batch * channels * side * side
        return (torch.arange(count) ** 2 // step % 251).to(torch.uint8).view(batch, channels, side, side)

    return pattern(3, size, 977), pattern(1, 56, 1201), pattern(1, 56, 733)
