"""Exact substitutions. They need no proof, because they are right whatever surrounds them.

Each takes a layer, its own forward and the call's arguments, and runs that forward for a call that it does
not cover.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gazeops.nn.trunk import fused_convolution
from gazeops.ops.attention import attention
from gazeops.ops.convolution import relayout
from gazeops.swap.idle import note_use
from gazeops.swap.multihead import multihead_attention
from gazeops.swap.rewrites.formats import as_nchw, format_of_map
from gazeops.swap.rewrites.sdpa import beats_sdpa, sdpa_arguments, with_strides_of_sdpa
from gazeops.swap.rewrites.trunks import convolution_pays

type Forward = Callable[..., Any]
_SDPA = F.scaled_dot_product_attention


def unchanged(layer: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    return forward(layer, *args, **kwargs)


def convolution(layer: Any, forward: Forward, /, input: Any) -> Any:
    layout, out = format_of_map(input), None
    converts = layout != torch.channels_last
    if layout is not None and convolution_pays(layer, input, False, converts):
        out = fused_convolution(layer, relayout(input, True))
    if out is None:
        return forward(layer, input)
    note_use()
    return as_nchw(out) if converts else out


class _OurAttention(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is _SDPA:
            q, k, v, mask, scale, is_plain = sdpa_arguments(*args, **kwargs)
            if is_plain and beats_sdpa(q, k, v, mask):
                note_use()
                return with_strides_of_sdpa(attention(q, k, v, scale, attn_mask=mask), q, k, v, mask)
        if torch.compiler.is_dynamo_compiling() and function is Tensor.unflatten:
            function = torch.unflatten  # torch 2.10's compiler cannot follow the method from inside a mode
        return function(*args, **kwargs)


def sdpa_calls(layer: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    with _OurAttention():
        return forward(layer, *args, **kwargs)


def multihead(layer: Any, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    out = multihead_attention(layer, *args, **kwargs)
    if out is None:
        return forward(layer, *args, **kwargs)
    note_use()
    return out, None
