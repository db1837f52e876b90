"""The parts of a model that training can leave as they are."""

from torch import nn

from gazeops.models import GazeModel
from gazeops.models.resnet import Block, ResNet
from gazeops.models.spmcca import MCCA
from gazeops.models.timm_trunk import TimmTrunk
from gazeops.nn import StripPoolGate


def freeze_stems(model: GazeModel) -> None:
    for trunk in model.trunks():
        for parameter in trunk.stem_parameters() if isinstance(trunk, ResNet | TimmTrunk) else ():
            parameter.requires_grad_(False)


def freeze_statistics(model: GazeModel, everywhere: bool) -> None:
    """Puts norms in eval mode: all of them, or those that came with the trunk's weights."""
    for norm in _norms_in(model) if everywhere else _pretrained_norms(model):
        norm.eval()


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
