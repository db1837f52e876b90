"""Runs the model benchmarks, and presents the run as tables and JSON."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from rich.console import Console
from rich.progress import track
from rich.table import Table

from gazeops.benchmarks.machine import Machine, measure_machine
from gazeops.benchmarks.models import BETWEEN, PARTS, Row, find_jobs, run_job
from gazeops.benchmarks.models_contenders import COMPILED, EAGER, OURS, OURS_FLOAT32, PUBLISHED, Problem
from gazeops.benchmarks.models_epoch import Epoch, time_epoch
from gazeops.models.inference import uses_bfloat16
from gazeops.train.allocator import keep_freed_memory

NAMES = (PUBLISHED, EAGER, COMPILED, OURS_FLOAT32, OURS)


@dataclass
class ModelsReport:
    machine: Machine
    precision: str  # of the tuned peers, and of ours unless it says float32
    rows: list[Row]
    epochs: list[Epoch]

    def tables(self) -> Iterator[Table]:
        times = _table(
            f"Milliseconds on {self.machine.hardware}; tuned is {self.precision}", "Job", *NAMES, "Floor"
        )
        ratios = _table(
            "Speed-up of gazeops", "Job", "over as published", "the same in float32", "over the best PyTorch"
        )
        memory = _table("Peak MB (activations)", "Job", *NAMES)
        parts = _table("Where the milliseconds go, as published → gazeops", "Job", *PARTS, BETWEEN)
        for row in self.rows:
            name, entries = row.job.name, row.entries
            timings = (entries[n].time if n in entries else None for n in NAMES)
            cells = (f"{t.median_ms:.1f} ±{t.spread_ms / 2:.1f}" if t else "-" for t in timings)
            times.add_row(name, *cells, f"{self.machine.floor_ms(row.flops, 0):.1f}")
            in_float32 = entries[PUBLISHED].time.median_ms / entries[OURS_FLOAT32].time.median_ms
            ratios.add_row(
                name, *(f"{ratio:.2f}×" for ratio in (row.over_published, in_float32, row.over_best))
            )
            memory.add_row(name, *(_memory(row, n) for n in NAMES))
            before, after = row.breakdown_ms[PUBLISHED], row.breakdown_ms[OURS]
            parts.add_row(name, *(f"{before[part]:.1f} → {after[part]:.1f}" for part in before))
        yield from (times, ratios, memory, parts)
        if self.epochs:
            epochs = _table(
                "gazeops train",
                "Model",
                "Pixels",
                "Batch",
                "Images/s",
                "Waiting for data",
                "To the first step",
            )
            for e in self.epochs:
                rates = f"{e.images_per_second:.1f}", f"{e.data_wait_fraction:.1%}", f"{e.first_step_s:.1f} s"
                epochs.add_row(e.model, str(e.image_size), str(e.batch), *rates)
            yield epochs

    def print(self) -> None:
        console = Console(width=200, markup=False, highlight=False)
        for table in self.tables():
            console.print(table, "")
        for row in self.rows:
            for name, why in row.unavailable.items():
                console.print(f"'{name}' did not run {row.job.name}: {why}")
        if any(COMPILED not in row.entries for row in self.rows):
            console.print("Where the compiled peer is missing, the best PyTorch is the eager one.")

    def json(self) -> bytes:
        return json.dumps(dataclasses.asdict(self), indent=1).encode() + b"\n"


def _table(title: str, *columns: str) -> Table:
    return Table(*columns, title=title, title_justify="left", box=None)


def _memory(row: Row, name: str) -> str:
    entry = row.entries.get(name)
    if entry is None or entry.peak_mb is None:
        return "-"
    return f"{entry.peak_mb:.0f}" + ("" if entry.activations_mb is None else f" ({entry.activations_mb:.0f})")


def run_models(device: torch.device, words: Sequence[str] = (), quick: bool = False) -> ModelsReport:
    """Benchmark the jobs with these words in their names, or all."""
    jobs = find_jobs(device, words, quick)
    keep_freed_memory()  # for the peers too
    dtype = torch.bfloat16 if uses_bfloat16("auto", device) else torch.float32
    title = "Checking and timing" if quick else "Compiling the peer (minutes a job), checking and timing"
    progress = track(jobs, title, console=Console(stderr=True), auto_refresh=False)
    rows = [run_job(Problem(job, device), quick) for job in progress]
    machine = measure_machine(device, dtype)
    if device.type == "cuda":
        torch.compiler.reset()
        torch.cuda.empty_cache()  # for the training command, which is another process
    trained = {job.model: job for job in reversed(jobs) if job.task == "train"}
    steps = 8 if quick or device.type == "cpu" else 40
    epochs = [
        time_epoch(j.model, j.image_size, j.batch, str(device), steps) for j in reversed(trained.values())
    ]
    return ModelsReport(machine, str(dtype).removeprefix("torch."), rows, epochs)
