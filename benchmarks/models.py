"""Checks, times and scores a model's training step or inference."""

import os
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from gazeops.benchmarks.memory import peak_bytes
from gazeops.benchmarks.models_contenders import (
    COMPILED,
    EAGER,
    OURS,
    OURS_FLOAT32,
    PUBLISHED,
    Contender,
    Job,
    Problem,
)
from gazeops.benchmarks.timer import Timing, time_in_turns
from gazeops.errors import InputError

JOBS = {
    "cpu": [
        *(Job("spmcca", "train", size, 8) for size in (224, 112)),
        *(Job("cta", "train", size, 4) for size in (224, 112)),
        *(
            Job(model, "infer", size, batch)
            for model in ("spmcca", "cta")
            for size, batch in ((224, 1), (112, 64))
        ),
    ],
    "cuda": [
        Job("spmcca", "train", 448, 16),
        Job("cta", "train", 224, 256),
        *(
            Job(model, "infer", size, batch)
            for model, size in (("spmcca", 448), ("cta", 224))
            for batch in (1, 64)
        ),
    ],
}
# An op belongs to the first part that matches its name.
PARTS = {
    "Adam": "adam",
    "Attention": "attention|softmax",
    "Strip gates": "strip|map_gate",
    "Convolutions and matrix products": "conv|mm$",
    "Norms, activations and additions": "norm|relu|gelu|threshold|clamp_min|::add_?$",
    "Casts and copies": "copy|cat$",
    "Other ops": "",
}
BETWEEN = "Python and launches"
SAME_LOSS, SAME_RADIANS = 0.03, 0.05  # past these, two results are not the same computation


@dataclass
class Entry:
    time: Timing
    # Beyond the weights and Adam's state. None where torch.compile's CUDA graphs hide the allocations.
    peak_mb: float | None
    activations_mb: float | None  # the forward pass's peak; None for inference


@dataclass
class Row:
    job: Job
    entries: dict[str, Entry]
    over_published: float
    over_best: float  # against the faster of the tuned peers that ran
    flops: int  # of the plain layers' convolutions and matrix products
    breakdown_ms: dict[str, dict[str, float]]
    unavailable: dict[str, str]


def find_jobs(device: torch.device, words: Sequence[str] = (), quick: bool = False) -> list[Job]:
    """The jobs with any of these words in their names. Without words, `quick` leaves out the largest."""
    jobs = JOBS[device.type]
    for word in words:
        if not any(word.lower() in job.name for job in jobs):
            raise InputError(
                f"no job has {word!r} in its name; choose from {', '.join(job.name for job in jobs)}"
            )
    if words:
        return [job for job in jobs if any(word.lower() in job.name for word in words)]
    return [
        job for job in jobs if not quick or job.batch == 1 or (job.task == "train" and job.image_size > 112)
    ]


def _check(name: str, found: torch.Tensor, expected: torch.Tensor) -> None:
    allowed = SAME_RADIANS if expected.dim() else SAME_LOSS * expected.item()
    if not (error := (found - expected).abs().max().item()) <= allowed:
        raise AssertionError(f"{name} gives another result: off by {error:.2g}")


def _breakdown(contender: Contender, device: torch.device) -> dict[str, float]:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    with torch.autograd.profiler.profile(
        use_device="cuda" if device.type == "cuda" else None, use_kineto=True
    ) as profile:
        began = time.perf_counter()
        contender.call().cpu()
        total = (time.perf_counter() - began) * 1e3
    # Triton's kernels come under gazeops::; on the CPU the time there is Python's.
    kernels = ("aten::", "gazeops" if device.type == "cuda" else "gazeops_kernels::")
    parts: dict[str, float] = dict.fromkeys(PARTS, 0.0)
    for event in profile.function_events:
        if event.name.startswith(kernels):
            spent = event.self_device_time_total if device.type == "cuda" else event.self_cpu_time_total
            parts[_part_of(event)] += spent / 1e3
    return parts | {BETWEEN: total - sum(parts.values())}


def _part_of(event: Any) -> str:
    outermost = event
    while outermost.cpu_parent:
        outermost = outermost.cpu_parent
    name = "adam" if outermost.name.startswith("Optimizer") else event.name
    return next(part for part, pattern in PARTS.items() if re.search(pattern, name))


class _Measurement:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.device = problem, problem.device
        self.expected: torch.Tensor | None = None
        self.flops = 0
        self.entries: dict[str, Entry] = {}
        self.breakdowns: dict[str, dict[str, float]] = {}
        self.unavailable: dict[str, str] = {}

    def add(self, names: Sequence[str], rounds: int) -> None:
        ready = {name: contender for name in names if (contender := self._checked_and_warm(name))}
        timings = time_in_turns({name: c.call for name, c in ready.items()}, self.device, rounds)
        for name, contender in ready.items():
            if contender.replayed:
                contender.replayed.enabled = False  # a replay shows neither its ops nor its allocations
            if name in (PUBLISHED, OURS):
                # The profiler's own allocations disturb its first pass.
                passes = [_breakdown(contender, self.device) for _ in range(2)]
                self.breakdowns[name] = min(passes, key=lambda parts: sum(parts.values()))
            peak = activations = None
            if not (name == COMPILED and self.device.type == "cuda"):
                peak = peak_bytes(contender.call, self.device) / 1e6
                if self.problem.job.task == "train":
                    activations = peak_bytes(contender.forward, self.device) / 1e6
            self.entries[name] = Entry(timings[name], peak, activations)

    def _checked_and_warm(self, name: str) -> Contender | None:
        try:
            contender = self.problem.contender(name)
            found = contender.call().float().cpu()
            if name == PUBLISHED:
                with FlopCounterMode(display=False) as counter:
                    contender.call()
                self.expected, self.flops = found, counter.get_total_flops()
            for _ in range(3 if self.device.type == "cuda" else name != PUBLISHED):
                contender.call()
        except torch.OutOfMemoryError:
            raise InputError(
                f"{self.device} has too little memory for {self.problem.job.name}; try --only"
            ) from None
        except Exception as error:
            if name != COMPILED:
                raise
            self.unavailable[name] = str(error).strip().partition("\n")[0]  # no C++ compiler, for one
            return None
        assert self.expected is not None
        _check(name, found, self.expected)
        return contender


def run_job(problem: Problem, quick: bool = False) -> Row:
    """`quick` leaves out the compiled peer, which takes minutes to compile."""
    torch.compiler.reset()
    job, measurement = problem.job, _Measurement(problem)
    names = [PUBLISHED, EAGER, *[COMPILED] * (not quick), OURS_FLOAT32, OURS]
    rounds = (3 if quick else 5) * (4 if job.batch == 1 else 1)
    # On a GPU they go one by one: their graphs would not fit its memory together.
    for group in [names] if problem.device.type == "cpu" else [[name] for name in names]:
        measurement.add(group, rounds)
    ms = {name: entry.time.median_ms for name, entry in measurement.entries.items()}
    best = min(ms[EAGER], ms.get(COMPILED, ms[EAGER]))
    return Row(
        job,
        measurement.entries,
        ms[PUBLISHED] / ms[OURS],
        best / ms[OURS],
        measurement.flops,
        measurement.breakdowns,
        measurement.unavailable,
    )
