"""Crops to network input, on the model's device. Training and prediction both come through here.

uint8 images are RGB or grey, of any size, as [B, C, H, W] or [B, H, W, C].
Floating-point images are [B, C, H, W] and already normalised; they are only resized.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gazeops.errors import InputError

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's
GREY_MEAN, GREY_STD = sum(MEAN) / 3, sum(STD) / 3
EYE_SIZE = 56


class Normalise(nn.Module):
    """0..255 -> standard scores. Its buffers also carry the model's device and dtype."""

    scale: Tensor
    shift: Tensor

    def __init__(self, mean: tuple[float, ...], std: tuple[float, ...]) -> None:
        super().__init__()
        means, stds = torch.tensor(mean).view(1, -1, 1, 1), torch.tensor(std).view(1, -1, 1, 1)
        self.register_buffer("scale", 1 / (255 * stds), persistent=False)
        self.register_buffer("shift", -means / stds, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.scale + self.shift


class FaceInput(nn.Module):
    """Faces -> [B, 3, size, size], by bilinear resizing and ImageNet's statistics."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.normalise = Normalise(MEAN, STD)

    def forward(self, face: Tensor) -> Tensor:
        x = _as_floats(face, "face", self.normalise.scale.device)
        if face.dtype == torch.uint8:
            x = self.normalise(x.expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last))
        return _resize(x.expand(-1, 3, -1, -1), self.size, "bilinear").to(self.normalise.scale.dtype)


class EyeInput(nn.Module):
    """Both eyes -> [2B, 1, size, size], left ones first: grey, 56×56, equalised, then resized."""

    def __init__(self, size: int, mode: str) -> None:
        super().__init__()
        self.size, self.mode = size, mode
        self.normalise = Normalise((GREY_MEAN,), (GREY_STD,))

    def forward(self, left_eye: Tensor | None, right_eye: Tensor | None) -> Tensor:
        if left_eye is None or right_eye is None:
            raise InputError("this model needs eye crops: call it as model(face, left_eye, right_eye)")
        return torch.cat([self._one(left_eye, "left_eye"), self._one(right_eye, "right_eye")])

    def _one(self, eye: Tensor, name: str) -> Tensor:
        x = _as_floats(eye, name, self.normalise.scale.device)
        if x.shape[1] == 3:
            x = 0.299 * x[:, :1] + 0.587 * x[:, 1:2] + 0.114 * x[:, 2:]
        if eye.dtype == torch.uint8:
            x = self.normalise(equalise(_resize(x, EYE_SIZE, "bilinear").round()))
        return _resize(x, self.size, self.mode).to(self.normalise.scale.dtype)


def equalise(images: Tensor) -> Tensor:
    """OpenCV's `equalizeHist` for each of a batch of float images that hold whole numbers in 0..255."""
    levels = images.flatten(1).long()
    ones = torch.ones_like(levels, dtype=images.dtype)
    below = ones.new_zeros(levels.shape[0], 256).scatter_add(1, levels, ones).cumsum(1).gather(1, levels)
    darkest = below.amin(1, keepdim=True)
    rest = levels.shape[1] - darkest
    spread = ((below - darkest) * (torch.full_like(rest, 255) / rest.clamp(min=1))).round()
    return torch.where(rest > 0, spread, images.flatten(1)).view_as(images)


def _as_floats(images: Tensor, name: str, device: torch.device) -> Tensor:
    """[B, C, H, W]. Bytes are cast before anything else, which is all that TensorRT can do with them."""
    if not isinstance(images, Tensor):
        raise InputError(f"{name} must be a tensor; got {type(images).__name__}")
    if images.ndim == 4 and (images.dtype == torch.uint8 or images.is_floating_point()):
        if images.shape[1] in (1, 3):
            return images.to(device) if images.is_floating_point() else images.to(device).float()
        if images.shape[3] in (1, 3) and images.dtype == torch.uint8:
            return images.to(device).float().permute(0, 3, 1, 2)
    raise InputError(
        f"{name} must be uint8 [B, C, H, W] or [B, H, W, C], or normalised floats [B, C, H, W], "
        f"with C = 3 or 1; got {images.dtype} {list(images.shape)}"
    )


def _resize(x: Tensor, size: int, mode: str) -> Tensor:
    if x.shape[2] == size and x.shape[3] == size:
        return x
    shrinks = x.shape[2] > size or x.shape[3] > size
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    return F.interpolate(x, (size, size), mode=mode, antialias=shrinks)
