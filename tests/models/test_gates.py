"""CTA-Net's attention layers give the same on the kernels as in plain PyTorch."""

import pytest
import torch

import gazeops
from gazeops.models.gates import ChannelAttention, SpatialAttention


@pytest.mark.parametrize(
    "make", [lambda: ChannelAttention(128), SpatialAttention], ids=["channel", "spatial"]
)
def test_kernels_equal_the_reference(make):
    torch.manual_seed(0)
    layer = make()
    x = torch.randn(2, 128, 96, 88).to(memory_format=torch.channels_last).requires_grad_()
    grad, found = torch.randn_like(x), {}
    for backend in ("native", "reference"):
        with gazeops.use_backend(backend):
            out = layer(x)
        found[backend] = [out, *torch.autograd.grad(out, [x, *layer.parameters()], grad)]
    assert type(found["native"][0].grad_fn) is not type(found["reference"][0].grad_fn)
    for ours, plain in zip(*found.values(), strict=True):
        torch.testing.assert_close(ours, plain, rtol=0, atol=1e-5 * plain.abs().max().item())
