"""The places where kernels run under test. A module named `*_target.py` here adds its `TARGET`."""

import contextlib
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

ALL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@dataclass
class Target:
    name: str
    device: str = "cpu"
    dtypes: tuple[torch.dtype, ...] = ALL_DTYPES
    toolkits: tuple[str, ...] = (
        "cuda",
        "triton",
    )  # the ops it takes, by what their GPU kernel is written with
    active: Callable = contextlib.nullcontext  # a context in which the ops reach this target's kernels
    # An emulated GPU is slow, so it runs the tests of the kernels but not those of the Python around them.
    emulated: bool = False


def all_targets():
    targets = [Target("cpu")] + [Target("cuda", "cuda")] * torch.cuda.is_available()
    for path in sorted(Path(__file__).parent.glob("*_target.py")):
        targets.append(importlib.import_module(f"tests.ops.{path.stem}").TARGET)
    return targets
