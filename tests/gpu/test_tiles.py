"""Each row of the launch settings, at lengths on every side of its tiles. The common op tests miss some."""

import pytest
import torch

import gazeops
from gazeops.ops import kernels
from tests.ops.harness import assert_accurate, channels_last
from tests.ops.triton_target import interpreted

WIDTHS = [(8, 64), (64, 64), (40, 136), (128, 128), (136, 72)]


@pytest.fixture(params=["hopper", "ampere"] + ["cuda"] * torch.cuda.is_available())
def randn(request):
    """Makes bfloat16 inputs for the interpreter with each kind of GPU's settings, and for a real GPU."""
    generator = torch.Generator().manual_seed(0)
    device = "cuda" if request.param == "cuda" else "cpu"

    def make(*shape):
        return torch.randn(shape, generator=generator).to(device, torch.bfloat16)

    if device == "cuda":
        yield make
    else:
        with interpreted(hopper=request.param == "hopper"):
            yield make


@pytest.mark.parametrize(("width", "v_width"), WIDTHS)
@pytest.mark.parametrize(("queries", "keys"), [(80, 81), (81, 144)])
@pytest.mark.parametrize("single_pass_keys", [512, 0])
def test_attention(randn, width, v_width, queries, keys, single_pass_keys, monkeypatch):
    monkeypatch.setattr(kernels.triton("attention"), "SINGLE_PASS_KEYS", single_pass_keys)
    inputs = [randn(1, 1, queries, width), randn(1, 1, keys, width), randn(1, 1, keys, v_width)]
    assert_accurate(gazeops.attention, inputs)


@pytest.mark.parametrize(("width", "v_width"), WIDTHS[:3])
@pytest.mark.parametrize("single_pass_keys", [512, 0])
def test_criss_cross_adds_the_rows_to_the_columns(randn, width, v_width, single_pass_keys, monkeypatch):
    monkeypatch.setattr(kernels.triton("attention"), "SINGLE_PASS_KEYS", single_pass_keys)
    inputs = [channels_last(randn(1, channels, 3, 2)) for channels in (width, width, v_width)]
    assert_accurate(lambda *xs: gazeops.criss_cross_attention(*xs, scale=0.2), inputs)


def test_nchw_columns_in_several_groups_and_tiles(randn):
    assert_accurate(gazeops.criss_cross_aggregate, [randn(1, 49, 33, 17), randn(1, 33, 33, 17)])
