"""CCNet's criss-cross attention layer."""

from typing import Any

import torch
from torch import Tensor, nn

from gazeops.backend import current_backend
from gazeops.nn.plain import is_plain_conv
from gazeops.ops.convolution import pointwise
from gazeops.ops.criss_cross import criss_cross_attention


def criss_cross_layer(x: Tensor, layer: Any, gamma: Tensor) -> Tensor:
    """`gamma * attention + x`, for any module with CCNet's `query_conv`, `key_conv` and `value_conv`."""
    convs = layer.query_conv, layer.key_conv, layer.value_conv
    # A 0-dimensional gamma does not promote a half-precision map to float32 under autocast.
    gamma = gamma.view(())
    if current_backend() == "reference" or not all(
        is_plain_conv(c, (1, 1)) and c.bias is not None for c in convs
    ):
        return gamma * criss_cross_attention(*(conv(x) for conv in convs)) + x
    # One projection reads x once. Attention is linear in the values, so gamma can scale their weights.
    query, key, value = convs
    weight = torch.cat([query.weight, key.weight, gamma * value.weight])
    bias = torch.cat([query.bias, key.bias, gamma * value.bias])
    return (
        criss_cross_attention(*pointwise(x, weight, bias).split([conv.out_channels for conv in convs], 1)) + x
    )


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
        return criss_cross_layer(x, self, self.gamma)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if f"{prefix}gamma.scale" in state_dict and f"{prefix}gamma" not in state_dict:
            state_dict[f"{prefix}gamma"] = state_dict.pop(f"{prefix}gamma.scale").reshape(1)
        super()._load_from_state_dict(state_dict, prefix, *args)
