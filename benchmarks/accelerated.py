"""Whole models after `accelerate`, against themselves before it."""

import copy
import dataclasses
import functools
import json
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import timm
import torch
from rich.console import Console
from rich.progress import track
from rich.table import Table
from torch import Tensor, nn

import gazeops
from gazeops import diagnostics
from gazeops.benchmarks.contenders import FORMATS
from gazeops.benchmarks.models_check import Judge
from gazeops.benchmarks.segmenters import CCNet, SPNet
from gazeops.errors import InputError
from gazeops.models.files import write_atomically
from gazeops.timing import Timing, time_in_turns
from gazeops.train.allocator import keep_freed_memory

OWN: dict[str, Callable[[], nn.Module]] = {"ccnet": CCNet, "spnet": SPNet}
# The batch on a CPU, and the side of a picture. Any other model of timm's gets the first.
SIZES = {
    "resnet50": (8, 224),
    "ccnet": (2, 193),
    "spnet": (2, 193),
    "deit_small_patch16_224": (8, 224),
    "swin_tiny_patch4_window7_224": (4, 224),
}
GPU_BATCHES = 8  # times as large


@dataclass
class Row:
    model: str
    batch: int
    side: int
    layout: str
    task: str  # "train" is forward + backward; "infer" is forward in eval mode
    before: Timing
    after: Timing
    accelerate_s: float


def _create(name: str) -> nn.Module:
    if name not in OWN and not timm.is_model(name):
        raise InputError(f"there is no model {name!r}; take {', '.join(OWN)} or one of timm's")
    torch.manual_seed(0)
    model = OWN[name]() if name in OWN else timm.create_model(name)
    for parameter in model.parameters():
        if parameter.dim() <= 1 and not parameter.any():  # a gamma of 0 would hide its branch from the check
            nn.init.constant_(parameter, 0.1)
    return model


def _call(model: nn.Module, x: Tensor, task: str) -> dict[str, Tensor]:
    if task == "infer":
        with torch.inference_mode():
            return {"output": model(x)}
    model.zero_grad()
    out = model(x)
    out.square().mean().backward()
    return {"output": out.detach()} | {n: p.grad for n, p in model.named_parameters() if p.grad is not None}


def _evidence(call: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
    torch.manual_seed(1)  # for dropout
    output, *gradients = (x.flatten() for x in call().values())
    return {"output": output} | ({"gradients": torch.cat(gradients)} if gradients else {})


def _rows(name: str, batch: int, side: int, device: torch.device, task: str, rounds: int) -> Iterator[Row]:
    model, x = (
        _create(name).to(device).train(task == "train"),
        torch.randn(batch, 3, side, side, device=device),
    )
    calls, seconds = {}, {}
    for layout, memory_format in FORMATS.items():
        original = copy.deepcopy(model).to(memory_format=memory_format)  # type: ignore[call-overload]
        swapped, began = copy.deepcopy(original), time.perf_counter()
        gazeops.accelerate(swapped, report=None)
        seconds[layout] = time.perf_counter() - began
        for side_name, each in (("before", original), ("after", swapped)):
            calls[side_name, layout] = functools.partial(
                _call, each, x.contiguous(memory_format=memory_format), task
            )
    # How far PyTorch's own two layouts are apart shows what rounding alone does to this model.
    judge = Judge(_evidence(calls["before", "NCHW"]), task)
    judge.check(name, "float32", _evidence(calls["before", "channels_last"]), sets_limits=True)
    for layout in FORMATS:
        judge.check(
            f"{name} after accelerate", "float32", _evidence(calls["after", layout]), sets_limits=False
        )
    times = time_in_turns(calls, device, rounds)
    for layout in FORMATS:
        yield Row(
            name, batch, side, layout, task, times["before", layout], times["after", layout], seconds[layout]
        )


def run_accelerated(
    device: torch.device,
    names: Sequence[str] = (),
    batch: int | None = None,
    side: int | None = None,
    task: str = "train",
    rounds: int = 7,
    path: Path | None = None,
) -> list[Row]:
    """Time these models in float32 and both layouts, print the table, and keep the figures in a JSON file."""
    keep_freed_memory()
    hardware = diagnostics.hardware(device)
    rows: list[Row] = []
    for name in track(
        names or SIZES, "Checking and timing", console=Console(stderr=True), auto_refresh=False
    ):
        usual_batch, usual_side = SIZES.get(name, SIZES["resnet50"])
        usual_batch *= GPU_BATCHES if device.type == "cuda" else 1
        rows += _rows(name, batch or usual_batch, side or usual_side, device, task, rounds)
        if path:
            figures = list(map(dataclasses.asdict, rows))
            found = {"hardware": hardware, "versions": diagnostics.versions(), "rows": figures}
            write_atomically(path, json.dumps(found, indent=1).encode() + b"\n")
    title = f"Milliseconds for forward{' + backward' * (task == 'train')} in float32 on {hardware}"
    columns = "Model", "Input", "Layout", "Before", "After", "Speed-up", "accelerate() took"
    table = Table(*columns, title=title, title_justify="left", box=None)
    for row in rows:
        times = (f"{t.median_ms:.1f} ±{t.spread_ms / 2:.1f}" for t in (row.before, row.after))
        ratio, shape = row.before.median_ms / row.after.median_ms, f"{row.batch}×3×{row.side}×{row.side}"
        table.add_row(row.model, shape, row.layout, *times, f"{ratio:.2f}×", f"{row.accelerate_s:.1f} s")
    Console(width=200, markup=False, highlight=False).print(table)
    return rows
