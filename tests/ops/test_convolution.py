"""The convolution's windows, methods, parameter gradients and inference epilogue."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from gazeops.accuracy import check_tensor, size_of
from gazeops.ops.convolution import CONVOLUTION, convolution_norm_act, kernel_dtypes
from tests.ops.harness import assert_accurate, channels_last, results
from tests.threads import using_threads

# batch, ins, outs, height, width, window, stride, padding, dilation
DIRECT = [
    (1, 64, 64, 1, 1, (1, 1), 1, 0, 1),
    (3, 128, 320, 11, 17, (1, 1), 1, 0, 1),
    (2, 320, 64, 7, 6, (1, 1), 2, 0, 1),
    (2, 64, 128, 5, 4, (3, 3), 1, 1, 1),
    (1, 192, 64, 9, 8, (3, 3), 2, 1, 1),
    (2, 64, 64, 8, 11, (2, 5), 3, 3, 1),
    (2, 64, 64, 13, 11, (3, 2), 2, 1, 3),
]
WINOGRAD = [
    (3, 64, 64, 21, 19, (3, 3), 1, 1, 1),
    (1, 192, 320, 22, 16, (3, 3), 1, 1, 1),
    (2, 64, 128, 1, 801, (3, 3), 1, 1, 1),
    (2, 64, 128, 25, 19, (3, 3), 1, 2, 2),
]
each_dtype = pytest.mark.parametrize("dtype", kernel_dtypes(), ids=str)


def problem(batch, ins, outs, height, width, window, stride, padding, dilation, dtype=torch.float32):
    torch.manual_seed(0)
    x = channels_last(torch.randn(batch, ins, height, width).relu()).to(dtype)
    weight = channels_last(torch.randn(outs, ins, *window) / (ins * window[0] * window[1]) ** 0.5)
    return lambda *inputs: CONVOLUTION(*inputs, stride, padding, dilation), [x, weight, torch.randn(outs)]


@pytest.fixture
def threads(request):
    with using_threads(request.param):
        yield


@each_dtype
@pytest.mark.parametrize("threads", [1, 5], indirect=True)
@pytest.mark.parametrize("sizes", DIRECT + WINOGRAD, ids=str)
def test_accuracy(sizes, dtype, threads):
    function, inputs = problem(*sizes, dtype)
    assert_accurate(function, inputs)
    assert all(map(torch.equal, results(function, inputs), results(function, inputs)))


@pytest.mark.parametrize("sizes", [*DIRECT[4:], *WINOGRAD[:2]], ids=str)
@each_dtype
@pytest.mark.parametrize("threads", [1, 4], indirect=True)
def test_the_weights_format_changes_no_bit(sizes, dtype, threads):
    function, (x, weight, bias) = problem(*sizes, dtype)
    for other in (weight.contiguous(), weight.mT.contiguous().mT):
        assert all(
            map(torch.equal, results(function, [x, weight, bias]), results(function, [x, other, bias]))
        )


@pytest.mark.parametrize("sizes", [DIRECT[4], WINOGRAD[0]], ids=str)
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_the_weights_gradient_has_the_weights_strides(sizes, memory_format):
    # Autograd would copy any other.
    function, (x, weight, bias) = problem(*sizes)
    weight = weight.contiguous(memory_format=memory_format).requires_grad_()
    assert torch.autograd.grad(function(x, weight, bias).sum(), weight)[0].stride() == weight.stride()


def test_a_dilated_call_passes_opcheck_and_counts_its_products():
    _, (x, weight, bias) = problem(*DIRECT[-1])
    leaves = [t.requires_grad_() for t in (x, weight.contiguous(), bias)]
    torch.library.opcheck(CONVOLUTION.torch_op, (*leaves, *DIRECT[-1][-3:]))
    counts = []
    for function in (CONVOLUTION, F.conv2d):
        with FlopCounterMode(display=False) as counter:
            function(*leaves, *DIRECT[-1][-3:]).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def test_winograd_keeps_nan_in_its_sample():
    function, inputs = problem(*WINOGRAD[0])
    clean = function(*inputs)
    inputs[0][1] = torch.nan
    poisoned = function(*inputs)
    assert poisoned[1].isnan().all()
    assert torch.equal(poisoned[::2], clean[::2])


def test_an_empty_batch_gives_zero_gradients():
    function, inputs = problem(0, *DIRECT[3][1:])
    assert not any(x.any() for x in results(function, inputs))


@each_dtype
@pytest.mark.parametrize("sizes", [DIRECT[2], WINOGRAD[0]], ids=str)
@pytest.mark.parametrize("extras", [False, True])
def test_the_norm_residual_and_relu_are_folded_in(sizes, dtype, extras):
    _, (x, weight, bias) = problem(*sizes, dtype)
    scale, shift, mean = torch.randn(3, len(bias))
    var, bias = torch.rand(len(bias)) + 0.5, bias if extras else None
    residual = torch.randn(F.conv2d(x.float(), weight, bias, *sizes[-3:]).shape).to(dtype) if extras else None

    def plain(maps, norm):
        out = F.conv2d(x.to(maps), weight.to(maps), bias.to(maps) if extras else None, *sizes[-3:])
        out = F.batch_norm(out, *(t.to(norm) for t in (mean, var, scale, shift)), eps=0.1)
        return (out + residual).relu() if extras else out

    found = convolution_norm_act(x, weight, bias, *sizes[-3:], scale, shift, mean, var, 0.1, residual, extras)
    expected, exact = plain(dtype, torch.float32), plain(torch.float64, torch.float64)
    check_tensor("the output", found, expected, exact, False, size_of([x]))


def test_wrong_parameters_are_named():
    _, (x, weight, bias) = problem(*DIRECT[3])
    with pytest.raises(ValueError, match="weight must have shape"):
        CONVOLUTION(x, weight[:, :32], bias, 1, 1, 1)
    with pytest.raises(ValueError, match="bias must have shape"):
        CONVOLUTION(x, weight, bias[:3], 1, 1, 1)
    with pytest.raises(ValueError, match="cannot slide"):
        CONVOLUTION(x[..., :2], weight, bias, 1, 0, 1)
    with pytest.raises(ValueError, match=r"cannot slide .* dilation 3"):
        CONVOLUTION(x, weight, bias, 1, 1, 3)
    with pytest.raises(ValueError, match="dilation must be at least 1"):
        torch.ops.gazeops.convolution(x, weight, bias, 1, 1, 0)
    with pytest.raises(RuntimeError, match="multiples of 64"):
        CONVOLUTION(x, weight[:8], bias[:8], 1, 1, 1)
