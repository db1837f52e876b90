"""CTA-Net's spatial attention gives the same on the kernels as in plain PyTorch."""

import torch

import gazeops
from gazeops.models.gates import SpatialAttention


def test_kernels_equal_the_reference():
    torch.manual_seed(0)
    layer = SpatialAttention()
    x = torch.randn(2, 24, 9, 11).to(memory_format=torch.channels_last).requires_grad_()
    grad, found = torch.randn_like(x), {}
    for backend in ("native", "reference"):
        with gazeops.use_backend(backend):
            out = layer(x)
        found[backend] = [out, *torch.autograd.grad(out, [x, *layer.parameters()], grad)]
    assert type(found["native"][0].grad_fn) is not type(found["reference"][0].grad_fn)
    for ours, plain in zip(*found.values(), strict=True):
        torch.testing.assert_close(ours, plain, rtol=0, atol=1e-5 * plain.abs().max().item())
