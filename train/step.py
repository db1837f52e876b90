"""One optimisation step: preprocessing, forward, loss, backward and Adam. It needs no data set."""

import contextlib
from collections.abc import Mapping
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gazeops.models import GazeModel
from gazeops.models.options import Checked
from gazeops.models.resnet import Block, ResNet


class StepSettings(Checked):
    trunk_lr_factor: float = Field(1.0, ge=0)
    weight_decay: float = Field(0.0, ge=0)
    accumulate: int = Field(1, ge=1)
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    freeze_stem: bool = False
    freeze_norms: bool = False


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    # Without these instructions bfloat16 is emulated, and slower than float32.
    return device.type == "cpu" and (
        torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    )


class TrainStep:
    """Moves the model to the device and trains it there. No call waits for the device."""

    def __init__(
        self, model: GazeModel, settings: StepSettings, device: torch.device, distributed: bool = False
    ) -> None:
        self.model, self.settings, self.device = model, settings, device
        self.bfloat16 = settings.precision == "bfloat16" or (
            settings.precision == "auto" and has_fast_bfloat16(device)
        )
        model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        if settings.freeze_stem:
            for trunk in model.trunks():
                for parameter in trunk.stem_parameters() if isinstance(trunk, ResNet) else ():
                    parameter.requires_grad_(False)
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.optimiser = self._adam()
        self.replicas = DistributedDataParallel(model, gradient_as_bucket_view=True) if distributed else None
        self.train_mode()

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16)

    def train_mode(self) -> None:
        """Call after the model has been in eval mode."""
        self.model.train()
        if self.settings.freeze_norms:
            for block in self.model.modules():
                for norm in block.norms() if isinstance(block, Block) else ():
                    norm.eval()

    def __call__(self, images: tuple[Tensor, ...], angles: Tensor, lr: float) -> Tensor:
        """Learn from (face[, left_eye, right_eye]) on the device; returns the loss, still there."""
        passes = self.settings.accumulate
        total = torch.zeros((), device=self.device)
        for index, (target, *inputs) in enumerate(
            zip(*(x.chunk(passes) for x in (angles, *images)), strict=True)
        ):
            # Gradients cross between processes only in the last pass.
            local = self.replicas is not None and index < passes - 1
            with self.replicas.no_sync() if self.replicas and local else contextlib.nullcontext():
                with self.autocast():
                    output = (self.replicas or self.model)(*inputs)
                loss = self.model.loss(output, target) * (len(target) / len(angles))
                loss.backward()
            total += loss.detach()
        for group in self.optimiser.param_groups:
            group["lr"] = lr * group["lr_factor"]
        self.optimiser.step()
        self.optimiser.zero_grad()
        return total

    def optimiser_state(self) -> dict[str, Tensor]:
        """Adam's tensors, as "<parameter name>/<step | exp_avg | exp_avg_sq>"."""
        return {
            f"{name}/{key}": value
            for name, parameter in self.parameters.items()
            for key, value in self.optimiser.state.get(parameter, {}).items()
        }

    def load_optimiser_state(self, tensors: Mapping[str, Tensor]) -> None:
        for full_name, value in tensors.items():
            name, _, key = full_name.partition("/")
            parameter = self.parameters[name]
            # Fused Adam walks raw memory, so the moments need their parameter's strides.
            laid_out = torch.empty((), device=self.device) if key == "step" else torch.empty_like(parameter)
            self.optimiser.state[parameter][key] = laid_out.copy_(value)

    def _adam(self) -> torch.optim.Optimizer:
        in_trunk = {p for trunk in self.model.trunks() for p in trunk.parameters()}
        trainable: list[nn.Parameter] = list(self.parameters.values())
        groups = [
            {"params": [p for p in trainable if p in in_trunk], "lr_factor": self.settings.trunk_lr_factor},
            {"params": [p for p in trainable if p not in in_trunk], "lr_factor": 1.0},
        ]
        return torch.optim.AdamW(groups, weight_decay=self.settings.weight_decay, fused=True)
