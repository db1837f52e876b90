"""The ways to train or run a model that are compared: ours, and the same network in plain PyTorch."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from gazeops.backend import leaving_out, use_backend
from gazeops.benchmarks.models_check import Evidence
from gazeops.benchmarks.models_onnx import onnx_runtime
from gazeops.models import GazeModel, Inference, create_model
from gazeops.models.inference import Precision, uses_bfloat16
from gazeops.models.preprocess import EYE_SIZE, EyeInput, FaceInput
from gazeops.models.replay import Replayed
from gazeops.ops.base import OPS
from gazeops.train.step import StepSettings, TrainStep

PUBLISHED, EAGER, COMPILED = "as published", "PyTorch, tuned", "PyTorch, tuned and compiled"
OURS, OURS_FLOAT32, OURS_COMPILED = "gazeops", "gazeops, float32", "gazeops, compiled"
EAGER_FLOAT32, COMPILED_FLOAT32, ONNX = f"{EAGER}, float32", f"{COMPILED}, float32", "ONNX Runtime"
# Ours with some kernels left to PyTorch, to show what those are worth.
ABLATIONS = {
    "gazeops without the convolution": ["convolution"],
    "gazeops without the norm": [
        "norm_act",
        "tracked_norm_act",
        "pooled_norm_act",
        "projected_norm_act",
        "added_layer_norm",
    ],
    "gazeops without spatial attention": ["spatial_attention"],
}
IN_FLOAT32 = (PUBLISHED, EAGER_FLOAT32, COMPILED_FLOAT32, ONNX, OURS_FLOAT32)
LR = 1e-5
CROP_SIZE = 224  # what the data sets hold; larger inputs are resized on the device
CHECKED_IMAGES = 16  # in fewer, the errors of two right contenders differ too much by chance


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
    evidence: Callable[[], Evidence]  # makes the first calls, and gives what they are checked by
    forward: Callable[[], Tensor] | None = None  # as far as the loss, keeping what backward needs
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
        self.images = self._batch()
        self.more_images = [self._batch() for _ in range((CHECKED_IMAGES - 1) // job.batch)]
        # Far from a new model's answers, near 0: where the two meet, rounding flips an L1 loss's gradient.
        angles = torch.rand(job.batch, 2) - 0.5
        self.angles = (angles + 0.3 * angles.sign()).to(device)

    def _batch(self) -> tuple[Tensor, ...]:
        side, batch = min(self.job.image_size, CROP_SIZE), self.job.batch
        face = torch.randint(256, (batch, side, side, 3), dtype=torch.uint8).permute(0, 3, 1, 2)
        eyes = torch.randint(
            256, (2 * self.model.needs_eyes, batch, 1, EYE_SIZE, EYE_SIZE), dtype=torch.uint8
        )
        return tuple(x.clone().to(self.device) for x in (face, *eyes))

    def copy_of_model(self) -> GazeModel:
        return copy.deepcopy(self.model).to(self.device)

    def contender(self, name: str) -> Contender:
        if name in (OURS, OURS_FLOAT32, OURS_COMPILED):
            precision: Precision = "float32" if name == OURS_FLOAT32 else "auto"
            return self._ours(self.copy_of_model(), precision, compiled=name == OURS_COMPILED)
        if name in ABLATIONS:
            ours, ablated = self.contender(OURS), leaving_out(ABLATIONS[name])
            return Contender(
                ablated(ours.call),
                ablated(ours.evidence),
                ours.forward and ablated(ours.forward),
                ours.replayed,
            )
        if name == ONNX:
            return self._inference(onnx_runtime(self.copy_of_model()))
        bfloat16 = name not in IN_FLOAT32 and uses_bfloat16("auto", self.device)
        return self._peer(
            self.copy_of_model(), name != PUBLISHED, name in (COMPILED, COMPILED_FLOAT32), bfloat16
        )

    def _inference(self, run: Callable[..., Tensor], replayed: Replayed | None = None) -> Contender:
        def evidence() -> Evidence:
            return {"the angles": torch.cat([run(*images) for images in (self.images, *self.more_images)])}

        return Contender(lambda: run(*self.images), evidence, replayed=replayed)

    def _ours(self, model: GazeModel, precision: Precision, compiled: bool) -> Contender:
        if self.job.task == "infer":
            run = Inference(model, precision)
            return self._inference(run, run.replayed)
        settings = StepSettings(precision=precision, compile=compiled)
        step = TrainStep(model, settings, self.device, say=lambda _: None)

        def call() -> Tensor:
            return step(self.images, self.angles, LR)

        def evidence() -> Evidence:
            call()
            state = step.optimiser_state()
            return _gradients(model, lambda name, _: state[f"{name}/exp_avg"])

        return Contender(call, evidence, lambda: step.loss(self.angles, *self.images), step.replayed)

    def _peer(self, model: GazeModel, tuned: bool, compiled: bool, bfloat16: bool) -> Contender:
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
        # Freezing folds the norms and packs the weights once; "reduce-overhead" is CUDA graphs.
        mode = "reduce-overhead" if self.device.type == "cuda" else None
        network = torch.compile(model, dynamic=False, mode=mode) if compiled else model
        optimiser = torch.optim.Adam(model.parameters(), LR, fused=tuned or None)

        @contextlib.contextmanager
        def plain() -> Iterator[None]:
            # A tuned peer has each of our rewrites that is plain PyTorch, and none of our kernels.
            with (
                use_backend("auto" if tuned else "reference"),
                leaving_out(OPS),
                torch.autocast(self.device.type, torch.bfloat16, enabled=bfloat16),
            ):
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

        def evidence() -> Evidence:
            step()
            return _gradients(model, lambda _, parameter: optimiser.state[parameter]["exp_avg"])

        def infer(*images: Tensor) -> Tensor:
            with torch.no_grad(), plain(), torch._inductor.config.patch(freezing=compiled):
                return network(*images).angles.clone()

        return Contender(step, evidence, forward) if training else self._inference(infer)


def _gradients(model: GazeModel, average: Callable[[str, nn.Parameter], Tensor]) -> Evidence:
    """After one step, Adam's average is a multiple of the gradient.

    Small parameters are left out: their few errors vary too much, and some of their true gradients are 0.
    """
    large = [(name, p) for name, p in model.named_parameters() if p.dim() > 1 and p.numel() >= 64]
    return {f"the gradient of {name}": average(name, p).clone() for name, p in large}
