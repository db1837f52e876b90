"""Each method of the convolution kernels, however their work is shared among threads."""

import functools
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

from gazeops import extension
from gazeops.accuracy import check_tensor, size_of
from tests.threads import using_threads

KERNELS = torch.ops.gazeops_kernels
HAS_BFLOAT16 = extension.instruction_set == "avx512" and torch.cpu._is_avx512_bf16_supported()
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, *[torch.bfloat16] * HAS_BFLOAT16], ids=str)
NAMES = ("the output", "the input's gradient", "the weights' gradient")


class Sizes(NamedTuple):
    batch: int
    ins: int
    outs: int
    height: int
    width: int
    window: int = 3
    stride: int = 1
    padding: int = 1
    dilation: int = 1

    @property
    def steps(self):
        return self.stride, self.padding, self.dilation


DIRECT = {
    "one pixel": Sizes(1, 64, 64, 1, 1, 1, 1, 0),
    "many pixels for one block of weights": Sizes(1, 64, 64, 61, 47, 1, 1, 0),
    "several blocks of weights": Sizes(1, 576, 704, 5, 7, 1, 1, 0),
    "pixels that no tap reaches": Sizes(3, 192, 128, 13, 10, 1, 2, 0),
    "blocks that end within a tap": Sizes(2, 192, 64, 15, 12, 3, 2, 1),
    "too few tiles": Sizes(1, 128, 64, 3, 2),
    "dilated and strided": Sizes(2, 64, 64, 15, 12, 3, 2, 2, 2),
    "taps that read only padding": Sizes(5, 192, 64, 2, 1, 5, 1, 2),
    "pixels that read only padding": Sizes(1, 64, 64, 3, 4, 1, 1, 7),
    "dilated past the map": Sizes(2, 64, 64, 9, 11, 3, 1, 12, 12),
}
WINOGRAD = {
    "ragged tiles": Sizes(3, 64, 64, 21, 19),
    "fewer tiles than channels": Sizes(1, 192, 320, 13, 11),
    "maps smaller than a tile": Sizes(101, 64, 128, 2, 3),
    "more tiles than channels": Sizes(1, 256, 128, 27, 26),
    "dilated": Sizes(2, 64, 128, 25, 25, 3, 1, 4, 4),
    "dilated, with grids of two sizes": Sizes(3, 64, 64, 16, 23, 3, 1, 3, 3),
}
CASES = DIRECT | WINOGRAD


@functools.cache
def problem(sizes, dtype, density=0.5):
    """The input, weights and gradient, with PyTorch's three results in `dtype` and in float64."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape, density=1.0):
        kept = torch.rand(shape, generator=generator) < density
        return (torch.randn(shape, generator=generator) * kept).contiguous(memory_format=torch.channels_last)

    x = random(sizes.batch, sizes.ins, sizes.height, sizes.width, density=density).abs().to(dtype)
    weight = random(sizes.outs, sizes.ins, sizes.window, sizes.window)
    reach = (sizes.window - 1) * sizes.dilation + 1
    sides = [(n + 2 * sizes.padding - reach) // sizes.stride + 1 for n in x.shape[2:]]
    grad = random(sizes.batch, sizes.outs, *sides, density=2 * density).to(dtype)

    def plain(maps, weights):
        leaves = x.to(maps).detach().requires_grad_(), weight.to(weights).detach().requires_grad_()
        out = F.conv2d(leaves[0], leaves[1].to(maps), None, *sizes.steps)
        return out.detach(), *torch.autograd.grad(out, leaves, grad.to(maps))

    return (x, weight, grad), plain(dtype, torch.float32), plain(torch.float64, torch.float64)


def run_kernels(x, weight, grad, *steps):
    """The three results. Each is written amid NaN, which shows an element skipped or a write outside."""
    frames = [t.new_full((t.numel() + 2048,), torch.nan) for t in (grad, x, weight)]
    out, x_grad, weight_grad = (
        frame.as_strided(t.shape, t.stride(), 1024)
        for frame, t in zip(frames, (grad, x, weight), strict=True)
    )
    KERNELS.convolution(x, weight, None, *steps, None, None, None, None, 0.0, None, False, out)
    KERNELS.convolution_input_gradient(grad, weight, *steps, x_grad)
    KERNELS.convolution_weight_gradient(grad, x, *steps, weight_grad)
    assert all(frame[:1024].isnan().all() and frame[-1024:].isnan().all() for frame in frames)
    return out, x_grad, weight_grad


def assert_within_the_rule(found, inputs, plain, exact):
    for index, results in enumerate(zip(NAMES, found, plain, exact, strict=True)):
        check_tensor(*results, index > 0, size_of(inputs))


@each_dtype
@pytest.mark.parametrize("case", CASES)
def test_any_number_of_threads(case, dtype):
    sizes = CASES[case]
    inputs, plain, exact = problem(sizes, dtype)
    runs = []
    for threads in (1, 3, 64):
        with using_threads(threads):
            found, again = (run_kernels(*inputs, *sizes.steps) for _ in range(2))
        assert_within_the_rule(found, inputs, plain, exact)
        assert all(map(torch.equal, found, again))
        runs.append(found)
    # Only the weights' gradient is summed in an order that depends on the threads.
    assert all(torch.equal(found[i], runs[0][i]) for found in runs for i in (0, 1))


@each_dtype
@pytest.mark.parametrize("case", [*WINOGRAD, "too few tiles", "dilated past the map"])
def test_the_cases_reach_their_methods(case, dtype):
    # A map that comes padded is taken tap by tap, which rounds differently from Winograd's method.
    (x, weight, grad), _, _ = problem(CASES[case], dtype)
    dilation = CASES[case].dilation
    padded = F.pad(x, [dilation] * 4).contiguous(memory_format=torch.channels_last)
    same = torch.equal(
        run_kernels(x, weight, grad, 1, dilation, dilation)[0],
        run_kernels(padded, weight, grad, 1, 0, dilation)[0],
    )
    assert same == (case in DIRECT)


@each_dtype
@pytest.mark.parametrize("density", [0.15, 0.01])
def test_winograd_keeps_to_the_rule_on_sparse_maps(density, dtype):
    # Zeros shorten PyTorch's sums, but the transforms fill them in. Tiles of 4×4 fail here.
    inputs, plain, exact = problem(Sizes(2, 128, 64, 28, 28), dtype, density)
    assert_within_the_rule(run_kernels(*inputs, 1, 1, 1), inputs, plain, exact)
