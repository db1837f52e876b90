"""The device that this process works on and, under torchrun, the other processes."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn
from torch import Tensor

from gazeops.devices import choose_device
from gazeops.errors import InputError

PATIENCE = timedelta(days=7)  # one machine may have its crops cached while another decodes for hours


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    quiet: bool = False
    patient: Any = None  # the process group for waits that may be long; the steps keep torch's short limit

    def say(self, text: str) -> None:
        if self.rank == 0 and not self.quiet:
            print(text, flush=True)

    @contextlib.contextmanager
    def progress(self, title: str, total: int, done: int = 0) -> Iterator[Callable[[], None]]:
        """A bar on the terminal; yields the function that advances it."""
        console = Console(stderr=True)
        hidden = self.rank > 0 or self.quiet or not console.is_terminal
        columns = (*Progress.get_default_columns(), TimeElapsedColumn())
        with Progress(*columns, console=console, transient=True, disable=hidden) as bar:
            task = bar.add_task(title, total=total, completed=done)
            yield lambda: bar.advance(task)

    @contextlib.contextmanager
    def seeded(self, *keys: int) -> Iterator[None]:
        """Torch's random numbers, such as dropout's, follow from the keys. The caller's are kept."""
        gpus = [self.device] * (self.device.type == "cuda")
        with torch.random.fork_rng(devices=gpus, device_type="cuda"):
            seed = int(np.random.SeedSequence(keys).generate_state(1)[0])
            torch.default_generator.manual_seed(seed)
            if gpus:
                torch.cuda.manual_seed(seed)
            yield

    def sum(self, tensor: Tensor) -> Tensor:
        """Add up all processes' tensors, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def copy_from_main(self, tensor: Tensor) -> None:
        if self.size > 1:
            dist.broadcast(tensor, 0)

    def on_main[T](self, job: Callable[[], T]) -> T:
        """Run `job` in the first process, and give all of them its result or its error.

        Only that process touches the run's folder, so machines need not share a disk.
        """
        if self.size == 1:
            return job()
        outcome: list[Any] = [_attempt(job) if self.rank == 0 else None]
        dist.broadcast_object_list(outcome, 0, self.patient)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]

    def on_each[T](self, job: Callable[[], T]) -> T:
        """Run `job` in every process, and wait for the slowest. An error in one is raised in all."""
        if self.size == 1:
            return job()
        outcome = _attempt(job)
        errors: list[Exception | None] = [None] * self.size
        dist.all_gather_object(errors, outcome if isinstance(outcome, Exception) else None, self.patient)
        for error in filter(None, errors):
            raise error
        return outcome


def _attempt(job: Callable[[], Any]) -> Any:
    try:
        return job()
    except (InputError, OSError) as error:
        return error


@contextlib.contextmanager
def join_world(device: str | torch.device | None = None, quiet: bool = False) -> Iterator[World]:
    size = int(os.environ["WORLD_SIZE"]) if "LOCAL_RANK" in os.environ else 1
    chosen = choose_device(device, size)
    with torch.cuda.device(chosen if chosen.type == "cuda" else -1):
        if size == 1:
            yield World(chosen, quiet=quiet)
            return
        dist.init_process_group("nccl" if chosen.type == "cuda" else "gloo")
        try:
            patient = dist.new_group(timeout=PATIENCE)
            yield World(chosen, dist.get_rank(), size, quiet, patient)
        finally:
            dist.destroy_process_group()
