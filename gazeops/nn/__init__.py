"""Layers on the fused ops."""

from gazeops.nn.attention import SelfAttention
from gazeops.nn.criss_cross import CrissCrossAttention

__all__ = [
    "CrissCrossAttention",
    "SelfAttention",
]
