"""CTA-Net's two joints, eye with eye and eyes with face, each with its ablations."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from gazeops.compat import is_exporting
from gazeops.models.gates import ChannelAttention, SpatialAttention
from gazeops.models.layers import pixel_mean
from gazeops.models.shortcuts import mean_of_conv
from gazeops.nn.trunk import convolve


def split_batch(x: Tensor, parts: int) -> tuple[Tensor, ...]:
    """`x.chunk(parts)`; under `torch.export`, in the form that leaves the batch size open."""
    if is_exporting():
        return x.unflatten(0, (parts, x.shape[0] // parts)).unbind()
    return x.chunk(parts)  # whose gradient stays channels_last


class ACFusion(nn.Module):
    """Attention cross fusion on [2B, C, H, W], left eyes first. Both eyes share its weights."""

    def __init__(self, channels: int, first: nn.Module, second: nn.Module) -> None:
        super().__init__()
        self.first = first
        self.conv = nn.Conv2d(channels, channels, 3, padding=1)
        self.second = second

    def forward(self, eyes: Tensor) -> Tensor:
        left, right = split_batch(eyes, 2)
        return eyes + self.second(convolve(self.conv, self.first(eyes) * torch.cat([right, left])).relu())


class Half(nn.Module):
    """Attention with every weight fixed at 0.5."""

    def forward(self, x: Tensor) -> Tensor:
        return 0.5 * x


EYE_FUSIONS: dict[str, Callable[[int], nn.Module]] = {
    "acfusion": lambda channels: ACFusion(channels, ChannelAttention(channels), SpatialAttention()),
    "reversed": lambda channels: ACFusion(channels, SpatialAttention(), ChannelAttention(channels)),
    "no_attention": lambda channels: ACFusion(channels, Half(), Half()),
    "concat": nn.Identity,
    "single": nn.Identity,
}


class Concat(nn.Module):
    """The face's and the eyes' maps -> their channel means side by side, [B, out_features]."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.out_features = 2 * channels

    def maps(self, face: Tensor, eyes: Tensor) -> list[Tensor]:
        return [face, eyes]

    def forward(self, face: Tensor, eyes: Tensor) -> Tensor:
        return torch.cat([pixel_mean(x) for x in self.maps(face, eyes)], 1)


class AttendedConcat(Concat):
    """Equations 2 and 3: channel attention on the face and spatial attention on the eyes, both residual."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        self.channel = ChannelAttention(channels)
        self.spatial = SpatialAttention()

    def maps(self, face: Tensor, eyes: Tensor) -> list[Tensor]:
        return [face + self.channel(face), eyes + self.spatial(eyes)]


class DFA(AttendedConcat):
    """Dual feature aggregation: those two maps, and a convolution of the branches' sum."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        self.conv = nn.Conv2d(channels, channels, 3, padding=1)
        self.out_features = 3 * channels

    def forward(self, face: Tensor, eyes: Tensor) -> Tensor:
        return torch.cat([super().forward(face, eyes), mean_of_conv(self.conv, face + eyes)], 1)


AGGREGATIONS: dict[str, type[Concat]] = {"dfa": DFA, "no_hadamard": AttendedConcat, "concat": Concat}
