"""PyTorch's fused AdamW, on views that list each parameter in the order of its memory."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

DEFAULTS = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False}


class Adam:
    """Parameters with four dimensions may be channels_last."""

    def __init__(self, parameters: Mapping[str, nn.Parameter], weight_decay: float) -> None:
        self.parameters = parameters
        self.settings: dict[str, Any] = DEFAULTS | {"weight_decay": weight_decay}
        self.state: dict[str, dict[str, Tensor]] = {}

    @torch.no_grad()
    def step(self, names: Iterable[str], lr: float) -> None:
        """Update these parameters from their gradients, and let the gradients go."""
        rows = []
        for name in names:
            parameter = self.parameters[name]
            if parameter.grad is not None:
                state = self._state_of(name)
                maps = [parameter, parameter.grad, state["exp_avg"], state["exp_avg_sq"]]
                # The CPU kernel copies each gradient that is channels_last: two thirds on top of its time.
                if parameter.ndim == 4 and not parameter.is_contiguous():
                    maps = [x.permute(0, 2, 3, 1) for x in maps]
                rows.append((*maps, state["step"]))
                parameter.grad = None
        if rows:
            values, grads, averages, squares, steps = map(list, zip(*rows, strict=True))
            adamw(values, grads, averages, squares, [], steps, fused=True, lr=lr, **self.settings)

    def tensors(self) -> dict[str, Tensor]:
        """The state, as "<parameter name>/<step | exp_avg | exp_avg_sq>"."""
        return {f"{name}/{key}": value for name, state in self.state.items() for key, value in state.items()}

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        for full_name, value in tensors.items():
            name, _, key = full_name.partition("/")
            self._state_of(name)[key].copy_(value)

    def _state_of(self, name: str) -> dict[str, Tensor]:
        if name not in self.state:
            parameter = self.parameters[name]
            self.state[name] = {
                "step": torch.zeros((), device=parameter.device),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }
        return self.state[name]
