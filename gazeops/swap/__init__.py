"""Puts the layers of a user's own model on our ops."""

from gazeops.swap.model import accelerate, restore
from gazeops.swap.report import Report

__all__ = ["Report", "accelerate", "restore"]
