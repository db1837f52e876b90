"""`nn.MultiheadAttention` on our ops."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gazeops.ops.attention import attention, packed_attention
from gazeops.select import rules
from gazeops.swap.rewrites.sites import is_ordinary, pays


def _bias(padding: Any, mask: Any, scores: tuple[int, ...], like: Tensor) -> list[Tensor] | None:
    """The terms that the two masks add to the scores. None for masks that torch is to complain about."""
    batch, heads, queries, keys = scores
    terms = []
    if padding is not None:
        if padding.shape != (batch, keys):
            return None
        terms.append(padding[:, None, None])
    if mask is not None:
        if mask.shape != (queries, keys) and mask.shape != (batch * heads, queries, keys):
            return None
        terms.append(mask if mask.dim() == 2 else mask.unflatten(0, (batch, heads)))
    if any(term.dtype not in (torch.bool, like.dtype) for term in terms):
        return None
    # Here True hides a key, which is the opposite of SDPA's masks.
    return [torch.where(t, -torch.inf, like.new_zeros(())) if t.dtype == torch.bool else t for t in terms]


def _attend(layer: Any, inputs: list[Tensor], is_self_attention: bool, mask: Tensor | None) -> Tensor:
    """[B, N, heads, D], from inputs that have the batch first."""
    weight, bias, heads = layer.in_proj_weight, layer.in_proj_bias, layer.num_heads
    if is_self_attention and weight is not None:
        return packed_attention(
            F.linear(inputs[0], weight, bias).unflatten(2, (3, heads, -1)), attn_mask=mask
        )
    separate = layer.q_proj_weight, layer.k_proj_weight, layer.v_proj_weight
    weights, biases = (
        separate if weight is None else weight.chunk(3),
        [None] * 3 if bias is None else bias.chunk(3),
    )
    q, k, v = (
        F.linear(*projection).unflatten(2, (heads, -1)).transpose(1, 2)
        for projection in zip(inputs, weights, biases, strict=True)
    )
    return attention(q, k, v, attn_mask=mask).transpose(1, 2)


def multihead_attention(
    layer: Any,
    query: Any,
    key: Any,
    value: Any,
    key_padding_mask: Any = None,
    need_weights: bool = True,
    attn_mask: Any = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> Tensor | None:
    """The layer's first result, or None for a call that is left to its own forward."""
    inputs = [query, key, value]
    if need_weights or is_causal or layer.bias_k is not None or layer.add_zero_attn:
        return None
    if not all(is_ordinary(x) and x.dim() == 3 for x in inputs):
        return None
    if layer.training:
        if layer.dropout > 0:
            return None
    elif not (torch.is_grad_enabled() and any(x.requires_grad for x in (*inputs, *layer.parameters()))):
        return None  # torch has a fused path of its own for inference, with other strides
    if not layer.batch_first:
        inputs = [x.transpose(0, 1) for x in inputs]
    (batch, queries, _), keys = inputs[0].shape, inputs[1].shape[1]
    if not pays(rules.swapped_attention(query, keys)):
        return None
    terms = _bias(key_padding_mask, attn_mask, (batch, layer.num_heads, queries, keys), query)
    if terms is None:
        return None
    mask = terms[0] + terms[1] if len(terms) == 2 else next(iter(terms), None)
    out = _attend(layer, inputs, query is key and key is value, mask)
    # torch's result has the tokens outermost in memory, even with batch_first.
    out = F.linear(out.transpose(0, 1).flatten(2).contiguous(), layer.out_proj.weight, layer.out_proj.bias)
    return out.transpose(0, 1) if layer.batch_first else out
