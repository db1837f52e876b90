"""The norms, each with the steps beside it, in plain PyTorch."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor


def norm_act(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    mean: Tensor | None,
    var: Tensor | None,
    eps: float,
    relu: bool,
) -> Tensor:
    """With the batch's own statistics unless `mean` and `var` are given."""
    return _act(F.batch_norm(x, mean, var, weight, bias, training=mean is None, eps=eps), residual, relu)


def tracked_norm_act(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    mean: Tensor,
    var: Tensor,
    batches: Tensor,
    momentum: float,
    eps: float,
    relu: bool,
) -> Tensor:
    """With the batch's own statistics, which move the running `mean` and `var`."""
    batches.add_(1)
    return _act(F.batch_norm(x, mean, var, weight, bias, True, momentum, eps), residual, relu)


def pooled_norm_act(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    mean: Tensor,
    var: Tensor,
    batches: Tensor,
    live: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    """A ResNet's stem after its convolution. Unless `live`, the statistics are frozen."""
    return pool(_live_or_frozen(x, None, weight, bias, mean, var, batches, live, momentum, eps, True))


def projected_norm_act(x: Tensor, residual: Tensor | None, kernel: Tensor, *norm: Any) -> Tensor:
    """A 1×1 convolution first."""
    return _live_or_frozen(F.conv2d(x, kernel.to(x.dtype)), residual, *norm)


def _live_or_frozen(*arguments: Any) -> Tensor:
    x, residual, weight, bias, mean, var, batches, live, momentum, eps, relu = arguments
    if live:
        return tracked_norm_act(x, residual, weight, bias, mean, var, batches, momentum, eps, relu)
    return norm_act(x, residual, weight, bias, mean, var, eps, relu)


def added_layer_norm(
    x: Tensor, branch: Tensor, weight: Tensor, bias: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    total = x + branch
    return total, F.layer_norm(total, weight.shape, weight, bias, eps).to(branch.dtype)


def pool(x: Tensor) -> Tensor:
    return F.max_pool2d(x, 3, 2, 1)


def _act(y: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
    y = y if residual is None else y + residual
    return y.relu() if relu else y
