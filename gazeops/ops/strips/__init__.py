"""Strip pooling and the gates built from its rows and columns."""

from gazeops.ops.strips.reference import gate as strip_gate
from gazeops.ops.strips.reference import pool as strip_pool

__all__ = ["strip_gate", "strip_pool"]
