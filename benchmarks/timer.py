"""Times rival calls in turns, so that drift in the machine's speed reaches all of them alike."""

import math
import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch

Call = Callable[[], object]
Key = TypeVar("Key", bound=Hashable)

_TURN_MS = 20  # a turn repeats a short call for about this long


@dataclass
class Timing:
    median_ms: float
    spread_ms: float  # between the first and third quartiles


def _mean_ms(call: Call, repeats: int, device: torch.device) -> float:
    if device.type == "cpu":
        began = time.perf_counter()
        for _ in range(repeats):
            call()
        return (time.perf_counter() - began) * 1e3 / repeats
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / repeats


def time_in_turns(calls: Mapping[Key, Call], device: torch.device, rounds: int) -> dict[Key, Timing]:
    """Each call must have run once already, so that compiling is over."""
    repeats = {key: math.ceil(_TURN_MS / max(_mean_ms(call, 1, device), 1e-3)) for key, call in calls.items()}
    samples: dict[Key, list[float]] = {key: [] for key in calls}
    for _ in range(rounds):
        for key, call in calls.items():
            samples[key].append(_mean_ms(call, repeats[key], device))
    quartiles = {key: statistics.quantiles(values, method="inclusive") for key, values in samples.items()}
    return {key: Timing(median, high - low) for key, (low, median, high) in quartiles.items()}


def as_graph(call: Call, repeats: int) -> Call:
    """A CUDA graph of `repeats` calls; replaying it leaves out Python and launch costs."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(repeats):
            call()
    torch.cuda.current_stream().wait_stream(stream)
    return graph.replay
