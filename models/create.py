"""Networks by name."""

from collections.abc import Callable
from typing import Any

from gazeops.errors import InputError
from gazeops.models.base import GazeModel
from gazeops.models.cta import CTANet, SerialCTANet
from gazeops.models.options import CTAOptions, OwnOptions, options_of
from gazeops.models.own import HOW_TO_GIVE, Network, OwnModel, is_network, name_of
from gazeops.models.spmcca import L2CSNet, SPMCCANet

NETWORKS: dict[str, Callable[..., GazeModel]] = {"spmcca": SPMCCANet, "cta": CTANet, "l2cs": L2CSNet}


def create_model(name: Network, pretrained_trunk: bool = True, **options: Any) -> GazeModel:
    """Build "spmcca", "cta" or "l2cs". `pretrained_trunk` downloads ImageNet weights through timm.

    The options are the fields of the classes in `gazeops.models.options`. In place of a name, your own
    module, its factory or "package.module:factory" is wrapped, so that it takes crops and can be saved.
    """
    network, name = name, str(name_of(name))
    chosen = options_of(name).of(options)
    if isinstance(chosen, OwnOptions):
        if not is_network(network):
            raise InputError(f"{name} is your own model, and no file holds its code; {HOW_TO_GIVE}")
        return OwnModel(name, chosen, network)
    if isinstance(chosen, CTAOptions) and chosen.structure == "serial":
        return SerialCTANet(name, chosen, pretrained_trunk)
    return NETWORKS[name](name, chosen, pretrained_trunk)
