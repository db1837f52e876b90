"""Compiles what the real launch code would start on a given GPU, with no GPU present."""

import contextlib
import re
import subprocess
import tempfile
import types
from dataclasses import dataclass
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from gazeops.ops import triton_launcher
from tests.ops.triton_target import triton_kernels_on_cpu_tensors

# The most shared memory that one block can have, in bytes.
SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}


@dataclass
class Binary:
    name: str
    settings: tuple
    compiled: triton.compiler.CompiledKernel

    def __repr__(self):
        return f"{self.name} {self.settings}"

    @property
    def ptx(self):
        return self.compiled.asm["ptx"]

    @property
    def spilled_bytes(self):
        with tempfile.NamedTemporaryFile() as cubin:
            cubin.write(self.compiled.asm["cubin"])
            cubin.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
            return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


@contextlib.contextmanager
def compiling_for(architecture):
    """Inside, ops compile their kernels instead of running them. Yields the binaries, by hash."""
    binaries = {}
    run = triton.JITFunction.run

    def compile_only(kernel, *args, warmup, **kwargs):
        compiled = run(kernel, *args, warmup=True, **kwargs)
        binaries[compiled.hash] = Binary(kernel.__name__, args[-1], compiled)

    driver = types.SimpleNamespace(
        get_current_device=lambda: f"sm_{architecture}",  # Triton keeps binaries apart by device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    with (
        triton_kernels_on_cpu_tensors(hopper=architecture == 90),
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(triton_launcher, "_plans", {}),
    ):
        yield binaries
