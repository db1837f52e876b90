"""The CUDA C++ attention kernels, on the host and on a Hopper GPU."""

import functools
from unittest import mock

import pytest
import torch

import gazeops
from tests.ops import cuda_host_target
from tests.ops.harness import assert_accurate, channels_last, results
from tests.ops.test_kernels import all_ones, expanded, misaligned, sliced, transposed
from tests.ops.triton_target import interpreted

pytest.importorskip("triton")
from gazeops.ops import triton_launcher
from gazeops.ops.attention import triton_launch, whole_lines
from gazeops.select import launches

criss_cross = functools.partial(gazeops.criss_cross_attention, scale=0.2)
each_layout = pytest.mark.parametrize("relayout", [channels_last, torch.clone], ids=["nhwc", "nchw"])


@pytest.fixture(params=["cuda_host"] + ["cuda"] * torch.cuda.is_available())
def randn(request, monkeypatch):
    generator = torch.Generator().manual_seed(0)
    device = "cuda" if request.param == "cuda" else "cpu"

    def make(*shape, dtype=torch.bfloat16):
        return torch.randn(shape, generator=generator).to(device, dtype)

    make.device = device
    monkeypatch.setattr(triton_launch, "launch", mock.Mock(side_effect=AssertionError("Triton has run")))
    if device == "cpu":
        monkeypatch.setattr(whole_lines, "available", lambda device: True)
        with interpreted(), cuda_host_target.active():
            yield make
    elif whole_lines.available(0):
        yield make
    else:
        pytest.skip("needs a Hopper GPU")


def maps(randn, batch, width, v_width, h, w, relayout=channels_last, dtype=torch.bfloat16):
    return [relayout(randn(batch, channels, h, w, dtype=dtype)) for channels in (width, width, v_width)]


def many(randn, on_the_host):
    """A batch in which each block takes several lines. The host has one multiprocessor."""
    return on_the_host * (1 if randn.device == "cpu" else 150)


@pytest.mark.parametrize(
    ("length", "width", "v_width", "dtype"),
    [
        (1, 16, 16, torch.bfloat16),
        (16, 128, 328, torch.bfloat16),
        (17, 24, 136, torch.float16),
        (48, 8, 72, torch.bfloat16),
        (49, 32, 32, torch.bfloat16),
        (65, 40, 104, torch.float16),
        (112, 3, 5, torch.bfloat16),
        (128, 128, 8, torch.bfloat16),
        (129, 40, 24, torch.float16),
        (208, 64, 64, torch.bfloat16),
    ],
)
def test_accuracy_of_each_size_of_block(randn, length, width, v_width, dtype):
    assert_accurate(gazeops.attention, [randn(1, 1, length, n, dtype=dtype) for n in (width, width, v_width)])


@pytest.mark.parametrize(("heads", "length", "width"), [(70, 5, 8), (13, 49, 8), (5, 97, 16), (3, 197, 64)])
def test_accuracy_of_blocks_that_take_many_lines(randn, heads, length, width):
    assert_accurate(gazeops.packed_attention, [randn(many(randn, 1), length, 3, heads, width)])


@each_layout
@pytest.mark.parametrize(
    ("width", "v_width", "h", "w"),
    [
        (8, 64, 3, 97),
        (8, 16, 70, 2),
        (3, 10, 18, 17),
        (40, 136, 3, 33),
        (72, 264, 2, 3),
        (2, 5, 1, 9),
        (2, 5, 9, 1),
    ],
)
def test_accuracy_of_criss_cross(randn, width, v_width, h, w, relayout):
    batch = many(randn, 1) // 10 + 1
    assert_accurate(criss_cross, maps(randn, batch, width, v_width, h, w, relayout), relayout)


@pytest.mark.parametrize("relayout", [transposed, sliced, misaligned, expanded])
def test_unusual_strides(randn, relayout):
    assert_accurate(criss_cross, maps(randn, 2, 8, 16, 3, 4, relayout), relayout)
    assert_accurate(gazeops.attention, [relayout(randn(2, 2, 7, 16)) for _ in range(3)], all_ones)


@pytest.mark.parametrize("scale", [-0.5, 0.0])
def test_scale(randn, scale):
    assert_accurate(functools.partial(criss_cross, scale=scale), maps(randn, 1, 8, 16, 3, 5))


@pytest.mark.parametrize("score", [-120, 100_000])
@pytest.mark.parametrize(
    ("function", "shape"), [(criss_cross, (1, 16, 3, 7)), (gazeops.attention, (1, 1, 130, 16))]
)
def test_scores_far_from_zero(randn, function, shape, score):
    size = (abs(score) / 16) ** 0.5
    q, k, v = (randn(*shape, dtype=torch.float16) for _ in range(3))
    inputs = [size + 0.1 * q, score / abs(score) * size + 0.1 * k, v]
    function = functools.partial(function, scale=1.0)
    assert all(x.isfinite().all() for x in results(function, inputs))
    if score < 0:  # padding must not outscore these; for dq, see "Rounding" in docs/gpu-attention.md
        assert_accurate(lambda v: function(*(x.to(v.dtype) for x in inputs[:2]), v), inputs[2:])


@each_layout
def test_nan_stays_in_its_sample_and_inputs_stay_as_they_are(randn, relayout):
    inputs = maps(randn, 12, 8, 16, 3, 4, relayout)
    before = [x.clone() for x in inputs]
    clean = results(criss_cross, inputs)
    assert all(map(torch.equal, inputs, before))
    for x in inputs:
        x[0] = torch.nan
    poisoned = results(criss_cross, inputs)
    assert poisoned[0][0].isnan().all()
    assert all(torch.equal(a[1:], b[1:]) for a, b in zip(clean, poisoned, strict=True))


@pytest.mark.parametrize("in_triton", ["forward", "backward"])
def test_either_kernel_can_be_tritons(randn, in_triton, monkeypatch):
    counted = mock.Mock(side_effect=triton_launcher.launch)
    monkeypatch.setattr(triton_launch, "launch", counted)
    with launches.choosing(
        lambda launch, names: "tiles" if "tiles" in names and in_triton in launch else names[0]
    ):
        assert_accurate(criss_cross, maps(randn, 1, 8, 16, 3, 4))
    assert {call.args[0].__name__ for call in counted.mock_calls} - {"prepare"} == {in_triton}


def test_empty_batch(randn):
    inputs = maps(randn, 0, 8, 16, 3, 4)
    assert [x.shape for x in results(criss_cross, inputs)] == [x.shape for x in (inputs[2], *inputs)]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("randn", ["cuda"], indirect=True)
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (criss_cross, [(8, channels, 112, 112) for channels in (8, 8, 64)]),
        (criss_cross, [(2, channels, 97, 97) for channels in (64, 64, 512)]),
        (gazeops.packed_attention, [(128, 197, 3, 6, 64)]),
    ],
)
def test_runs_are_equal_bit_for_bit(randn, function, shapes):
    inputs = [channels_last(randn(*shape)) for shape in shapes]
    assert_accurate(function, inputs)
    first = results(function, inputs)
    for _ in range(100):
        assert all(map(torch.equal, first, results(function, inputs)))
