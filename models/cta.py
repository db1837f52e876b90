"""CTA-Net: a transformer on the face beside a ResNet on the eyes."""

import math

import torch
from torch import Tensor, nn

from gazeops.models.base import GazeModel, GazeOutput, Head
from gazeops.models.fusion import AGGREGATIONS, EYE_FUSIONS, split_batch
from gazeops.models.layers import pixel_mean
from gazeops.models.losses import supervised_l1
from gazeops.models.options import CTAOptions
from gazeops.models.preprocess import EyeInput, FaceInput
from gazeops.models.resnet import ResNet
from gazeops.models.shortcuts import conv_of_resized
from gazeops.models.timm_trunk import TimmTrunk, create_trunk
from gazeops.models.vit import PATCH, Encoder, ViT, timm_deit
from gazeops.nn.trunk import convolve


class Upsampling(nn.ModuleList):
    """Bilinear resizing, then its two layers, a convolution and a norm, and a ReLU."""

    def __init__(self, channels: int) -> None:
        # BatchNorm this close to the heads would take a small batch's mean gaze out of each prediction.
        super().__init__([nn.Conv2d(channels, channels, 3, padding=1, bias=False), nn.GroupNorm(1, channels)])

    def forward(self, x: Tensor, size: int) -> Tensor:
        conv, norm = self
        x = conv_of_resized(conv, x, size)
        # On a GPU, GroupNorm gives float32 under autocast, and NCHW.
        return norm(x).to(x.dtype, memory_format=torch.channels_last).relu()


class CTANet(GazeModel):
    needs_eyes = True
    head_weights: Tensor

    def __init__(self, name: str, options: CTAOptions, pretrained: bool) -> None:
        super().__init__(name, options)
        width, grid = options.vit_width, round(options.image_size / PATCH)
        self.vit = ViT(timm_deit(options, pretrained, grid, grid))
        self.face_input = FaceInput(grid * PATCH)
        self.face_conv = Upsampling(width)
        self.eye_count = 1 if options.eye_fusion == "single" else 2
        self.eye_input = EyeInput(options.image_size, options.eye_resize)
        self.trunk = create_trunk(options, pretrained, options.trunk_layers, in_channels=1)
        self.map_size = _map_size(self.trunk, options)
        self.eye_fusion = EYE_FUSIONS[options.eye_fusion](self.trunk.out_channels)
        self.eye_projection = nn.Conv2d(self.eye_count * self.trunk.out_channels, width, 1)
        self.aggregation = AGGREGATIONS[options.aggregation](width)
        self.face_head, self.eye_head = Head(width, 2), Head(width, 2)
        self.head = Head(self.aggregation.out_features, 2)
        for head in (self.face_head, self.eye_head, self.head):
            # With larger weights, each step of the unnormalised convolutions before them swings the angles.
            nn.init.normal_(head.weight, std=1e-3)
        self.register_buffer("head_weights", torch.tensor([0.3, 0.2, 0.5]), persistent=False)

    def forward(
        self, face: Tensor, left_eye: Tensor | None = None, right_eye: Tensor | None = None
    ) -> GazeOutput:
        eye_map = self._eye_map(self.eye_input(left_eye, right_eye))
        face_map = self._face_map(face)
        angles = self.head(self.aggregation(face_map, eye_map))
        heads = [self.face_head(pixel_mean(face_map)), self.eye_head(pixel_mean(eye_map)), angles]
        return GazeOutput(angles, torch.stack(heads, 1))

    def loss(self, output: GazeOutput, angles: Tensor) -> Tensor:
        return supervised_l1(output.heads, angles, self.head_weights)

    def _face_map(self, face: Tensor) -> Tensor:
        tokens = self.vit(self.face_input(face))[:, 1:]
        patches = tokens.unflatten(1, self.vit.grid).contiguous().permute(0, 3, 1, 2)
        return self.face_conv(patches, self.map_size)

    def _eye_map(self, eyes: Tensor) -> Tensor:
        used = eyes if self.eye_count == 2 else split_batch(eyes, 2)[0]
        fused = self.eye_fusion(self.trunk(used))
        return convolve(self.eye_projection, torch.cat(split_batch(fused, self.eye_count), 1))


class SerialCTANet(GazeModel):
    """Table 2's "CNN->TR": the transformer reads tokens that one ResNet makes of the face and eyes."""

    needs_eyes = True

    def __init__(self, name: str, options: CTAOptions, pretrained: bool) -> None:
        super().__init__(name, options)
        self.face_input = FaceInput(options.image_size)
        self.eye_input = EyeInput(options.image_size, options.eye_resize)
        self.trunk = create_trunk(options, pretrained, options.trunk_layers)
        self.projection = nn.Conv2d(self.trunk.out_channels, options.vit_width, 1)
        side = _map_size(self.trunk, options)
        self.vit = Encoder(timm_deit(options, pretrained, 3 * side, side))
        self.head = Head(options.vit_width, 2)

    def forward(
        self, face: Tensor, left_eye: Tensor | None = None, right_eye: Tensor | None = None
    ) -> GazeOutput:
        images = torch.cat([self.face_input(face), self.eye_input(left_eye, right_eye).expand(-1, 3, -1, -1)])
        stacked = torch.cat(split_batch(self.projection(self.trunk(images)), 3), 2)
        angles = self.head(self.vit(stacked.flatten(2).transpose(1, 2))[:, 0])
        return GazeOutput(angles, angles[:, None])

    def loss(self, output: GazeOutput, angles: Tensor) -> Tensor:
        return (output.angles - angles).abs().mean()


def _map_size(trunk: ResNet | TimmTrunk, options: CTAOptions) -> int:
    """The side of the trunk's output. A ResNet's stem halves twice, and each later stage once."""
    if isinstance(trunk, TimmTrunk):
        return trunk.side
    return math.ceil(options.image_size / 2 ** (options.trunk_layers + 1))
