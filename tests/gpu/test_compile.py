"""The Triton kernels compile for each supported GPU, fit it, and use its fast instructions."""

import itertools
import re

import pytest
import torch

import gazeops
from gazeops.ops.attention import gpu_limits, triton_settings
from tests.ops.harness import channels_last

pytest.importorskip("triton")
from tests.gpu.ahead_of_time import SHARED_MEMORY, compiling_for

each_gpu = pytest.mark.parametrize("architecture", SHARED_MEMORY)


def forward_and_backward(function, shapes, dtype=torch.bfloat16, relayout=channels_last):
    inputs = [relayout(torch.empty(shape, dtype=dtype)).requires_grad_() for shape in shapes]
    out = function(*inputs)
    torch.autograd.grad(out, inputs, torch.empty_like(out))


def criss_cross(width, v_width, h, w, *rest):
    shapes = [(1, width, h, w)] * 2 + [(1, v_width, h, w)]
    forward_and_backward(gazeops.criss_cross_attention, shapes, *rest)


def aggregate(width, h, w, *rest):
    """Its backward runs the other two products."""
    forward_and_backward(gazeops.criss_cross_aggregate, [(1, h + w - 1, h, w), (1, width, h, w)], *rest)


def widths_for_every_row(dtype, hopper):
    widths = itertools.product(range(8, gpu_limits.MAX_WIDTH + 1, 8), range(8, 1025, 8))
    return {triton_settings.family(dtype, *pair, "ieee", hopper): pair for pair in widths}.values()


@each_gpu
@pytest.mark.parametrize(("half", "tf32"), [(True, False), (False, False), (False, True)], indirect=["tf32"])
def test_every_configuration_fits(architecture, half, tf32):
    # The two 16-bit types share their settings and sizes, so each GPU is given one of them.
    dtype = (torch.float16 if architecture == 86 else torch.bfloat16) if half else torch.float32
    with compiling_for(architecture) as binaries:
        for widths in widths_for_every_row(dtype, architecture == 90):
            criss_cross(*widths, 2, triton_settings.SINGLE_PASS_KEYS + 16, dtype)
        criss_cross(16, 64, 112, 112, dtype, torch.clone)
        # Aligned sizes take the most shared memory, because their loads are prefetched into it.
        for relayout in (channels_last, torch.clone):
            aggregate(64, 112, 112, dtype, relayout)

    kernels = {"forward", "prepare", "backward", "backward_queries", "transpose", "affinity", "aggregate"}
    assert {binary.name for binary in binaries.values()} == kernels
    for binary in binaries.values():
        assert binary.compiled.metadata.shared <= SHARED_MEMORY[architecture], binary
        assert not re.search(r"\b(atom|red)\.", binary.ptx), binary
        if binary.name != "transpose":
            on_tensor_cores = re.search(r"\b(wgmma\.mma_async|mma\.sync)", binary.ptx) is not None
            assert on_tensor_cores == (half or tf32), binary


@each_gpu
def test_no_spills_at_the_benchmark_shapes(architecture):
    maps = [(64, 112, 112), (64, 56, 56), (256, 112, 112), (512, 97, 97), (512, 129, 257), (512, 14, 14)]
    with compiling_for(architecture) as binaries:
        for tokens in (196, 197, 785):
            forward_and_backward(gazeops.packed_attention, [(1, tokens, 3, 6, 64)])
        for (channels, h, w), relayout in itertools.product(maps, (channels_last, torch.clone)):
            criss_cross(channels // 8, channels, h, w, torch.bfloat16, relayout)
            aggregate(channels, h, w, torch.bfloat16, relayout)
            aggregate(channels // 8, h, w, torch.bfloat16, relayout)
    assert binaries
    assert not [(binary, size) for binary in binaries.values() if (size := binary.spilled_bytes)]


def test_sizes_of_one_and_strides_past_32_bits_compile():
    # Triton makes a constant of every 1, and types an integer by its value; the interpreter minds neither.
    with compiling_for(90) as binaries:
        for h in (1, 2):
            criss_cross(1, 1, h, 1)
            aggregate(1, h, 1)
        far = torch.empty(64, dtype=torch.bfloat16).as_strided((1, 1, 1, 64), (2**32, 2**32, 2**32, 1))
        forward_and_backward(gazeops.attention, [far.shape] * 3, relayout=lambda x: far.detach())
    assert any("i64" in str(binary.compiled.src.signature) for binary in binaries.values())


def test_one_binary_per_kernel_serves_all_sizes_with_wide_loads_and_hoppers_products():
    with compiling_for(90) as binaries:
        for h, w in [(1, 16), (112, 112), (97, 33)]:
            criss_cross(8, 64, h, w)
    assert sorted(binary.name for binary in binaries.values()) == ["backward", "forward", "prepare"]
    for binary in binaries.values():
        assert not re.search(r"(ld|st)\.global\.[bu]16", binary.ptx), binary
        assert "cp.async.cg" in binary.ptx, binary
        assert binary.name == "prepare" or "wgmma.mma_async" in binary.ptx, binary
