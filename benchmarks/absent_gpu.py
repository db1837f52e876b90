"""Compiles what the real launch code would start on a given GPU, with no GPU present."""

import contextlib
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from gazeops import extension
from gazeops.ops import kernels, triton_launcher
from gazeops.ops.attention import whole_lines
from gazeops.select import launches

# The most shared memory that one block can have, in bytes, by compute capability.
SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}


def tensors_in(value: Any) -> list[torch.Tensor]:
    """The tensors in nested tuples and lists."""
    if isinstance(value, tuple | list):
        return [x for item in value for x in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


class Launch(NamedTuple):
    compiled: triton.compiler.CompiledKernel
    programs: int
    arguments: tuple[Any, ...]  # the settings come last

    @property
    def tensors(self) -> list[torch.Tensor]:
        return tensors_in(self.arguments)

    def __repr__(self) -> str:
        return f"{self.compiled.name} {self.arguments[-1]}"


@contextlib.contextmanager
def posing_as(architecture: int, driver: Any, cuda_kernels: Any) -> Iterator[None]:
    """Inside, ops take CPU tensors for this GPU's, with stand-ins for Triton's driver and the CUDA C++.

    All attention goes to Triton, as it does in a build without nvcc.
    """
    # Triton keeps binaries apart by device, so each architecture gets a number that no real GPU has.
    driver.get_current_device = lambda: architecture
    driver.get_current_stream = lambda device: 0
    driver.get_current_target = lambda: GPUTarget("cuda", architecture, 32)
    with (
        mock.patch.object(type(triton.runtime.driver), "active", driver),
        mock.patch.multiple(torch.Tensor, is_cuda=True, is_cpu=False),
        mock.patch.multiple(extension, gpu_problem=lambda *_: None, scale_cuda_grids=lambda _: None),
        mock.patch.object(kernels, "compiled", return_value=cuda_kernels),
        mock.patch("torch.cuda.get_device_capability", return_value=divmod(architecture, 10)),
        mock.patch.object(triton_launcher, "_plans", {}),
        mock.patch.object(whole_lines, "available", return_value=False),
    ):
        triton_launcher.is_hopper.cache_clear()
        try:
            yield
        finally:
            triton_launcher.is_hopper.cache_clear()


@contextlib.contextmanager
def compiling_for(architecture: int, cuda_kernels: Any = None) -> Iterator[list[Launch]]:
    """Inside, ops run no kernel, and only compile those in Triton. Yields their launches, in order."""
    found: list[Launch] = []
    run = triton.JITFunction.run

    def compile_only(kernel: Any, *arguments: Any, grid: Sequence[int], warmup: bool, **options: Any) -> None:
        found.append(Launch(run(kernel, *arguments, grid=grid, warmup=True, **options), grid[0], arguments))

    with (
        posing_as(architecture, types.SimpleNamespace(), cuda_kernels or mock.Mock()),
        mock.patch.object(triton.JITFunction, "run", compile_only),
    ):
        yield found


def each_candidate() -> Iterator[dict[str, str]]:
    """Repeats the body of a `for` loop until every launch in it has started with each of its candidates.

    Yields a dict that fills, as the body runs, with that turn's candidate for each launch.
    """
    untried: dict[str, list[str]] = {}
    chosen: dict[str, str] = {}

    def choose(launch: str, names: Sequence[str]) -> str:
        if launch not in chosen:
            left = untried.setdefault(launch, list(names))
            chosen[launch] = left.pop(0) if left else names[0]
        return chosen[launch]

    with launches.choosing(choose):
        yield chosen
        while any(untried[launch] for launch in chosen):
            chosen = {}
            yield chosen
    if missed := {launch: left for launch, left in untried.items() if left}:
        raise RuntimeError(
            f"these candidates were not reached, because their launch depends on another: {missed}"
        )
