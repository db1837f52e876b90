"""Fused criss-cross attention, strip pooling and attention for PyTorch."""

from gazeops import nn
from gazeops.backend import use_backend
from gazeops.ops.attention import attention, packed_attention
from gazeops.ops.criss_cross import criss_cross_affinity, criss_cross_aggregate, criss_cross_attention

__all__ = [
    "attention",
    "criss_cross_affinity",
    "criss_cross_aggregate",
    "criss_cross_attention",
    "nn",
    "packed_attention",
    "use_backend",
]
