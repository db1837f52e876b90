"""The ways to train or run a model that are compared: ours, and the same network in plain PyTorch."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from gazeops.backend import use_backend
from gazeops.models import GazeModel, Inference, create_model
from gazeops.models.inference import Precision, autocast, uses_bfloat16
from gazeops.models.preprocess import EYE_SIZE, EyeInput, FaceInput
from gazeops.models.replay import Replayed
from gazeops.train.step import StepSettings, TrainStep

PUBLISHED, EAGER, COMPILED = "as published", "PyTorch, tuned", "PyTorch, tuned and compiled"
OURS, OURS_FLOAT32 = "gazeops", "gazeops, float32"
LR = 1e-5
CROP_SIZE = 224  # what the data sets hold; larger inputs are resized on the device


@dataclass(frozen=True)
class Job:
    model: str
    task: Literal["train", "infer"]
    image_size: int
    batch: int

    @property
    def name(self) -> str:
        return f"{self.model}-{self.task}-{self.image_size}x{self.batch}"


@dataclass
class Contender:
    call: Callable[[], Tensor]  # one step and its loss, or the angles
    forward: Callable[[], object]  # as far as the loss, keeping what backward needs
    replayed: Replayed | None = None


class Problem:
    """A job's weights and batch. Every contender gets a copy of the weights."""

    def __init__(self, job: Job, device: torch.device, **options: Any) -> None:
        self.job, self.device = job, device
        torch.manual_seed(0)
        self.model = create_model(job.model, False, image_size=job.image_size, **options)
        for name, parameter in self.model.named_parameters():
            if name.endswith(("weight", "gamma")) and not parameter.any():
                nn.init.constant_(parameter, 0.2)  # at zero, whole branches would escape the check of results
        side = min(job.image_size, CROP_SIZE)
        face = torch.randint(256, (job.batch, side, side, 3), dtype=torch.uint8).permute(0, 3, 1, 2)
        eyes = torch.randint(
            256, (2 * self.model.needs_eyes, job.batch, 1, EYE_SIZE, EYE_SIZE), dtype=torch.uint8
        )
        self.images = tuple(x.clone().to(device) for x in (face, *eyes))
        self.angles = (torch.rand(job.batch, 2) - 0.5).to(device)

    def contender(self, name: str) -> Contender:
        model = copy.deepcopy(self.model).to(self.device)
        if name in (OURS, OURS_FLOAT32):
            return self._ours(model, "auto" if name == OURS else "float32")
        return self._peer(model, tuned=name != PUBLISHED, compiled=name == COMPILED)

    def _ours(self, model: GazeModel, precision: Precision) -> Contender:
        def forward() -> Tensor:
            with autocast(self.device, uses_bfloat16(precision, self.device)):
                return model.loss(model(*self.images), self.angles)

        if self.job.task == "infer":
            run = Inference(model, precision)
            return Contender(lambda: run(*self.images), forward, run.replayed)
        step = TrainStep(model, StepSettings.of({"precision": precision}), self.device)
        return Contender(lambda: step(self.images, self.angles, LR), forward, step.replayed)

    def _peer(self, model: GazeModel, tuned: bool, compiled: bool) -> Contender:
        training = self.job.task == "train"
        model.train(training)
        if tuned:
            model.to(memory_format=torch.channels_last)
        else:
            for layer in model.modules():
                if isinstance(layer, FaceInput | EyeInput):
                    layer.register_forward_hook(
                        lambda _, __, x: x.clone(memory_format=torch.contiguous_format)
                    )
        bfloat16 = tuned and uses_bfloat16("auto", self.device)
        # Freezing folds the norms and packs the weights once; "reduce-overhead" is CUDA graphs.
        mode = "reduce-overhead" if self.device.type == "cuda" else None
        network = torch.compile(model, dynamic=False, mode=mode) if compiled else model
        optimiser = torch.optim.Adam(model.parameters(), LR, fused=tuned or None)

        @contextlib.contextmanager
        def plain() -> Iterator[None]:
            with use_backend("reference"), torch.autocast(self.device.type, torch.bfloat16, enabled=bfloat16):
                yield

        def forward() -> Tensor:
            with plain():
                output = network(*self.images)
            return model.loss(output, self.angles)

        def step() -> Tensor:
            loss = forward()
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            return loss.detach()

        def infer() -> Tensor:
            with torch.no_grad(), plain(), torch._inductor.config.patch(freezing=compiled):
                return network(*self.images).angles.clone()

        return Contender(step if training else infer, forward)
