"""Angles as bins, and the networks' losses."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

REGRESSIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "smooth_l1": F.smooth_l1_loss,
    "mse": F.mse_loss,
}


def bin_of(degrees: Tensor, bins: int, width_deg: float) -> Tensor:
    """The class of each angle. The range's upper end joins the last bin."""
    # The nudge keeps a label on an edge, such as 60°, in its bin after the trip through float32 radians.
    return (degrees / width_deg + (bins / 2 + 1e-4)).floor().long().clamp(0, bins - 1)


def decode_bins(logits: Tensor, width_deg: float) -> Tensor:
    """[..., bins] logits -> the expected angle in radians, with no half-bin offset, as in L2CS-Net."""
    bins = logits.shape[-1]
    index = torch.arange(bins, device=logits.device, dtype=logits.dtype) - bins / 2
    return (logits.softmax(-1) * index).sum(-1) * math.radians(width_deg)


def binned_loss(
    logits: Tensor, predicted: Tensor, target: Tensor, width_deg: float, regression: str, beta: float
) -> Tensor:
    """Cross-entropy + beta × regression in degrees: the mean over the batch, summed over yaw and pitch."""
    degrees = torch.rad2deg(target).to(predicted.dtype)
    classes = bin_of(degrees, logits.shape[-1], width_deg)
    classification = F.cross_entropy(logits.flatten(0, 1), classes.flatten())
    return 2 * (classification + beta * REGRESSIONS[regression](torch.rad2deg(predicted), degrees))


def supervised_l1(heads: Tensor, target: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum of each head's L1 loss in radians; heads is [B, heads, 2]."""
    return ((heads - target[:, None]).abs().mean((0, 2)) * weights).sum()
