"""Small calls that reach each of the norms' Triton kernels."""

import torch

from gazeops.ops.norm import ADDED_LAYER_NORM, PROJECTED_NORM_ACT
from tests.gpu.attention_calls import Call


def _projected(x, residual, kernel, vectors):
    """bfloat16 maps and float32 parameters, except in the float64 run that gives the true values."""
    if x.dtype != torch.float64:
        x, residual, kernel, vectors = x.bfloat16(), residual.bfloat16(), kernel.float(), vectors.float()
    weight, bias = vectors.flatten(1).contiguous()
    running = torch.zeros_like(bias), torch.ones_like(bias), bias.new_zeros((), dtype=torch.int64)
    return PROJECTED_NORM_ACT(x, residual, kernel / 8, weight, bias, *running, True, 0.1, 1e-5, True)


def _added(x, branch, vectors):
    dtype = torch.promote_types(x.dtype, torch.float32)
    return ADDED_LAYER_NORM(x.to(dtype), branch, *vectors.to(dtype), 1e-6)


_SHAPES = [(2, 128, 7, 11), (2, 256, 7, 11), (256, 128, 1, 1), (2, 256, 1, 1)]
CALLS = [
    Call("variant-projected-norm", _projected, _SHAPES, layout=torch.channels_last),
    Call("variant-layer-norm", _added, [(2, 7, 384), (2, 7, 384), (2, 384)]),
]
