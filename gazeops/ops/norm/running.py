"""BatchNorm's running statistics, as the ops that update them in their kernels see them."""

from typing import Any

import torch
from torch import Tensor


def kernels_can_track(norm: Any, dtype: torch.dtype = torch.float32) -> bool:
    """Whether a kernel can stand in for this BatchNorm's running averages and its count of batches."""
    mean, var = norm.running_mean, norm.running_var
    return (
        norm.track_running_stats
        and norm.momentum is not None
        and not (mean is None or var is None or norm.num_batches_tracked is None)
        and mean.dtype == var.dtype == dtype
        and mean.is_contiguous()
        and var.is_contiguous()
    )


def mark_counted(batches: Tensor) -> None:
    """Tell autograd that a kernel writes the count.

    The averages keep their version, as they do in torch's own batch_norm: that saves them for a backward
    which does not read them, and a new version would stop it.
    """
    torch.autograd.graph.increment_version(batches)
