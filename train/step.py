"""One optimisation step: preprocessing, forward, loss, backward and Adam. It needs no data set."""

import contextlib
import time
from collections.abc import Callable, Mapping
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from gazeops.models import GazeModel
from gazeops.models.inference import Precision, uses_bfloat16
from gazeops.models.own import OwnModel
from gazeops.models.replay import Replayed
from gazeops.models.resnet import ResNet
from gazeops.models.timm_trunk import TimmTrunk
from gazeops.models.values import Values
from gazeops.train.adam import Adam
from gazeops.train.compiled import Loss
from gazeops.train.norms import freeze_statistics

# `compile="auto"` times one step, and compiles if the rest of the run would take this long: a few minutes
# of compiling are then repaid by a step that is a tenth faster.
COMPILE_ON, COMPILE_PAST_SECONDS = "cuda", 30 * 60
_TIMED_STEP = 5  # the first ones hold the kernels' trials and the recording of a CUDA graph


class StepSettings(Values):
    trunk_lr_factor: float = Field(default=1.0, ge=0)
    head_lr_factor: float = Field(default=1.0, ge=0)
    weight_decay: float = Field(default=0.0, ge=0)
    accumulate: int = Field(default=1, ge=1)
    precision: Precision = "auto"
    compile: Literal["auto", True, False] = "auto"
    freeze_stem: bool = False
    freeze_norms: Literal[False, True, "all"] = False


class TrainStep:
    """Moves the model to the device and trains it there. After the first few, no call waits for it.

    `steps` is how many calls will come, and `say` takes the messages about compiling.
    """

    def __init__(
        self,
        model: GazeModel,
        settings: StepSettings,
        device: torch.device,
        distributed: bool = False,
        steps: int = 0,
        say: Callable[[str], None] = print,
    ) -> None:
        self.model, self.settings, self.device = model, settings, device
        self.bfloat16 = uses_bfloat16(settings.precision, device)
        model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        if settings.freeze_stem:
            for trunk in model.trunks():
                for parameter in trunk.stem_parameters() if isinstance(trunk, ResNet | TimmTrunk) else ():
                    parameter.requires_grad_(False)
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        factors = {p: settings.trunk_lr_factor for trunk in model.trunks() for p in trunk.parameters()}
        factors |= {p: settings.head_lr_factor for head in model.heads() for p in head.parameters()}
        self._by_factor: dict[float, list[str]] = {}
        for name, parameter in self.parameters.items():
            self._by_factor.setdefault(factors.get(parameter, 1.0), []).append(name)
        self.adam = Adam(self.parameters, settings.weight_decay)
        self.loss = Loss(model, device, self.bfloat16, say)
        if settings.compile is True:
            self.loss.use_compiler(must=True)
        self.replicas = None
        if distributed:  # code that is not ours may leave parameters unused
            foreign = any(isinstance(module, OwnModel | TimmTrunk) for module in model.modules())
            self.replicas = DistributedDataParallel(
                self.loss, gradient_as_bucket_view=True, find_unused_parameters=foreign
            )
        self._steps, self._done = steps, 0
        self.predicted = torch.empty(0, 2)  # the last step's angles; the next step may overwrite them
        # Adam stays outside the graph: its few launches are queued while the GPU is still in the replay.
        self.replayed = Replayed(model, enabled=not distributed)
        self.train_mode()

    def train_mode(self) -> None:
        """Call after the model has been in eval mode."""
        self.model.train()
        if self.settings.freeze_norms:
            freeze_statistics(self.model, everywhere=self.settings.freeze_norms == "all")

    def __call__(self, images: tuple[Tensor, ...], angles: Tensor, lr: float) -> Tensor:
        """Update the weights from (face[, left_eye, right_eye]). They and the loss stay on the device."""
        self._done += 1
        if self._done != _TIMED_STEP or not self._may_compile():
            return self._update(images, angles, lr)
        began = self._clock()
        loss = self._update(images, angles, lr)
        if (self._clock() - began) * (self._steps - self._done) > COMPILE_PAST_SECONDS:
            self.loss.use_compiler(must=False)
            self.replayed.forget()
        return loss

    def _may_compile(self) -> bool:
        # A run that must repeat exactly cannot hang on a timing.
        automatic = self.settings.compile == "auto" and not torch.are_deterministic_algorithms_enabled()
        return automatic and self.device.type == COMPILE_ON and self._steps > self._done

    def _clock(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()

    def _update(self, images: tuple[Tensor, ...], angles: Tensor, lr: float) -> Tensor:
        loss, predicted, *gradients = self.replayed(self._backward, angles, *images)
        for parameter, gradient in zip(self.parameters.values(), gradients, strict=True):
            parameter.grad = gradient
        for factor, names in self._by_factor.items():
            self.adam.step(names, lr * factor)
        assert loss is not None
        assert predicted is not None
        self.predicted = predicted
        return loss.clone()

    def optimiser_state(self) -> dict[str, Tensor]:
        return self.adam.tensors()

    def load_optimiser_state(self, tensors: Mapping[str, Tensor]) -> None:
        self.adam.load(tensors)

    def _backward(self, angles: Tensor, *images: Tensor) -> list[Tensor | None]:
        """The loss, the predicted angles, then each parameter's gradient."""
        for parameter in self.parameters.values():
            parameter.grad = None
        passes = list(zip(*(x.chunk(self.settings.accumulate) for x in (angles, *images)), strict=True))
        for part in passes:
            self.loss.prepare(*part)
        total, predictions = torch.zeros((), device=self.device), []
        for index, (target, *inputs) in enumerate(passes):
            # Gradients cross between processes only in the last pass.
            local = index < len(passes) - 1
            with self.replicas.no_sync() if self.replicas and local else contextlib.nullcontext():
                loss, predicted = (self.replicas or self.loss)(target, *inputs)
                loss = loss * (len(target) / len(angles))
                loss.backward()
            total += loss.detach()
            predictions.append(predicted)
        return [total, torch.cat(predictions), *(parameter.grad for parameter in self.parameters.values())]
