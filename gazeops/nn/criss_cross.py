"""CCNet's criss-cross attention layer."""

from typing import Any

import torch
from torch import Tensor, nn

from gazeops.ops.criss_cross import criss_cross_attention


class CrissCrossAttention(nn.Module):
    """`gamma * attention(query_conv(x), key_conv(x), value_conv(x)) + x`, with gamma starting at 0.

    Loads CCNet's state dicts (`gamma`) and mmcv's (`gamma.scale`).
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.query_conv = nn.Conv2d(channels, max(channels // 8, 1), 1)
        self.key_conv = nn.Conv2d(channels, max(channels // 8, 1), 1)
        self.value_conv = nn.Conv2d(channels, channels, 1)
        self.gamma = nn.Parameter(torch.zeros(1))

    def forward(self, x: Tensor) -> Tensor:
        attended = criss_cross_attention(self.query_conv(x), self.key_conv(x), self.value_conv(x))
        # A 0-dimensional gamma does not promote a half-precision map to float32 under autocast.
        return self.gamma.view(()) * attended + x

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if f"{prefix}gamma.scale" in state_dict and f"{prefix}gamma" not in state_dict:
            state_dict[f"{prefix}gamma"] = state_dict.pop(f"{prefix}gamma.scale").reshape(1)
        super()._load_from_state_dict(state_dict, prefix, *args)
