"""BatchNorm with its residual and ReLU."""

from gazeops.ops.norm.forked import run_forked
from gazeops.ops.norm.op import NORM_ACT, TRACKED_NORM_ACT
from gazeops.ops.norm.pooled import POOLED_NORM_ACT
from gazeops.ops.norm.projected import PROJECTED_NORM_ACT

__all__ = ["NORM_ACT", "POOLED_NORM_ACT", "PROJECTED_NORM_ACT", "TRACKED_NORM_ACT", "run_forked"]
