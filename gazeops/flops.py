"""What `FlopCounterMode` counts for our ops: the products that it would count for their references.

Ops that stand in for child modules need no formula: the counter hooks every module, so those are called.
"""

import functools
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

import gazeops.nn
import gazeops.ops.spatial_attention  # noqa: F401 (these two define the ops)
from gazeops.compat import argument_names, when_imported

Shapes = Any  # an op's arguments by name, with shapes for tensors; `result` has the outputs'


def _attention(queries: int, keys: int, width: int, v_width: int, backward: bool) -> int:
    # Backward computes the scores again, and torch counts that for its own fused attention.
    return 2 * queries * keys * (3 * width + 2 * v_width if backward else width + v_width)


def _separate(a: Shapes, backward: bool = False) -> int:
    return _attention(math.prod(a.q[:3]), a.k[2], a.q[3], a.v[3], backward)


def _packed(a: Shapes, backward: bool = False) -> int:
    batch, tokens, _, heads, width = a.qkv
    return _attention(batch * heads * tokens, tokens, width, width, backward)


def _crossing(x: torch.Size) -> int:
    """One product of each pixel with its row and its column."""
    return 2 * math.prod(x) * (x[2] + x[3])


def _convolution(out: torch.Size, weight: torch.Size) -> int:
    return 2 * out[0] * out[2] * out[3] * math.prod(weight)


FORMULAS: dict[str, Callable[[Shapes], int]] = {
    "attention": _separate,
    "attention_backward": lambda a: _separate(a, backward=True),
    "packed_attention": _packed,
    "packed_attention_backward": lambda a: _packed(a, backward=True),
    "criss_cross_attention": lambda a: _crossing(a.q) + _crossing(a.v),
    "criss_cross_attention_backward": lambda a: 2 * (_crossing(a.q) + _crossing(a.v)),
    "criss_cross_affinity": lambda a: _crossing(a.q),
    "criss_cross_affinity_backward": lambda a: 2 * _crossing(a.q),
    "criss_cross_aggregate": lambda a: _crossing(a.v),
    "criss_cross_aggregate_backward": lambda a: 2 * _crossing(a.v),
    "criss_cross_aggregate_transposed": lambda a: _crossing(a.v),
    "convolution": lambda a: _convolution(a.result, a.weight),
    "convolution_input_gradient": lambda a: _convolution(a.grad, a.weight),
    "convolution_weight_gradient": lambda a: _convolution(a.grad, a.weight),
    "spatial_attention": lambda a: _convolution(a.x, a.weight),
    "spatial_attention_backward": lambda a: 2 * _convolution(a.x, a.weight),
}


def register() -> None:
    from torch.utils.flop_counter import register_flop_formula

    for name, formula in FORMULAS.items():
        op = getattr(torch.ops.gazeops, name)
        register_flop_formula(op)(functools.partial(_count, formula, argument_names(op.default)))


def _count(formula: Callable[[Shapes], int], names: list[str], *arguments: Any, out_shape: Any) -> int:
    return formula(SimpleNamespace(**dict(zip(names, arguments, strict=True)), result=out_shape))


# The counter's module imports Triton, which `import gazeops` must not wait for.
when_imported("torch.utils.flop_counter", register)
