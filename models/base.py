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
        self.origin = {}

    @property
    def origin(self) -> dict[str, Any]:
        """Which rows and epoch the weights come from; and `changed_since`, if they are no longer those."""
        if self._loaded is None:
            return self._origin
        now = self._some_weights()
        same = len(now) == len(self._loaded) and all(map(_equal_once_cast, self._loaded, now))
        return self._origin if same else self._origin | {"changed_since": True}

    @origin.setter
    def origin(self, origin: dict[str, Any]) -> None:
        self._origin = origin
        self._loaded: list[Tensor] | None = None

    def watch_weights(self) -> None:
        """Lets `origin` notice further training, in a loop that keeps no record of its rows."""
        self._loaded = [x.clone() for x in self._some_weights()]

    def _some_weights(self) -> list[Tensor]:
        return [p.detach()[(0,) * p.ndim] for p in self.parameters() if p.numel()]

    @abstractmethod
    def loss(self, output: GazeOutput, angles: Tensor) -> Tensor:
        """The training loss against [B, 2] labels in radians."""

    def trunks(self) -> list[nn.Module]:
        """The parts that can start from ImageNet weights."""
        return [module for name, module in self.named_children() if name in ("trunk", "vit")]

    def heads(self) -> list[nn.Module]:
        """The last layers, which turn features into angles."""
        return [module for module in self.children() if isinstance(module, Head)]


def _equal_once_cast(before: Tensor, now: Tensor) -> bool:
    return torch.equal(before.to(now), now)


class Head(nn.Linear):
    """A linear layer that works in float32 even under autocast: bfloat16 steps by half a degree at 90°."""

    def forward(self, x: Tensor) -> Tensor:
        dtype = torch.promote_types(self.weight.dtype, torch.float32)
        with torch.autocast(x.device.type, enabled=False):
            return F.linear(x.to(dtype), self.weight.to(dtype), self.bias.to(dtype))
