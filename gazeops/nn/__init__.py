"""Layers on the fused ops."""

from gazeops.nn.attention import SelfAttention
from gazeops.nn.coord_attention import CoordAttention
from gazeops.nn.criss_cross import CrissCrossAttention
from gazeops.nn.strips import StripPoolGate

__all__ = [
    "CoordAttention",
    "CrissCrossAttention",
    "SelfAttention",
    "StripPoolGate",
]
