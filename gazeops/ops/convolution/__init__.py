"""Convolution on the CPU."""

from gazeops.ops.convolution.formats import RELAYOUT, relayout
from gazeops.ops.convolution.op import (
    CONVOLUTION,
    convolution_norm_act,
    kernel_dtypes,
    kernel_inputs,
    pointwise,
)

__all__ = [
    "CONVOLUTION",
    "RELAYOUT",
    "convolution_norm_act",
    "kernel_dtypes",
    "kernel_inputs",
    "pointwise",
    "relayout",
]
