"""Checks, times and scores a model's training step or inference."""

import functools
import gc
import os
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.utils.flop_counter import FlopCounterMode

from gazeops.benchmarks.memory import peak_bytes
from gazeops.benchmarks.models_check import AnotherResult, Judge
from gazeops.benchmarks.models_contenders import (
    ABLATIONS,
    COMPILED,
    COMPILED_FLOAT32,
    EAGER,
    EAGER_FLOAT32,
    IN_FLOAT32,
    ONNX,
    OURS,
    OURS_COMPILED,
    OURS_FLOAT32,
    PUBLISHED,
    Contender,
    Job,
    Problem,
)
from gazeops.errors import InputError, first_line
from gazeops.models.inference import uses_bfloat16
from gazeops.timing import Timing, time_in_turns

Result = TypeVar("Result")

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


@dataclass
class Entry:
    time: Timing
    # Beyond the weights and Adam's state. None where CUDA graphs or another runtime hide the allocations.
    peak_mb: float | None
    activations_mb: float | None  # the forward pass's peak; None for inference


@dataclass
class Row:
    job: Job
    entries: dict[str, Entry]
    ours: str  # the faster of gazeops with and without compiling; the ratios are its
    over_published: float | None
    over_best: float | None  # against the faster of the tuned peers that ran
    over_best_float32: float | None  # the same with both sides in float32
    over_onnx: float | None  # both in float32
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
        self.flops = 0
        self.entries: dict[str, Entry] = {}
        self.breakdowns: dict[str, dict[str, float]] = {}
        self.unavailable: dict[str, str] = {}
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            self.judge = Judge(problem.contender(PUBLISHED).evidence(), problem.job.task)

    def add(self, names: Sequence[str], rounds: int) -> None:
        found = {name: self._attempt(name, functools.partial(self._checked_and_warm, name)) for name in names}
        ready = {name: contender for name, contender in found.items() if contender}
        calls = {name: functools.partial(self._attempt, name, c.call) for name, c in ready.items()}
        for name, timing in time_in_turns(calls, self.device, rounds).items():
            if entry := self._attempt(name, functools.partial(self._entry, name, ready[name], timing)):
                self.entries[name] = entry

    def _attempt(self, name: str, action: Callable[[], Result]) -> Result | None:
        """A peer may fail at any stage, and ours to compile: for want of a C++ compiler, for one."""
        try:
            return None if name in self.unavailable else action()
        except Exception as error:
            if name in (OURS, OURS_FLOAT32) or (name == OURS_COMPILED and isinstance(error, AnotherResult)):
                raise
            self.unavailable[name] = first_line(error)
            return None

    def _checked_and_warm(self, name: str) -> Contender:
        contender = self.problem.contender(name)
        precision = "float32" if name in IN_FLOAT32 else "tuned"
        self.judge.check(name, precision, contender.evidence(), sets_limits=name in (PUBLISHED, EAGER))
        if name == PUBLISHED:
            with FlopCounterMode(display=False) as counter:
                contender.call()
            self.flops = counter.get_total_flops()
        for _ in range(3 if self.device.type == "cuda" else name != PUBLISHED):
            contender.call()
        return contender

    def _entry(self, name: str, contender: Contender, timing: Timing) -> Entry:
        if contender.replayed:
            # A replay shows neither its ops nor its allocations, and plain calls need its memory.
            contender.replayed.stop()
        if name in (PUBLISHED, OURS):
            # The profiler's own allocations disturb its first pass.
            passes = [_breakdown(contender, self.device) for _ in range(2)]
            self.breakdowns[name] = min(passes, key=lambda parts: sum(parts.values()))
        if name == ONNX or (name == COMPILED and self.device.type == "cuda"):
            return Entry(timing, None, None)
        activations = peak_bytes(contender.forward, self.device) / 1e6 if contender.forward else None
        return Entry(timing, peak_bytes(contender.call, self.device) / 1e6, activations)


def contender_names(job: Job, device: torch.device, quick: bool, ablate: bool = False) -> list[str]:
    """`quick` leaves out those that take minutes to compile."""
    ours_compiles = not quick and device.type == "cuda" and job.task == "train"
    peers = [PUBLISHED, EAGER, *[COMPILED] * (not quick)]
    if device.type == "cpu" and uses_bfloat16("auto", device):
        peers += [EAGER_FLOAT32, *[COMPILED_FLOAT32] * (not quick)]
    if device.type == "cpu" and job.task == "infer" and not quick:
        peers.append(ONNX)
    return [*peers, OURS_FLOAT32, OURS, *[OURS_COMPILED] * ours_compiles, *list(ABLATIONS) * ablate]


def free_memory() -> None:
    """torch.compile keeps its CUDA graphs, and their activations, until it is reset."""
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()


def run_job(problem: Problem, quick: bool = False, ablate: bool = False) -> Row:
    job, names = problem.job, contender_names(problem.job, problem.device, quick, ablate)
    rounds = (3 if quick else 7) * (4 if job.batch == 1 else 1)
    try:
        measurement = _Measurement(problem)
        # On a GPU they go one by one: their graphs would not fit its memory together.
        for group in [names] if problem.device.type == "cpu" else [[name] for name in names]:
            measurement.add(group, rounds)
            free_memory()
    except torch.OutOfMemoryError:
        raise InputError(f"{problem.device} has too little memory for {job.name}; try --only") from None
    ms = {name: entry.time.median_ms for name, entry in measurement.entries.items()}
    ours = min((name for name in (OURS, OURS_COMPILED) if name in ms), key=ms.__getitem__)

    def speedup(*peers: str, of: str = ours) -> float | None:
        return min((ms[name] / ms[of] for name in peers if name in ms and of in ms), default=None)

    in_float32 = (
        (EAGER_FLOAT32, COMPILED_FLOAT32) if uses_bfloat16("auto", problem.device) else (EAGER, COMPILED)
    )

    return Row(
        job,
        measurement.entries,
        ours,
        speedup(PUBLISHED),
        speedup(EAGER, COMPILED),
        speedup(*in_float32, of=OURS_FLOAT32),
        speedup(ONNX, of=OURS_FLOAT32),
        measurement.flops,
        measurement.breakdowns,
        measurement.unavailable,
    )
