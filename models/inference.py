"""The fastest way from crops to angles, and the choice of precision that training shares."""

from typing import Literal

import torch
from torch import Tensor

from gazeops.compat import cpu_has_amx, cpu_has_bfloat16
from gazeops.errors import InputError
from gazeops.models.base import GazeModel
from gazeops.models.exported import ExportedModel
from gazeops.models.replay import Replayed

Precision = Literal["auto", "float32", "bfloat16"]


def uses_bfloat16(precision: Precision, device: torch.device) -> bool:
    if precision != "auto":
        return precision == "bfloat16"
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    # Without these instructions bfloat16 is emulated, and slower than float32.
    return device.type == "cpu" and (cpu_has_bfloat16() or cpu_has_amx())


def autocast(device: torch.device, bfloat16: bool) -> torch.autocast:
    # A CUDA graph must hold the casts of the weights, or it would go on reading old copies.
    return torch.autocast(device.type, torch.bfloat16, enabled=bfloat16, cache_enabled=False)


class Inference:
    """Call as `run(face[, left_eye, right_eye])` for [B, 2] float32 angles on the model's device.

    Puts the model in eval mode and its weights in channels_last. No copy of the weights is kept, so the
    angles follow any later training or `load_state_dict`.
    """

    def __init__(self, model: GazeModel, precision: Precision = "auto") -> None:
        self.model = model.eval().to(memory_format=torch.channels_last)
        self.device = next(model.parameters(), torch.empty(0)).device  # an exported model has none
        if precision == "bfloat16" and isinstance(model, ExportedModel):
            raise InputError("an exported file runs in the precision that it was written in, not in bfloat16")
        self.bfloat16 = uses_bfloat16(precision, self.device)
        self.replayed = Replayed(model)

    def __call__(self, *images: Tensor | None) -> Tensor:
        if self.model.training:
            self.model.eval()
        with torch.inference_mode():
            (angles,) = self.replayed(self._forward, *(x.to(self.device) for x in images if x is not None))
        assert angles is not None
        return angles.clone()

    def _forward(self, *images: Tensor) -> tuple[Tensor]:
        with autocast(self.device, self.bfloat16):
            return (self.model(*images).angles,)
