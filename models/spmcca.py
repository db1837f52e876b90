"""L2CS-Net, and SPMCCA-Net: the same with strip gates and multi-criss-cross attention in its trunk."""

from typing import Any

import torch
from torch import Tensor, nn

from gazeops.models.base import GazeModel, GazeOutput, Head
from gazeops.models.losses import binned_loss, decode_bins
from gazeops.models.options import L2CSOptions, SPMCCAOptions, StripPlaces
from gazeops.models.preprocess import FaceInput
from gazeops.models.resnet import STAGES, ResNet
from gazeops.models.timm_trunk import TimmTrunk, create_trunk, follow
from gazeops.nn import CrissCrossAttention, StripPoolGate
from gazeops.nn.trunk import conv_norm_act


class L2CSNet(GazeModel):
    options: L2CSOptions

    def __init__(self, name: str, options: L2CSOptions, pretrained: bool) -> None:
        super().__init__(name, options)
        self.face_input = FaceInput(options.image_size)
        self.trunk = create_trunk(options, pretrained)
        self.yaw_head = Head(self.trunk.out_channels, options.bins)
        self.pitch_head = Head(self.trunk.out_channels, options.bins)

    def forward(
        self, face: Tensor, left_eye: Tensor | None = None, right_eye: Tensor | None = None
    ) -> GazeOutput:
        features = self.trunk(self.face_input(face)).mean((2, 3))
        logits = torch.stack([self.yaw_head(features), self.pitch_head(features)], 1)
        return GazeOutput(decode_bins(logits, self.options.bin_width_deg), logits)

    def loss(self, output: GazeOutput, angles: Tensor) -> Tensor:
        o = self.options
        return binned_loss(output.heads, output.angles, angles, o.bin_width_deg, o.regression, o.beta)


class SPMCCANet(L2CSNet):
    def __init__(self, name: str, options: SPMCCAOptions, pretrained: bool) -> None:
        super().__init__(name, options, pretrained)
        trunk, stage = self.trunk, options.mcca_after
        for block in _gated_blocks(trunk, options.strip_places):
            last = block.conv3 if hasattr(block, "conv3") else block.conv2
            block.gate = StripPoolGate(last.in_channels, relu=options.strip_relu)
            if isinstance(trunk, TimmTrunk):
                follow(block.act2 if hasattr(block, "conv3") else block.act1, block.gate)
        if stage == "none":
            return
        if isinstance(trunk, TimmTrunk):
            trunk.add_after(stage, MCCA(trunk.channels_after(stage)))
        else:
            trunk.after[stage] = MCCA(trunk.channels[stage])


class MCCA(nn.Module):
    """Criss-cross attention twice, so that every pixel sees every other, in a residual bottleneck."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        inner = channels // 4
        self.conv1 = nn.Conv2d(channels, inner, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(inner)
        self.attention = CrissCrossAttention(inner)
        self.conv2 = nn.Conv2d(inner, channels, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(channels)
        nn.init.zeros_(
            self.bn2.weight
        )  # start as the identity, so that a pretrained trunk's features survive

    def forward(self, x: Tensor) -> Tensor:
        attended = self.attention(self.attention(conv_norm_act(self.conv1, self.bn1, x)))
        return conv_norm_act(self.conv2, self.bn2, attended, x, relu=False)


def _gated_blocks(trunk: ResNet | TimmTrunk, places: StripPlaces) -> list[Any]:
    """Table 6 of the paper. A: all of the last stage; B: the last block of each stage; C: every block."""
    if places == "none":
        return []
    stages = trunk.stages() if isinstance(trunk, TimmTrunk) else [getattr(trunk, stage) for stage in STAGES]
    return [
        block
        for stage in stages
        for block in stage
        if "C" in places or ("A" in places and stage is stages[-1]) or ("B" in places and block is stage[-1])
    ]
