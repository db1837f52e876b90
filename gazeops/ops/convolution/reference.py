"""Convolution from float32 weights, as autocast runs it."""

import torch.nn.functional as F
from torch import Tensor


def convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int, dilation: int
) -> Tensor:
    return F.conv2d(
        x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype), stride, padding, dilation
    )
