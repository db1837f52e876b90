"""The state dicts that L2CS-Net's own code saves, and MobileGaze's (yakhyo/gaze-estimation) on a ResNet."""

from pathlib import Path
from typing import Any

from torch import Tensor

from gazeops.errors import InputError

BIN_WIDTHS_DEG = {90: 4.0, 60: 3.0, 28: 3.0}  # Gaze360, RT-GENE, MPIIFaceGaze
# By whether blocks have a third convolution, and how many of them layer3 has.
TRUNKS = {
    (False, 2): "resnet18",
    (False, 6): "resnet34",
    (True, 6): "resnet50",
    (True, 23): "resnet101",
    (True, 36): "resnet152",
}
HEADS = {f"fc_{angle}{end}": f"{angle}_head" for angle in ("yaw", "pitch") for end in ("_gaze", "")}


def convert_l2cs(path: Path, content: Any) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A description like the one in our own files, and the weights under our names."""
    if isinstance(content, dict):
        content = content.get("model_state_dict", content)  # as MobileGaze saves it during training
    entries = content.items() if isinstance(content, dict) else ()
    state = {}
    for key, tensor in entries:
        module, _, rest = str(key).removeprefix("module.").partition(".")
        if module != "fc_finetune" and isinstance(tensor, Tensor):
            state[f"{HEADS.get(module, f'trunk.{module}')}.{rest}"] = tensor
    # Hopenet, for head pose, has MobileGaze's names and a third head.
    if "yaw_head.bias" not in state or "trunk.fc_roll.bias" in state:
        raise InputError(f"{path} is neither a gazeops model nor an L2CS-Net checkpoint")
    bins = state["yaw_head.bias"].numel()
    if bins not in BIN_WIDTHS_DEG:
        raise InputError(
            f"{path} has {bins} bins of unknown width; L2CS-Net files with 90, 60 or 28 can be read"
        )
    blocks = sum(key.startswith("trunk.layer3.") and key.endswith(".conv1.weight") for key in state)
    trunk = TRUNKS.get(("trunk.layer1.0.conv3.weight" in state, blocks))
    if trunk is None:
        raise InputError(f"{path} has L2CS-Net's heads, but not on a ResNet-18, 34, 50, 101 or 152")
    description = {
        "model": "l2cs",
        "options": {"image_size": 448, "trunk": trunk, "bins": bins, "bin_width_deg": BIN_WIDTHS_DEG[bins]},
        "framing": {"crop_size": 224, "camera_normalised": bins == 28},
    }
    return description, state
