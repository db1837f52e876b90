"""Networks by name."""

from collections.abc import Callable
from typing import Any

from gazeops.models.base import GazeModel
from gazeops.models.cta import CTANet, SerialCTANet
from gazeops.models.options import CTAOptions, options_of
from gazeops.models.spmcca import L2CSNet, SPMCCANet

NETWORKS: dict[str, Callable[..., GazeModel]] = {"spmcca": SPMCCANet, "cta": CTANet, "l2cs": L2CSNet}


def create_model(name: str, pretrained_trunk: bool = True, **options: Any) -> GazeModel:
    """Build "spmcca", "cta" or "l2cs". `pretrained_trunk` downloads ImageNet weights through timm.

    The options are the fields of the classes in `gazeops.models.options`.
    """
    chosen = options_of(name).of(options)
    if isinstance(chosen, CTAOptions) and chosen.structure == "serial":
        return SerialCTANet(name, chosen, pretrained_trunk)
    return NETWORKS[name](name, chosen, pretrained_trunk)
