"""Every candidate setting compiles for each supported GPU, fits it, and uses its fast instructions."""

import ast
import functools
import importlib
import re
from pathlib import Path

import pytest
import torch

import gazeops

pytest.importorskip("triton")
import triton

from gazeops.benchmarks.absent_gpu import SHARED_MEMORY, compiling_for
from gazeops.benchmarks.machine_code import resources
from tests.gpu.benchmark_calls import affinity, aggregate, attention_binaries, criss_cross, other_binaries
from tests.gpu.calls import CALLS, binaries_of, distinct, each_call_on

pytestmark = pytest.mark.usefixtures("unfilled_tensors")
each_gpu = pytest.mark.parametrize("architecture", SHARED_MEMORY)
on_hopper = pytest.mark.parametrize("architecture", [90])


def assert_fits(launch, architecture):
    assert launch.compiled.metadata.shared <= SHARED_MEMORY[architecture], launch
    assert (launch.compiled.metadata.tmem_size or 0) <= 512, launch  # columns of sm_100's tensor memory


@each_call_on(*SHARED_MEMORY)
def test_every_candidate_fits(architecture, name):
    call = CALLS[name]
    for launch in binaries_of(call, architecture):
        assert_fits(launch, architecture)
        code = launch.compiled.asm
        assert not re.search(r"\b(atom|red)\.", code["ptx"]), launch
        on_tensor_cores = re.search(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)", code["ptx"]) is not None
        may_be = call.dtype != torch.float32 or call.tf32
        assert on_tensor_cores == (may_be and "tt.dot" in code["ttir"]), launch


def entry_kernels():
    """The package's @triton.jit functions that no other one calls."""
    kernels, called = set(), set()
    package = Path(gazeops.__file__).parent
    for path in package.glob("ops/**/*.py"):
        if "triton.jit" in path.read_text():
            module = importlib.import_module(".".join(path.relative_to(package.parent).with_suffix("").parts))
            for kernel in vars(module).values():
                if isinstance(kernel, triton.JITFunction):
                    kernels.add(kernel.fn)
                    calls = (node for node in ast.walk(ast.parse(kernel.src)) if isinstance(node, ast.Call))
                    called |= {resolved(node.func, kernel.fn.__globals__) for node in calls}
    return kernels - called


def resolved(name, scope):
    first, *rest = ast.unparse(name).split(".")
    found = functools.reduce(lambda owner, part: getattr(owner, part, None), rest, scope.get(first))
    return found.fn if isinstance(found, triton.JITFunction) else None


@on_hopper
def test_the_calls_reach_every_kernel(architecture):
    reached = {x.compiled.src.fn.fn for call in CALLS.values() for x in binaries_of(call, architecture)}
    assert reached == entry_kernels()


@pytest.mark.thorough
@each_gpu
def test_no_spills_at_the_benchmark_shapes(architecture):
    binaries = attention_binaries(architecture)
    if architecture == 90:  # these kernels have a binary for nearly every shape, which takes long
        binaries += other_binaries(architecture)
    assert binaries
    for launch in binaries:
        assert_fits(launch, architecture)
    spills = [f"{x}: {size}" for x in binaries if (size := resources(x.compiled.asm["cubin"]).spilled_bytes)]
    assert not spills, "\n".join(spills)


@on_hopper
def test_sizes_of_one_and_strides_past_32_bits_compile(architecture):
    # Triton makes a constant of every 1, and types an integer by its value; the interpreter minds neither.
    with compiling_for(architecture) as launches:
        for h in (1, 2):
            criss_cross(1, 1, 1, h, 1)
            aggregate(1, 1, h, 1)
        affinity(1, 1, 1, 1)
        far = torch.empty(64, dtype=torch.bfloat16).as_strided((1, 1, 1, 64), (2**32, 2**32, 2**32, 1))
        out = gazeops.attention(*[far.requires_grad_()] * 3)
        out.backward(torch.empty_like(out))
    assert any("i64" in str(launch.compiled.src.signature) for launch in launches)


@on_hopper
def test_one_binary_per_kernel_serves_all_sizes_with_wide_loads_and_hoppers_products(architecture):
    with compiling_for(architecture) as launches:
        for h, w in [(1, 16), (112, 112), (97, 33)]:
            criss_cross(1, 8, 64, h, w)
    binaries = [launch.compiled for launch in distinct(launches)]
    assert sorted(binary.name for binary in binaries) == ["backward", "forward", "prepare"]
    for binary in binaries:
        assert not re.search(r"(ld|st)\.global\.[bu]16", binary.asm["ptx"]), binary.name
        assert "cp.async.cg" in binary.asm["ptx"], binary.name
        assert binary.name == "prepare" or "wgmma.mma_async" in binary.asm["ptx"], binary.name
