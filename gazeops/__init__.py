"""Fused criss-cross attention, strip pooling and attention for PyTorch."""

from gazeops import flops, nn
from gazeops.backend import use_backend
from gazeops.ops.attention import attention, packed_attention
from gazeops.ops.criss_cross import criss_cross_affinity, criss_cross_aggregate, criss_cross_attention
from gazeops.ops.strips import strip_gate, strip_pool
from gazeops.swap import accelerate, restore

__all__ = [
    "accelerate",
    "attention",
    "criss_cross_affinity",
    "criss_cross_aggregate",
    "criss_cross_attention",
    "flops",
    "nn",
    "packed_attention",
    "restore",
    "strip_gate",
    "strip_pool",
    "use_backend",
]
