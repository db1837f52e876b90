"""Swapped layers on a real GPU, where SDPA has other back ends and so other strides."""

import itertools

import pytest
import torch
from torch import nn

from gazeops.benchmarks.originals import CoordAtt, CrissCross, SPBlock
from gazeops.benchmarks.segmenters import Bottleneck
from tests.accelerate.helpers import (
    FORMATS,
    Attention,
    Untraceable,
    assert_same_step,
    drawn,
    runs_our_ops,
    swapped_and_original,
)

DEVICE = "cuda"
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def without_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def on_the_device(layer):
    return [each.to(DEVICE) for each in swapped_and_original(layer)]


@pytest.mark.parametrize("make", [CrissCross, SPBlock, CoordAtt, lambda c: Bottleneck(c, 16, 1, 2, True)])
@pytest.mark.parametrize("layout", FORMATS)
def test_layers_on_maps(make, layout):
    layer, original = (each.to(memory_format=layout) for each in on_the_device(make(64)))
    x = drawn(2, 64, 9, 11).to(DEVICE, memory_format=layout)
    assert_same_step(layer, original, x)
    assert runs_our_ops(layer, x)


@pytest.mark.parametrize("make", [Attention, Untraceable, lambda: nn.TransformerEncoderLayer(32, 2, 8, 0.0)])
def test_attentions(make):
    layer, original = on_the_device(make())
    x = drawn(2, 13, 32).to(DEVICE)
    assert_same_step(layer, original, x)
    assert runs_our_ops(layer, x)


@pytest.mark.parametrize("order", [(*outer, 3) for outer in itertools.permutations(range(3))])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_result_has_the_strides_that_sdpa_gives(order, dtype):
    class Plain(nn.Module):
        def forward(self, x):
            return nn.functional.scaled_dot_product_attention(x, x, x)

    x = drawn(2, 3, 5, 16).to(DEVICE, dtype).permute(order).contiguous()
    x = x.permute([order.index(axis) for axis in range(4)])
    layer, original = on_the_device(Plain())
    assert layer(x).stride() == original(x).stride()
