"""Small calls that together reach every launch name of the strip layers' kernels."""

import torch

from gazeops.ops.strips.branches import FROZEN_BRANCHES, LAYER, RELU_LAYER, off_the_corner
from tests.gpu.attention_calls import Call


def _parameter(x):
    """float32 beside any strips, as under autocast, except in the float64 run that gives the true values."""
    return x if x.dtype == torch.float64 else x.float()


def _branch(weight, scale, shift):
    weight, scale, shift = map(_parameter, (weight, scale, shift))
    mean, var = torch.full_like(scale, 0.25), torch.full_like(scale, 1.5)
    return weight / 16, scale, shift, mean, var, scale.new_zeros((), dtype=torch.int64), 0.1


def _layer(x, weight1, weight2, mix, vectors):
    scale1, shift1, scale2, shift2, bias = vectors.flatten(1).contiguous()
    branches = *_branch(weight1, scale1, shift1), *_branch(weight2, scale2, shift2)
    return LAYER(x, *branches, _parameter(mix) / 16, _parameter(bias), 1e-5)


def _relu_layer(x, weight1, weight2, mix, vectors):
    """With parameters in x's dtype, and each channel on one side of the ReLU's corner."""
    scale1, shift1, scale2, shift2, bias = vectors.flatten(1).contiguous()
    branches = *_branch(weight1, scale1, shift1), *_branch(weight2, scale2, shift2)
    cast = [p.to(x.dtype) if torch.is_tensor(p) and p.is_floating_point() else p for p in branches]
    return RELU_LAYER(*off_the_corner(x, *cast, mix / 16, bias, 1e-5))


def _frozen_branches(rows, cols, weight1, weight2, vectors):
    scale1, shift1, scale2, shift2 = vectors
    return FROZEN_BRANCHES(
        rows, cols, *_branch(weight1, scale1, shift1), *_branch(weight2, scale2, shift2), 1e-5
    )


CALLS = [
    Call(
        "strip-layer",
        _layer,
        [(3, 80, 23, 5), (80, 80, 3, 1), (80, 80, 1, 3), (80, 80, 1, 1), (5, 80, 1, 1)],
        layout=torch.channels_last,
    ),
    Call(
        "variant-strip-relu-layer",
        _relu_layer,
        [(2, 80, 9, 8), (80, 80, 3, 1), (80, 80, 1, 3), (80, 80, 1, 1), (5, 80, 1, 1)],
    ),
    Call(
        "strip-branches-tf32",
        _frozen_branches,
        [(3, 48, 23), (3, 48, 5), (16, 48, 3, 1), (16, 48, 1, 3), (4, 16)],
        torch.float32,
        tf32=True,
    ),
]
