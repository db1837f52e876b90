"""What is benchmarked. Every module here lists its cases in `CASES`."""

import importlib
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gazeops.errors import InputError

type Shape = tuple[int, ...]
type Function = Callable[..., Any]


@dataclass
class Workload:
    """One shape of a case. Every function takes `inputs` and gives the same result."""

    inputs: list[Tensor]
    ours: Function
    peers: dict[str, Function]  # each is also timed under torch.compile; results are checked by the first
    flops: float  # forward + backward, with nothing recomputed
    elements: float  # that forward + backward must read and write
    parameters: Sequence[Tensor] = ()  # backward also computes the gradients of these
    eager_peers: dict[str, Function] = field(default_factory=dict)  # timed only as they are
    maps: bool = True  # the inputs are feature maps, so both memory formats are timed
    compiled_peers: dict[str, Function] = field(default_factory=dict)  # timed only under torch.compile
    ablations: dict[str, list[str]] = field(default_factory=dict)  # ours is also timed without these ops


@dataclass
class Case:
    name: str
    axes: str  # what the numbers of a shape mean, batch first
    shapes: list[Shape]  # at a GPU's batch size; the first is the one that --quick takes
    build: Callable[[Shape, torch.device, torch.dtype], Workload]
    cpu_target: float  # speed-up over the fastest peer
    gpu_target: float
    cpu_divisor: int = 4  # a CPU takes batches this much smaller

    def shapes_for(self, device: torch.device, quick: bool = False) -> list[Shape]:
        divisor = self.cpu_divisor if device.type == "cpu" else 1
        return [(max(b // divisor, 1), *rest) for b, *rest in self.shapes[: 1 if quick else None]]


def find_cases(names: Sequence[str] = ()) -> list[Case]:
    """The cases with these names, or all of them."""
    modules = [importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)]
    cases = {case.name: case for module in modules for case in module.CASES}
    if unknown := [name for name in names if name not in cases]:
        raise InputError(f"no benchmark is named {unknown[0]!r}; choose from {', '.join(cases)}")
    return [cases[name] for name in names or cases]
