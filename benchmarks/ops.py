"""Checks, times and scores one shape of a case."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gazeops.benchmarks.capture import as_graph
from gazeops.benchmarks.cases import Case, Shape, Workload
from gazeops.benchmarks.contenders import OURS, Contender, eager_contenders
from gazeops.benchmarks.machine import Machine
from gazeops.benchmarks.memory import peak_bytes
from gazeops.errors import first_line
from gazeops.timing import Timing, time_in_turns

# Relative error, in norm, past which two results are not the same computation.
_SAME = {torch.float32: 5e-3, torch.float16: 3e-2, torch.bfloat16: 1e-1}


@dataclass
class Entry:
    name: str
    layout: str
    step: Timing  # forward + backward; on a GPU, by CUDA graph replay
    eager_step: Timing  # the same as plain calls; on a CPU, equal to `step`
    forward: Timing
    peak_mb: float
    working_mb: float  # the peak less the output and the gradients


@dataclass
class Row:
    case: str
    axes: str
    shape: Shape
    layout: str  # of both sides; empty where the inputs are no maps
    ours: Entry
    peer: Entry  # the fastest
    speedup: float
    target: float
    flops: float
    moved_bytes: float
    entries: list[Entry]
    unavailable: dict[str, str]  # peers that failed on this shape or gave another result, with the reason

    def floor_ms(self, machine: Machine) -> float:
        return machine.floor_ms(self.flops, self.moved_bytes)


def _check(contender: Contender, found: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    for a, b in zip(found, expected, strict=True):
        error = ((a.float() - b.float()).norm() / b.float().norm()).item()
        if not error <= _SAME[b.dtype]:
            raise AssertionError(
                f"{contender.name} ({contender.layout}) gives another result: off by {error:.2g}"
            )


class NoPeer(Exception):
    """Every peer failed, so there is nothing to compare with."""


class Field:
    """The contenders for a workload. A peer that fails at any stage drops out; our failure is raised."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.contenders: list[Contender] = []
        self.unavailable: dict[str, str] = {}
        self._expected: Sequence[Tensor] = ()
        self._entrants = list(eager_contenders(workload))
        self._enter([c for c in self._entrants if c.name not in workload.compiled_peers])

    def add_compiled_peers(self) -> None:
        names = self.workload.peers | self.workload.compiled_peers
        self._enter([c.compiled() for c in self._entrants if c.name in names])

    def _enter(self, contenders: Sequence[Contender]) -> None:
        self.contenders += contenders
        for contender in contenders:
            self._attempt(contender, functools.partial(self._compare, contender))

    def _compare(self, contender: Contender) -> None:
        found = contender.step()[: 1 + len(self.workload.inputs)]
        _check(contender, found, self._expected or found)
        self._expected = self._expected or found

    def _attempt[Result](self, contender: Contender, action: Callable[[], Result]) -> Result | None:
        try:
            return action() if contender in self.contenders else None
        except Exception as error:
            if contender.name.startswith(OURS):
                raise
            self.unavailable[contender.name] = first_line(error)
            self.contenders.remove(contender)
            return None

    def _each[Result](self, action: Callable[[Contender], Result]) -> dict[Contender, Result]:
        results = {c: self._attempt(c, functools.partial(action, c)) for c in list(self.contenders)}
        return {c: result for c, result in results.items() if result is not None}

    def _time(
        self, calls: Mapping[Contender, Callable[[], object]], device: torch.device, rounds: int
    ) -> dict[Contender, Timing]:
        guarded = {c: functools.partial(self._attempt, c, call) for c, call in calls.items()}
        return time_in_turns(guarded, device, rounds)

    def measure(self, device: torch.device, rounds: int) -> list[Entry]:
        eager = steps = self._time(self._each(lambda c: c.step), device, rounds)
        if device.type == "cuda":
            calls = len(self._entrants[0].data.copies)
            replays = self._time(self._each(lambda c: as_graph(c.step, calls, device)), device, rounds)
            steps = {c: Timing(t.median_ms / calls, t.spread_ms / calls) for c, t in replays.items()}
        forwards = self._time(self._each(lambda c: c.forward), device, rounds // 2 + 1)
        results = sum(x.nbytes for x in self._entrants[-1].step())
        peaks = self._each(lambda c: peak_bytes(c.step, device))
        return [
            Entry(c.name, c.layout, steps[c], eager[c], forwards[c], peak / 1e6, max(peak - results, 0) / 1e6)
            for c, peak in peaks.items()
        ]


def run_case(case: Case, shape: Shape, device: torch.device, dtype: torch.dtype, rounds: int) -> list[Row]:
    """A row for each layout."""
    torch.manual_seed(0)
    torch.compiler.reset()
    workload = case.build(shape, device, dtype)
    field = Field(workload)
    field.add_compiled_peers()
    measured, rows = sorted(field.measure(device, rounds), key=lambda entry: entry.step.median_ms), []
    for layout in sorted({entry.layout for entry in measured}, reverse=True):
        entries = [entry for entry in measured if entry.layout == layout]
        ours = next(entry for entry in entries if entry.name == OURS)
        peer = next((entry for entry in entries if not entry.name.startswith(OURS)), None)
        if peer is None:
            raise NoPeer("; ".join(f"{name}: {why}" for name, why in field.unavailable.items()))
        rows.append(
            Row(
                case.name,
                case.axes,
                shape,
                layout,
                ours,
                peer,
                speedup=peer.step.median_ms / ours.step.median_ms,
                target=case.cpu_target if device.type == "cpu" else case.gpu_target,
                flops=workload.flops,
                moved_bytes=workload.elements * dtype.itemsize,
                entries=entries,
                unavailable=field.unavailable,
            )
        )
    return rows
