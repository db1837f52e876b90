"""BatchNorm, a residual and a ReLU in plain PyTorch."""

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
    y = F.batch_norm(x, mean, var, weight, bias, training=mean is None, eps=eps)
    y = y if residual is None else y + residual
    return y.relu() if relu else y
