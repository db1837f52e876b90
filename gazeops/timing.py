"""Times rival calls in turns, so that drift in the machine's speed reaches all of them alike."""

import math
import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass

import torch

from gazeops.compat import keep_gpu_busy


@dataclass
class Timing:
    median_ms: float
    spread_ms: float  # between the first and third quartiles


def _mean_ms(call: Callable[[], object], repeats: int, device: torch.device, head_start_ms: float) -> float:
    if device.type == "cpu":
        began = time.perf_counter()
        for _ in range(repeats):
            call()
        return (time.perf_counter() - began) * 1e3 / repeats
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    if head_start_ms:
        keep_gpu_busy(head_start_ms)
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / repeats


def time_in_turns[Key: Hashable](
    calls: Mapping[Key, Callable[[], object]],
    device: torch.device,
    rounds: int,
    turn_ms: float = 20,
    without_python: bool = False,
) -> dict[Key, Timing]:
    """Each call must have run once already, so that compiling is over. A turn repeats it for `turn_ms`.

    `without_python` keeps a GPU busy until a whole turn is queued, so that only its own time counts.
    """
    repeats = {
        key: math.ceil(turn_ms / max(_mean_ms(call, 1, device, 0), 1e-3)) for key, call in calls.items()
    }
    samples: dict[Key, list[float]] = {key: [] for key in calls}
    for _ in range(rounds):
        for key, call in calls.items():
            samples[key].append(_mean_ms(call, repeats[key], device, 2 * turn_ms * without_python))
    quartiles = {key: statistics.quantiles(values, method="inclusive") for key, values in samples.items()}
    return {key: Timing(median, high - low) for key, (low, median, high) in quartiles.items()}
