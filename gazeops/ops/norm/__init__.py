"""BatchNorm with its residual and ReLU, and LayerNorm with its residual."""

from gazeops.ops.norm.forked import run_forked
from gazeops.ops.norm.layer import ADDED_LAYER_NORM
from gazeops.ops.norm.op import NORM_ACT, TRACKED_NORM_ACT
from gazeops.ops.norm.pooled import POOLED_NORM_ACT
from gazeops.ops.norm.projected import PROJECTED_NORM_ACT

__all__ = [
    "ADDED_LAYER_NORM",
    "NORM_ACT",
    "POOLED_NORM_ACT",
    "PROJECTED_NORM_ACT",
    "TRACKED_NORM_ACT",
    "run_forked",
]
