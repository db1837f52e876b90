"""CBAM's spatial attention in plain PyTorch: the specification of the kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor


def pool(x: Tensor) -> Tensor:
    return torch.cat([x.mean(1, keepdim=True), x.amax(1, keepdim=True)], 1)


def padding(weight: Tensor) -> list[int]:
    return [weight.shape[2] // 2, weight.shape[3] // 2]


def gate(pooled: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.conv2d(pooled, weight.to(pooled.dtype), bias.to(pooled.dtype), padding=padding(weight)).sigmoid()


def attention(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return x * gate(pool(x), weight, bias)
