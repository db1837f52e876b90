"""Which calls of `scaled_dot_product_attention` our op can stand in for, and the strides that torch gives."""

from typing import Any

import torch
from torch import Tensor

from gazeops.ops.tensors import autocast_dtype
from gazeops.select import rules
from gazeops.swap.rewrites.formats import with_axis_order
from gazeops.swap.rewrites.sites import is_ordinary, pays


def sdpa_arguments(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    scale: Any = None,
    enable_gqa: Any = False,  # makes no difference where the heads are equal, and `fits` asks for that
) -> tuple[Any, ...]:
    """q, k, v, the mask and the scale; and whether the call uses no other option."""
    return query, key, value, attn_mask, scale, dropout_p == 0 and is_causal is False


def broadcasts_to(mask: Tensor, shape: tuple[int, ...]) -> bool:
    sizes = zip(mask.shape[::-1], shape[::-1], strict=False)
    return mask.dim() <= len(shape) and all(n == 1 or n == full for n, full in sizes)


def fits(q: Any, k: Any, v: Any, mask: Any) -> bool:
    if not all(is_ordinary(x) and x.dim() == 4 and x.device == q.device for x in (q, k, v)):
        return False
    (batch, heads, queries, width), keys = q.shape, k.shape[2]
    if k.shape != (batch, heads, keys, width) or v.shape[:3] != k.shape[:3]:
        return False
    if len({autocast_dtype(x) or x.dtype for x in (q, k, v)}) > 1:
        return False
    if mask is None:
        return True
    scores = batch, heads, queries, keys
    return (
        isinstance(mask, Tensor)
        and (mask.dtype == torch.bool or (is_ordinary(mask) and mask.dtype in (torch.float32, q.dtype)))
        and mask.dim() >= 2
        and broadcasts_to(mask, scores)
    )


def beats_sdpa(q: Any, k: Any, v: Any, mask: Any) -> bool:
    """Whether our op fits, and would not just hand the call back to SDPA."""
    if not (fits(q, k, v, mask) and pays(rules.swapped_attention(q, k.shape[2]))):
        return False
    (batch, heads, queries, width), (_, _, keys, v_width) = q.shape, v.shape
    dtype = autocast_dtype(q) or q.dtype
    return pays(
        not (q.is_cpu and rules.attention(dtype, batch * heads, queries, keys, width + v_width, mask))
    )


def with_strides_of_sdpa(out: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """torch's fused kernels order the result's axes as q's. Its plain formula gives a contiguous result."""
    is_fused = all(x.stride(3) == 1 for x in (q, k, v))
    if q.is_cpu:
        takes_mask = mask is None or not (mask.requires_grad or mask.dim() == 3)
        is_fused = is_fused and q.shape[3] == v.shape[3] and takes_mask
    if not is_fused:
        return out.clone(memory_format=torch.contiguous_format)  # also free to be overwritten
    if q.is_cuda and out.dtype == torch.float32:  # only the memory-efficient kernel takes that
        order = [0, 2, 1, 3]
    else:
        order = [0, 1, 2, 3]
        for i, j in ((0, 1), (1, 2), (0, 1)):  # sorted() would fail on a compiler's symbolic strides
            if q.stride(order[i]) < q.stride(order[j]) and q.stride(order[i]) != 0:
                order[i], order[j] = order[j], order[i]
    return with_axis_order(out, order)
