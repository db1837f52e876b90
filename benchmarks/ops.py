"""Checks, times and scores one shape of a case."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gazeops.benchmarks.cases import Case, Shape, Workload
from gazeops.benchmarks.contenders import OURS, Contender, eager_contenders
from gazeops.benchmarks.machine import Machine
from gazeops.benchmarks.memory import peak_bytes
from gazeops.benchmarks.timer import Timing, as_graph, time_in_turns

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
    ours: Entry  # in its faster format
    peer: Entry  # the fastest of all
    speedup: float
    target: float
    flops: float
    moved_bytes: float
    entries: list[Entry]
    unavailable: dict[str, str]  # peers that cannot run this shape here, with the reason

    def floor_ms(self, machine: Machine) -> float:
        return machine.floor_ms(self.flops, self.moved_bytes)

    def verdict(self, machine: Machine) -> str:
        if self.speedup >= self.target:
            return "met"
        return "at the floor" if self.ours.step.median_ms <= 1.25 * self.floor_ms(machine) else "missed"


def _check(contender: Contender, found: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    for a, b in zip(found, expected, strict=True):
        error = ((a.float() - b.float()).norm() / b.float().norm()).item()
        if not error <= _SAME[b.dtype]:
            raise AssertionError(
                f"{contender.name} ({contender.layout}) gives another result: off by {error:.2g}"
            )


class Field:
    """The contenders for a workload that run here. Each is compared with the first as it enters."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.contenders: list[Contender] = []
        self.unavailable: dict[str, str] = {}
        self._expected: Sequence[Tensor] = ()
        for contender in eager_contenders(workload):
            self._enter(contender)

    def add_compiled_peers(self) -> None:
        for peer in [c for c in self.contenders if c.name in self.workload.peers]:
            self._enter(peer.compiled())

    def _enter(self, contender: Contender) -> None:
        try:
            found = contender.step()[: 1 + len(self.workload.inputs)]
        except Exception as error:
            if contender.name == OURS:
                raise
            self.unavailable[contender.name] = str(error).strip().partition("\n")[0]
            return
        self._expected = self._expected or found
        _check(contender, found, self._expected)
        self.contenders.append(contender)


def _entries(working: list[Contender], device: torch.device, rounds: int) -> list[Entry]:
    eager = steps = time_in_turns({c: c.step for c in working}, device, rounds)
    if device.type == "cuda":
        calls = len(working[0].data.copies)
        replays = time_in_turns({c: as_graph(c.step, calls) for c in working}, device, rounds)
        steps = {c: Timing(t.median_ms / calls, t.spread_ms / calls) for c, t in replays.items()}
    forwards = time_in_turns({c: c.forward for c in working}, device, rounds // 2 + 1)
    results = sum(x.nbytes for x in working[0].step())
    peaks = {c: peak_bytes(c.step, device) for c in working}
    return [
        Entry(
            c.name,
            c.layout,
            steps[c],
            eager[c],
            forwards[c],
            peaks[c] / 1e6,
            max(peaks[c] - results, 0) / 1e6,
        )
        for c in working
    ]


def run_case(case: Case, shape: Shape, device: torch.device, dtype: torch.dtype, rounds: int) -> Row:
    torch.manual_seed(0)
    torch.compiler.reset()
    workload = case.build(shape, device, dtype)
    field = Field(workload)
    field.add_compiled_peers()
    entries = sorted(_entries(field.contenders, device, rounds), key=lambda entry: entry.step.median_ms)
    ours = next(entry for entry in entries if entry.name == OURS)
    peer = next(entry for entry in entries if entry.name != OURS)
    return Row(
        case.name,
        case.axes,
        shape,
        ours,
        peer,
        speedup=peer.step.median_ms / ours.step.median_ms,
        target=case.cpu_target if device.type == "cpu" else case.gpu_target,
        flops=workload.flops,
        moved_bytes=workload.elements * dtype.itemsize,
        entries=entries,
        unavailable=field.unavailable,
    )
