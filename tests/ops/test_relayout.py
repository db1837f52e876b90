"""The copy between NCHW and channels_last changes no value, and gives the gradient the input's format."""

import pytest
import torch

from gazeops.ops.base import KERNEL_DTYPES
from gazeops.ops.convolution import RELAYOUT, relayout
from tests.ops.harness import assert_kernels_check_their_tensors
from tests.threads import using_threads

FORMATS = {True: torch.channels_last, False: torch.contiguous_format}
SHAPES = [(2, 3, 5, 7), (1, 16, 1, 3), (3, 144, 7, 7), (2, 131, 23, 47), (1, 256, 33, 32), (0, 8, 2, 2)]
each_way = pytest.mark.parametrize("channels_last", FORMATS)


def source(shape, channels_last, dtype=torch.float32):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return x.to(dtype, memory_format=FORMATS[not channels_last], copy=True).requires_grad_()


@each_way
@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_values_and_formats(shape, dtype, channels_last):
    x = source(shape, channels_last, dtype)
    with using_threads(3):
        y = RELAYOUT(x, channels_last)
        (grad,) = torch.autograd.grad(y, x, -y.detach())
    assert torch.equal(y, x)
    assert y.is_contiguous(memory_format=FORMATS[channels_last])
    assert torch.equal(grad, -x)
    assert grad.is_contiguous(memory_format=FORMATS[not channels_last])


@each_way
@pytest.mark.parametrize("shape", SHAPES[:4], ids=str)
def test_nothing_is_written_outside(shape, channels_last):
    x = source(shape, channels_last).detach()
    frame = torch.full((x.numel() + 128,), torch.nan)
    out = frame.as_strided(shape, x.contiguous(memory_format=FORMATS[channels_last]).stride(), 64)
    torch.ops.gazeops_kernels.relayout(x, channels_last, out)
    assert torch.equal(out, x)
    assert frame.isnan().sum() == 128


@each_way
def test_slices_and_maps_that_need_no_copy(channels_last):
    x = source((2, 20, 9, 8), channels_last)[:, 2:, ::2]
    y = relayout(x, channels_last)
    assert torch.equal(y, x)
    assert relayout(y, channels_last) is y


def test_second_derivatives():
    x = source(SHAPES[0], True)
    (grad,) = torch.autograd.grad(relayout(x, True).square().sum(), x, create_graph=True)
    assert torch.equal(torch.autograd.grad(grad, x, x.detach())[0], 2 * x)


@each_way
def test_opcheck(channels_last):
    torch.library.opcheck(RELAYOUT.torch_op, (source(SHAPES[0], channels_last), channels_last))


def test_wrong_tensors_are_named(monkeypatch):
    with pytest.raises(ValueError, match="x must have shape"):
        torch.ops.gazeops.relayout(torch.zeros(3, 4), True)
    x = source(SHAPES[0], True).detach()
    with pytest.raises(RuntimeError, match="out must be dense"):
        torch.ops.gazeops_kernels.relayout(x, True, torch.empty_like(x))
    assert_kernels_check_their_tensors(lambda: relayout(x, True), monkeypatch)
