"""Small pieces of the networks, in the form that is fastest for each memory format."""

from torch import Tensor, nn

from gazeops.backend import current_backend
from gazeops.ops.convolution import CONVOLUTION, kernel_inputs
from gazeops.ops.tensors import is_channels_last


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return project(x, self.weight, self.bias)


def project(tokens: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, as a 1×1 convolution of the tokens where the kernel takes it."""
    if tokens.is_cpu and current_backend() != "reference":
        pixels = tokens.reshape(-1, tokens.shape[-1], 1, 1)
        if inputs := kernel_inputs(pixels, weight.view(*weight.shape, 1, 1), bias, 1, 0):
            return CONVOLUTION.run_kernel(*inputs).view(*tokens.shape[:-1], weight.shape[0])
    return nn.functional.linear(tokens, weight, bias)


def pixel_mean(x: Tensor) -> Tensor:
    """[B, C, H, W] -> [B, C]."""
    # A mean's gradient is laid out like the view that it was taken of, and mixed formats are slow to add.
    return x.permute(0, 2, 3, 1).mean((1, 2)) if is_channels_last(x) else x.mean((2, 3))


def channel_mean(x: Tensor) -> Tensor:
    """[B, C, H, W] -> [B, 1, H, W]."""
    return (x.permute(0, 2, 3, 1).mean(3) if is_channels_last(x) else x.mean(1))[:, None]
