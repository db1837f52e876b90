"""Each candidate setting, at lengths on every side of its tiles. The common op tests reach only defaults."""

import functools

import pytest
import torch

import gazeops
from gazeops.ops import kernels
from tests.ops.harness import assert_accurate, channels_last, results
from tests.ops.triton_target import interpreted

pytest.importorskip("triton")
from gazeops.benchmarks.absent_gpu import each_candidate

criss_cross = functools.partial(gazeops.criss_cross_attention, scale=0.2)


@pytest.fixture(
    params=["hopper", pytest.param("ampere", marks=pytest.mark.thorough)]
    + ["cuda"] * torch.cuda.is_available()
)
def randn(request, monkeypatch):
    """Makes bfloat16 inputs for the interpreter with each kind of GPU's settings, and for a real GPU."""
    generator = torch.Generator().manual_seed(0)
    device = "cuda" if request.param == "cuda" else "cpu"

    def make(*shape):
        return torch.randn(shape, generator=generator).to(device, torch.bfloat16)

    if device == "cuda":
        monkeypatch.setattr("gazeops.ops.attention.whole_lines.available", lambda device: False)
        yield make
    else:
        with interpreted(hopper=request.param == "hopper"):
            yield make


@pytest.fixture
def full_gpu(monkeypatch):
    """Small inputs are then launched as large ones are: a program walks several tiles of keys."""
    monkeypatch.setattr(kernels.triton("attention"), "FULL_GPU", 1)
    monkeypatch.setattr(kernels.triton("criss_cross"), "FULL_GPU", 1)


def assert_every_candidate_accurate(function, inputs, relayout_gradient=None):
    for _ in each_candidate():
        assert_accurate(function, inputs, relayout_gradient)


@pytest.mark.parametrize(("width", "v_width"), [(8, 64), (64, 64), (40, 136), (128, 128), (136, 72)])
@pytest.mark.parametrize(("queries", "keys"), [(80, 81), (81, 144)])
def test_attention(randn, width, v_width, queries, keys, full_gpu):
    inputs = [randn(1, 1, queries, width), randn(1, 1, keys, width), randn(1, 1, keys, v_width)]
    assert_every_candidate_accurate(gazeops.attention, inputs)


@pytest.mark.parametrize(
    ("width", "v_width", "queries", "keys"),
    [(32, 32, 64, 33), (24, 136, 33, 64), (72, 264, 32, 31), (64, 72, 128, 65), (64, 64, 129, 65)],
)
def test_few_sequences_that_just_fill_a_tile(randn, width, v_width, queries, keys):
    inputs = [randn(2, 1, queries, width), randn(2, 1, keys, width), randn(2, 1, keys, v_width)]
    assert_every_candidate_accurate(gazeops.attention, inputs)


@pytest.mark.parametrize("relayout", [channels_last, torch.clone], ids=["nhwc", "nchw"])
@pytest.mark.parametrize(
    ("width", "v_width", "h", "w"),
    [(8, 64, 3, 8), (3, 24, 3, 2), (64, 64, 3, 2), (40, 136, 3, 2), (136, 72, 2, 3)],
)
def test_criss_cross_adds_the_rows_to_the_columns(randn, width, v_width, h, w, relayout):
    inputs = [relayout(randn(1, channels, h, w)) for channels in (width, width, v_width)]
    assert_every_candidate_accurate(criss_cross, inputs, relayout)


@pytest.mark.parametrize(
    ("width", "v_width", "h", "w"), [(8, 64, 2, 72), (8, 64, 2, 65), (40, 72, 2, 65), (40, 72, 2, 136)]
)
def test_nchw_rows_of_several_tiles(randn, width, v_width, h, w):
    assert_accurate(criss_cross, [randn(1, channels, h, w) for channels in (width, width, v_width)])


@pytest.mark.parametrize(("width", "v_width"), [(8, 64), (40, 72)])
def test_nchw_columns_of_several_tiles(randn, width, v_width):
    # Their dv replaces the copy of v, which other programs may still be reading.
    inputs = [randn(1, channels, 65, 1) for channels in (width, width, v_width)]
    assert_every_candidate_accurate(criss_cross, inputs)


@pytest.mark.parametrize("relayout", [channels_last, torch.clone], ids=["nhwc", "nchw"])
def test_a_batch_in_pieces_equals_the_whole(randn, relayout, full_gpu, monkeypatch):
    inputs = [relayout(randn(3, channels, 3, 1)) for channels in (8, 8, 16)]
    whole = results(criss_cross, inputs)
    monkeypatch.setattr(kernels.triton("criss_cross"), "PIECE_BYTES", inputs[2].nbytes // 2)
    tried = set()
    for chosen in each_candidate():
        torch.testing.assert_close(results(criss_cross, inputs), whole)
        tried |= set(chosen.values())
    assert {"whole", "in pieces"} <= tried


@pytest.mark.parametrize("relayout", [channels_last, torch.clone], ids=["nhwc", "nchw"])
def test_products_of_several_tiles(randn, relayout):
    inputs = [relayout(randn(1, 131, 3, 129)), relayout(randn(1, 5, 3, 129))]
    with gazeops.use_backend("native"):
        assert_every_candidate_accurate(gazeops.criss_cross_aggregate, inputs, relayout)


def test_nchw_columns_in_several_groups_and_tiles(randn):
    inputs = [randn(1, 49, 33, 17), randn(1, 33, 33, 17)]
    assert_every_candidate_accurate(gazeops.criss_cross_aggregate, inputs)


def test_a_lines_weights_serve_several_slices(randn, monkeypatch):
    monkeypatch.setattr(kernels.triton("criss_cross").products, "FULL_GPU", 2)
    assert_accurate(gazeops.criss_cross_aggregate, [randn(1, 4, 2, 3), randn(1, 264, 2, 3)])
