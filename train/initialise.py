"""Start a network from another's weights, as `--init` does."""

from typing import Any

import torch

from gazeops.errors import InputError
from gazeops.models import GazeModel
from gazeops.models.checkpoint import Stored
from gazeops.models.options import CTAOptions, InputOptions, L2CSOptions, OwnOptions
from gazeops.models.own import OwnModel
from gazeops.models.vit import Encoder
from gazeops.nn import StripPoolGate

TRUNK_OPTIONS = ("trunk", "trunk_width", "vit_width", "structure")


def refuse_other_trunk(name: str, options: InputOptions, start: Stored) -> None:
    ours, theirs = options.model_dump(), start.options.model_dump()
    if any(isinstance(options, kind) != isinstance(start.options, kind) for kind in (CTAOptions, OwnOptions)):
        raise InputError(f"a {name} model cannot start from a {start.name} checkpoint")
    for key in () if isinstance(options, OwnOptions) else TRUNK_OPTIONS:
        if ours.get(key) != theirs.get(key):
            raise InputError(f"the checkpoint to start from has {key}={theirs[key]}, not {ours[key]}")


def initialise(model: GazeModel, start: Stored) -> list[str]:
    """Copy every tensor that means the same in both; returns the names of the parts left as they were.

    Added strip gates and MCCA begin as the exact identity, so the model first gives `start`'s angles.
    """
    ours, theirs = model.options.model_dump(), start.options.model_dump()
    refuse_other_trunk(model.name, model.options, start)
    source, target = dict(start.weights), model.state_dict()
    if isinstance(model.options, L2CSOptions) and any(
        ours[k] != theirs[k] for k in ("bins", "bin_width_deg")
    ):
        source = {key: value for key, value in source.items() if key.startswith("trunk.")}
    if isinstance(model.options, CTAOptions) and ours != theirs:
        for new, old in zip(model.trunks(), start.build().trunks(), strict=True):
            if isinstance(new, Encoder) and isinstance(old, Encoder):
                source["vit.pos_embed"] = old.positions_for(new.grid)
    shared = {
        key: value for key, value in source.items() if key in target and value.shape == target[key].shape
    }
    if not any(name in shared for name, _ in model.named_parameters()):
        raise InputError(f"{start.file} has no weight whose name and shape fit {model.name}")
    model.load_state_dict(shared, strict=False)
    for name, block in () if isinstance(model, OwnModel) else model.named_modules():
        if (
            isinstance(getattr(block, "gate", None), StripPoolGate)
            and f"{name}.gate.conv3.bias" not in shared
        ):
            _cancel_gate(block)
    return list(dict.fromkeys(_part(key) for key in target if key not in shared))


def _part(key: str) -> str:
    if key.startswith("network."):
        return key.split(".")[1]
    return (
        "strip gates" if ".gate." in key else "MCCA" if key.startswith("trunk.after.") else key.split(".")[0]
    )


@torch.no_grad()
def _cancel_gate(block: Any) -> None:
    """Make a new gate a constant, and divide it out of the convolution that follows."""
    block.gate.conv3.weight.zero_()
    following = block.conv3 if hasattr(block, "conv3") else block.conv2
    following.weight /= block.gate.conv3.bias.sigmoid()[:, None, None]
