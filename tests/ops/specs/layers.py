"""The convolution and the norm with fixed parameters; test_convolution.py and test_norm.py vary those."""

import functools

import torch
import torch.nn.functional as F

from gazeops.ops.convolution import CONVOLUTION, kernel_dtypes
from gazeops.ops.norm import NORM_ACT
from tests.ops.specs import Spec

GENERATOR = torch.Generator().manual_seed(1)
FILTER = torch.randn(64, 64, 3, 3, generator=GENERATOR) / 24
WEIGHT, BIAS, MEAN = (torch.randn(1024, generator=GENERATOR) for _ in range(3))
VAR = torch.rand(1024, generator=GENERATOR) + 0.5


@functools.cache
def on_gpu(parameter, device):
    """Copied once, because a CUDA graph cannot record a copy from the host."""
    with torch.inference_mode(False):
        return parameter.to(device)


def like(x, *parameters):
    dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
    if x.is_cuda and not torch.compiler.is_compiling():
        parameters = [on_gpu(p, x.device) for p in parameters]
    return [p[: x.shape[-3]].to(x.device, dtype) for p in parameters]


def convolution(x, weight, bias, stride, padding):
    patches = F.pad(x, [padding] * 4).unfold(2, weight.shape[2], stride).unfold(3, weight.shape[3], stride)
    return torch.einsum("bchwrs,kcrs->bkhw", patches, weight) + bias[:, None, None]


def norm_act(x, residual, weight, bias, mean=None, var=None):
    if mean is None:
        mean, var = x.mean((0, 2, 3)), x.var((0, 2, 3), correction=0)
    y = (x.movedim(1, 3) - mean) / (var + 1e-5).sqrt() * weight + bias
    return (y.movedim(3, 1) + residual).clamp(min=0)


NORM_SIZES = [(2, 16, 3, 5), (2, 48, 1, 1), (1, 64, 37, 29), (3, 512, 5, 7)]

SPECS = [
    Spec(
        lambda x: CONVOLUTION(x, *like(x, FILTER, BIAS), 2, 1, 1),
        CONVOLUTION,
        lambda x: convolution(x, *like(x, FILTER, BIAS), 2, 1),
        ("x",),
        lambda b, h, w: [(b, 64, h, w)],
        [(2, 2, 3), (1, 1, 1), (3, 1, 13), (2, 30, 21)],
        constants=(FILTER, BIAS[:64], 2, 1, 1),
        cpu_dtypes=kernel_dtypes(),
    ),
    Spec(
        lambda x, residual: NORM_ACT(x, residual, *like(x, WEIGHT, BIAS), None, None, 1e-5, True),
        NORM_ACT,
        lambda x, residual: norm_act(x, residual, *like(x, WEIGHT, BIAS)),
        ("x", "residual"),
        lambda *shape: [shape] * 2,
        NORM_SIZES,
        constants=(WEIGHT[:16], BIAS[:16], None, None, 1e-5, True),
        mixes_samples=True,
    ),
    Spec(
        lambda x, residual: NORM_ACT(x, residual, *like(x, WEIGHT, BIAS, MEAN, VAR), 1e-5, True),
        NORM_ACT,
        lambda x, residual: norm_act(x, residual, *like(x, WEIGHT, BIAS, MEAN, VAR)),
        ("x", "residual"),
        lambda *shape: [shape] * 2,
        NORM_SIZES,
        constants=(WEIGHT[:16], BIAS[:16], MEAN[:16], VAR[:16], 1e-5, True),
        variant="_frozen",
    ),
]
