"""Runs side by side: the tables and figures of a paper."""

from gazeops.train.compare.errors import compare_errors
from gazeops.train.compare.writing import compare

__all__ = ["compare", "compare_errors"]
