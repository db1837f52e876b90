"""Criss-cross attention, fused and as its two products."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gazeops.ops import kernels
from gazeops.ops.attention.op import check_saved, too_wide
from gazeops.ops.autograd import Gradients, Needs
from gazeops.ops.base import Op
from gazeops.ops.criss_cross import reference
from gazeops.ops.registration import Kernel
from gazeops.ops.tensors import autocast, check_map, check_matches, empty_map
from gazeops.select.calls import Shape


class _Product(Op):
    toolkit = "triton"
    family = "criss_cross"
    batched_inputs = 2


class _Affinity(_Product):
    schema = "criss_cross_affinity(Tensor q, Tensor k) -> Tensor"
    reference = staticmethod(reference.affinity)

    def check(self, q: Tensor, k: Tensor) -> None:
        check_map("q", q)
        check_matches("k", k, q.shape, "q", q)

    def allocate(self, q: Tensor, k: Tensor) -> Tensor:
        return empty_map(q, q.shape[2] + q.shape[3] - 1)

    def backward(self, needs: Needs, grad: Tensor, q: Tensor, k: Tensor) -> Gradients:
        q_needs, k_needs = needs
        if q_needs and k_needs:
            return _affinity_backward(grad, q, k)
        return (AGGREGATE.kernel(grad, k), None) if q_needs else (None, _transposed(grad, q))


class _Aggregate(_Product):
    schema = "criss_cross_aggregate(Tensor weights, Tensor v) -> Tensor"
    reference = staticmethod(reference.aggregate)

    def check(self, weights: Tensor, v: Tensor) -> None:
        check_map("v", v)
        b, _, h, w = v.shape
        check_matches("weights", weights, (b, h + w - 1, h, w), "v", v)

    def shortened(self, shapes: Sequence[Shape], shorten: Callable[[int], int]) -> list[Shape]:
        _, (b, c, h, w) = super().shortened(shapes, shorten)
        return [(b, h + w - 1, h, w), (b, c, h, w)]

    def allocate(self, weights: Tensor, v: Tensor) -> Tensor:
        return empty_map(v)

    def launch(self, weights: Tensor, v: Tensor, out: Tensor, transposed: bool = False) -> None:
        kernels.triton_or_cpu(self.family, v).criss_cross_aggregate(weights, v, transposed, out)

    def backward(self, needs: Needs, grad: Tensor, weights: Tensor, v: Tensor) -> Gradients:
        weights_need, v_needs = needs
        if weights_need and v_needs:
            return _aggregate_backward(grad, weights, v)
        return (AFFINITY.kernel(grad, v), None) if weights_need else (None, _transposed(weights, grad))


class _CrissCrossAttention(Op):
    """The second output is each pixel's log-sum-exp, `lse`, from which backward makes the weights again."""

    schema = "criss_cross_attention(Tensor q, Tensor k, Tensor v, float scale) -> (Tensor, Tensor)"
    toolkit = "triton"
    family = "criss_cross"
    kept_outputs = (0, 1)
    batched_inputs = 3
    reference = staticmethod(reference.attention)

    def check(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> None:
        AFFINITY.check(q, k)
        check_map("v", v)
        b, _, h, w = q.shape
        check_matches("v", v, (b, v.shape[1], h, w), "q", q)

    def unsupported(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> str | None:
        return too_wide(q, q.shape[1])

    def allocate(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        b, _, h, w = v.shape
        return empty_map(v), v.new_empty(b, h, w, dtype=torch.float64)

    def backward(
        self,
        needs: Needs,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float,
        out: Tensor,
        lse: Tensor,
    ) -> Gradients:
        return _backward(grad, q, k, v, out, lse, scale)


AFFINITY = _Affinity()
AGGREGATE = _Aggregate()
CRISS_CROSS_ATTENTION = _CrissCrossAttention()

# Each pixel sums over the pixels that look at it, where aggregation sums over those that it looks at.
_transposed = Kernel(
    "criss_cross_aggregate_transposed(Tensor weights, Tensor v) -> Tensor",
    allocate=AGGREGATE.allocate,
    launch=lambda weights, v, out: AGGREGATE.launch(weights, v, out, transposed=True),
    check=AGGREGATE.check,
    toolkit="triton",
)


def _launch_affinity_backward(grad: Tensor, q: Tensor, k: Tensor, dq: Tensor, dk: Tensor) -> None:
    found = kernels.triton_or_cpu("criss_cross", grad)
    if both := getattr(found, "criss_cross_affinity_backward", None):
        both(grad, q, k, dq, dk)
    else:
        found.criss_cross_aggregate(grad, k, False, dq)
        found.criss_cross_aggregate(grad, q, True, dk)


def _launch_aggregate_backward(
    grad: Tensor, weights: Tensor, v: Tensor, dweights: Tensor, dv: Tensor
) -> None:
    found = kernels.triton_or_cpu("criss_cross", grad)
    if both := getattr(found, "criss_cross_aggregate_backward", None):
        both(grad, weights, v, dweights, dv)
    else:
        found.criss_cross_affinity(grad, v, dweights)
        found.criss_cross_aggregate(weights, grad, True, dv)


def _check_products(weights: Tensor, a: Tensor, b: Tensor) -> None:
    AFFINITY.check(a, b)
    AGGREGATE.check(weights, a)


# On a GPU the two gradients of a product share their reading of `grad`. The CPU has no such kernels.
_affinity_backward = Kernel(
    "criss_cross_affinity_backward(Tensor grad, Tensor q, Tensor k) -> (Tensor, Tensor)",
    allocate=lambda grad, q, k: (empty_map(k), empty_map(q)),
    launch=_launch_affinity_backward,
    check=_check_products,
    toolkit="triton",
)
_aggregate_backward = Kernel(
    "criss_cross_aggregate_backward(Tensor grad, Tensor weights, Tensor v) -> (Tensor, Tensor)",
    allocate=lambda grad, weights, v: (AFFINITY.allocate(grad, v), empty_map(grad)),
    launch=_launch_aggregate_backward,
    check=lambda grad, weights, v: _check_products(weights, grad, v),
    toolkit="triton",
)


def _check_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float
) -> None:
    CRISS_CROSS_ATTENTION.check(q, k, v, scale)
    check_saved(grad, out, lse, v.shape, (v.shape[0], *v.shape[2:]), v)


_backward = Kernel(
    "criss_cross_attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, "
    "float scale) -> (Tensor, Tensor, Tensor)",
    allocate=lambda grad, q, k, v, *_: (empty_map(q), empty_map(k), empty_map(v)),
    check=_check_backward,
    toolkit="triton",
    family="criss_cross",
)


def criss_cross_affinity(q: Tensor, k: Tensor) -> Tensor:
    """The dot products of each pixel's query with the keys of its row and its column.

    Args:
        q: queries, [B, C, H, W].
        k: keys, [B, C, H, W].

    Returns:
        [B, H+W-1, H, W], in q's memory format. For pixel (y, x), slot z < W is pixel (y, z); slot W + i is
        pixel (i, x) if i < y, else (i + 1, x).

    Example:
        >>> q, k = torch.randn(2, 4, 8, 30, 40)
        >>> gazeops.criss_cross_affinity(q, k).shape
        torch.Size([4, 69, 30, 40])
    """
    return AFFINITY(*autocast(q, k))


def criss_cross_aggregate(weights: Tensor, v: Tensor) -> Tensor:
    """Each pixel's weighted sum of the values in its row and its column.

    Args:
        weights: [B, H+W-1, H, W], with the slots of `criss_cross_affinity`.
        v: values, [B, C, H, W].

    Returns:
        [B, C, H, W], in v's memory format.

    Example:
        >>> weights = torch.randn(4, 69, 30, 40).softmax(1)
        >>> gazeops.criss_cross_aggregate(weights, torch.randn(4, 64, 30, 40)).shape
        torch.Size([4, 64, 30, 40])
    """
    return AGGREGATE(*autocast(weights, v))


def criss_cross_attention(q: Tensor, k: Tensor, v: Tensor, scale: float = 1.0) -> Tensor:
    """`aggregate(softmax(scale * affinity(q, k), 1), v)`, without ever storing the weights.

    Args:
        q: queries, [B, Cq, H, W].
        k: keys, [B, Cq, H, W].
        v: values, [B, Cv, H, W].
        scale: a factor on the scores. CCNet has none.

    Returns:
        [B, Cv, H, W], in v's memory format.

    Example:
        >>> q, k = torch.randn(2, 4, 8, 30, 40)
        >>> gazeops.criss_cross_attention(q, k, torch.randn(4, 64, 30, 40)).shape
        torch.Size([4, 64, 30, 40])
    """
    return CRISS_CROSS_ATTENTION(*autocast(q, k, v), float(scale))
