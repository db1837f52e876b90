"""What every gaze network offers."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gazeops.models.framing import Framing
from gazeops.models.options import InputOptions


class GazeOutput(NamedTuple):
    angles: Tensor  # [B, 2] yaw and pitch in radians, float32
    heads: Any  # for the loss: [B, 2, bins] logits, CTA-Net's [B, heads, 2] angles, or a user's whole output


class GazeModel(nn.Module, ABC):
    """Call as `model(face[, left_eye, right_eye])`; see `gazeops.models.preprocess` for the inputs."""

    needs_eyes: bool = False
    replayable: ClassVar[bool] = True  # as a CUDA graph

    def __init__(self, name: str, options: InputOptions) -> None:
        super().__init__()
        self.name = name
        self.options = options
        self.framing = Framing(crop_size=options.image_size)
        self.origin: dict[str, Any] = {}  # training notes here which rows and epoch the weights come from

    @abstractmethod
    def loss(self, output: GazeOutput, angles: Tensor) -> Tensor:
        """The training loss against [B, 2] labels in radians."""

    def trunks(self) -> list[nn.Module]:
        """The parts that can start from ImageNet weights."""
        return [module for name, module in self.named_children() if name in ("trunk", "vit")]

    def heads(self) -> list[nn.Module]:
        """The last layers, which turn features into angles."""
        return [module for module in self.children() if isinstance(module, Head)]


class Head(nn.Linear):
    """A linear layer that works in float32 even under autocast: bfloat16 steps by half a degree at 90°."""

    def forward(self, x: Tensor) -> Tensor:
        dtype = torch.promote_types(self.weight.dtype, torch.float32)
        with torch.autocast(x.device.type, enabled=False):
            return F.linear(x.to(dtype), self.weight.to(dtype), self.bias.to(dtype))
