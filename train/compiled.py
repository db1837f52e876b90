"""The step's forward pass and loss as one graph of torch.compile, with our ops inside."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gazeops.compat import compiled_afresh
from gazeops.errors import InputError, first_line
from gazeops.models import GazeModel
from gazeops.models.inference import autocast


class Loss(nn.Module):
    """(labels, face[, left_eye, right_eye]) -> the loss and the predicted angles.

    A module, for DistributedDataParallel to wrap.
    """

    def __init__(
        self, model: GazeModel, device: torch.device, bfloat16: bool, say: Callable[[str], None]
    ) -> None:
        super().__init__()
        self.model, self.device, self.in_bfloat16, self.say = model, device, bfloat16, say
        self.compiled: Callable[..., tuple[Tensor, Tensor]] | None = None
        self._must_compile = False
        self._prepared: set[Any] = set()

    def plain(self, angles: Tensor, *images: Tensor) -> tuple[Tensor, Tensor]:
        with autocast(self.device, self.in_bfloat16):
            output = self.model(*images)
        return self.model.loss(output, angles), output.angles.detach()

    def forward(self, angles: Tensor, *images: Tensor) -> tuple[Tensor, Tensor]:
        return (self.compiled or self.plain)(angles, *images)

    def use_compiler(self, must: bool) -> None:
        self.compiled, self._must_compile = compiled_afresh(self.plain, fullgraph=True), must

    def prepare(self, *inputs: Tensor) -> None:
        """Compile for these inputs, by a forward and backward pass that leaves no trace in the model.

        So a failure comes before any gradient is in flight between processes, and the step can still run.
        """
        key = tuple((x.shape, x.stride(), x.dtype) for x in inputs)
        if self.compiled is None or key in self._prepared:
            return
        if not self._prepared:
            self.say("compiling the step, which takes a few minutes")
        buffers = list(self.model.buffers())
        before = [buffer.clone() for buffer in buffers]
        try:
            wanted = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
            torch.autograd.grad(self.compiled(*inputs)[0], wanted, allow_unused=True)
            self._prepared.add(key)
        except Exception as error:
            self.compiled = None
            cause = first_line(error)
            if self._must_compile:
                raise InputError(f"the step does not compile ({cause}); set compile=false") from error
            self.say(f"going on without compiling, which failed: {cause}")
        finally:
            for buffer, value in zip(buffers, before, strict=True):
                buffer.copy_(value)
