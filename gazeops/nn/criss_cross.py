"""CCNet's criss-cross attention layer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gazeops.backend import current_backend
from gazeops.compat import is_exporting
from gazeops.nn.plain import is_plain_conv
from gazeops.ops.convolution import pointwise
from gazeops.ops.criss_cross import criss_cross_attention
from gazeops.ops.tensors import autocast_dtype, format_of, is_channels_last

_MOST_IN_FLOAT64 = 2048  # elements


def _by_heads(x: Tensor, heads: int) -> Tensor:
    """[B, heads * C, H, W] -> [B * heads, C, H, W], in x's format."""
    if not is_channels_last(x):
        return x.unflatten(1, (heads, -1)).flatten(0, 1)
    pixels = x.permute(0, 2, 3, 1).unflatten(3, (heads, -1))
    return pixels.permute(0, 3, 1, 2, 4).flatten(0, 1).permute(0, 3, 1, 2)


def _attend(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    if heads == 1:
        return criss_cross_attention(q, k, v)
    out = criss_cross_attention(_by_heads(q, heads), _by_heads(k, heads), _by_heads(v, heads))
    out = out.unflatten(0, (v.shape[0], heads))
    if is_channels_last(v):
        return out.permute(0, 3, 4, 1, 2).flatten(3).permute(0, 3, 1, 2)
    return out.flatten(1, 2)


def _project(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    # On a tiny map one rounding of q or k can decide the layer's whole error, and float64 costs little.
    is_tiny = x.is_cpu and not is_exporting() and x.numel() <= _MOST_IN_FLOAT64
    if is_tiny and x.dtype == weight.dtype == torch.float32 and autocast_dtype(x) is None:
        return torch.conv2d(x.double(), weight.double(), bias.double()).to(
            x.dtype, memory_format=format_of(x)
        )
    return pointwise(x, weight, bias)


@torch.fx.wrap
def criss_cross_layer(x: Tensor, convs: Sequence[Any], gamma: Tensor, heads: int = 1) -> Tensor:
    """`gamma * attention + x`, from the convolutions that make the queries, the keys and the values."""
    # A 0-dimensional gamma does not promote a half-precision map to float32 under autocast.
    gamma = gamma.view(())
    if current_backend() == "reference" or not all(
        is_plain_conv(c, (1, 1)) and c.bias is not None for c in convs
    ):
        q, k, v = (conv(x) for conv in convs)
        return gamma * _attend(q, k, v, heads) + x
    # One projection reads x once. Attention is linear in the values, so gamma can scale their weights.
    query, key, value = convs
    weight = torch.cat([query.weight, key.weight, gamma * value.weight])
    bias = torch.cat([query.bias, key.bias, gamma * value.bias])
    q, k, v = _project(x, weight, bias).split([conv.out_channels for conv in convs], 1)
    return _attend(q, k, v, heads) + x


class CrissCrossAttention(nn.Module):
    """`gamma * attention(query_conv(x), key_conv(x), value_conv(x)) + x`, with gamma starting at 0.

    Each of the `heads` attends with its own share of the channels. Its queries and keys are `reduction` times
    narrower than its values. Loads CCNet's state dicts (`gamma`) and mmcv's (`gamma.scale`).
    """

    heads = 1  # for a pickled layer that has none

    def __init__(self, channels: int, heads: int = 1, reduction: int = 8) -> None:
        super().__init__()
        if heads < 1 or channels % heads:
            raise ValueError(f"channels ({channels}) must be a multiple of heads ({heads})")
        if reduction < 1:
            raise ValueError(f"reduction must be at least 1, got {reduction}")
        self.heads = heads
        narrow = heads * max(channels // heads // reduction, 1)
        self.query_conv = nn.Conv2d(channels, narrow, 1)
        self.key_conv = nn.Conv2d(channels, narrow, 1)
        self.value_conv = nn.Conv2d(channels, channels, 1)
        self.gamma = nn.Parameter(torch.zeros(1))

    def forward(self, x: Tensor) -> Tensor:
        return criss_cross_layer(x, (self.query_conv, self.key_conv, self.value_conv), self.gamma, self.heads)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if f"{prefix}gamma.scale" in state_dict and f"{prefix}gamma" not in state_dict:
            state_dict[f"{prefix}gamma"] = state_dict.pop(f"{prefix}gamma.scale").reshape(1)
        super()._load_from_state_dict(state_dict, prefix, *args)
