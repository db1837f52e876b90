"""The norms' running statistics: which of them training leaves alone, and their last measurement."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from gazeops.models import GazeModel
from gazeops.models.resnet import Block, ResNet
from gazeops.models.spmcca import MCCA
from gazeops.nn import StripPoolGate


def freeze_statistics(model: GazeModel, everywhere: bool) -> None:
    """Puts norms in eval mode: all of them, or those that came with the trunk's weights."""
    for norm in _norms_in(model) if everywhere else _pretrained_norms(model):
        norm.eval()


@torch.no_grad()
def measure_statistics(model: GazeModel, batches: Iterable[tuple[Tensor, ...]]) -> None:
    """Sets the statistics of each norm that is in training mode to their mean over the batches.

    Training leaves those of its last ten batches or so, whose chance mean gaze shifts every prediction.
    """
    norms: list[Any] = [
        norm for norm in _norms_in(model) if norm.training and getattr(norm, "momentum", None)
    ]
    momenta = [norm.momentum for norm in norms]
    # A run that is made longer must go on as one that never stopped here.
    counters = {key: x.clone() for key, x in model.named_buffers() if key.endswith("num_batches_tracked")}
    try:
        for count, images in enumerate(batches if norms else (), 1):
            for norm in norms:
                norm.momentum = 1 / count
            model(*images)
    finally:
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.momentum = momentum
        for key, value in counters.items():
            model.get_buffer(key).copy_(value)


def _pretrained_norms(model: GazeModel) -> set[nn.Module]:
    """In our ResNets, the blocks' main norms, as in L2CS-Net's code; elsewhere, all but those we add."""
    norms: set[nn.Module] = set()
    for trunk in model.trunks() or [model]:
        if isinstance(trunk, ResNet):
            norms.update(*(block.norms() for block in trunk.modules() if isinstance(block, Block)))
        else:
            added = [_norms_in(part) for part in trunk.modules() if isinstance(part, StripPoolGate | MCCA)]
            norms.update(_norms_in(trunk).difference(*added))
    return norms


def _norms_in(module: nn.Module) -> set[nn.Module]:
    return {layer for layer in module.modules() if hasattr(layer, "running_mean")}
