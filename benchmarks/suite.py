"""Runs the op benchmarks, and presents the run as a table, JSON and a plot."""

import dataclasses
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from rich.console import Console
from rich.progress import track
from rich.table import Table

from gazeops.benchmarks.cases import find_cases
from gazeops.benchmarks.machine import Machine, default_dtype, measure_machine
from gazeops.benchmarks.ops import Row, run_case
from gazeops.benchmarks.timer import Timing
from gazeops.report.speedups import speedup_plot

COLUMNS = (
    "Op",
    "Shape",
    "gazeops ms",
    "Fastest peer",
    "Peer ms",
    "Speed-up",
    "Target",
    "Floor ms",
    "Peak MB, ours / peer",
)


def _with_spread(timing: Timing) -> str:
    decimals = max(2 - math.floor(math.log10(timing.median_ms)), 0)
    return f"{timing.median_ms:.{decimals}f} ±{timing.spread_ms / 2:.{decimals}f}"


@dataclass
class OpsReport:
    machine: Machine
    dtype: str
    rows: list[Row]

    @property
    def title(self) -> str:
        return f"Forward + backward, {self.dtype}, on {self.machine.hardware}"

    def cells(self) -> list[list[str]]:
        return [
            [
                row.case,
                "×".join(map(str, row.shape)),
                _with_spread(row.ours.step),
                row.peer.name,
                _with_spread(row.peer.step),
                f"{row.speedup:.2f}×",
                f"{row.target:g}× {row.verdict(self.machine)}",
                f"{row.floor_ms(self.machine):.3g}",
                f"{row.ours.peak_mb:.0f} / {row.peer.peak_mb:.0f}",
            ]
            for row in self.rows
        ]

    def notes(self) -> list[str]:
        skipped = {name: why for row in self.rows for name, why in row.unavailable.items()}
        return [f"Peer '{name}' did not run on some shapes: {why}" for name, why in skipped.items()]

    def print(self) -> None:
        table = Table(*COLUMNS, title=self.title, box=None)
        for cells in self.cells():
            table.add_row(*cells)
        # In a log or a narrow terminal, long lines read better than cut cells.
        console = Console(width=200, markup=False, highlight=False)
        console.print(table, *self.notes(), sep="\n")

    def json(self) -> bytes:
        return json.dumps(dataclasses.asdict(self), indent=1).encode()

    def plot(self) -> bytes:
        bars = [
            (f"{op}  {shape}", row.speedup, row.target)
            for (op, shape, *_), row in zip(self.cells(), self.rows, strict=True)
        ]
        return speedup_plot(self.title, bars)


def run_ops(
    device: torch.device, dtype: torch.dtype | None = None, names: Sequence[str] = (), quick: bool = False
) -> OpsReport:
    """Benchmark the named cases, or all. `quick` takes one shape of each, and fewer rounds."""
    dtype = dtype or default_dtype(device)
    jobs = [(case, shape) for case in find_cases(names) for shape in case.shapes_for(device, quick)]
    progress = track(
        jobs, "Compiling the peers, checking and timing", console=Console(stderr=True), auto_refresh=False
    )
    rows = [run_case(case, shape, device, dtype, 5 if quick else 11) for case, shape in progress]
    return OpsReport(measure_machine(device, dtype), str(dtype).removeprefix("torch."), rows)
