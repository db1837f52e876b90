"""Small calls that together reach every candidate setting of the attention and criss-cross kernels."""

from collections.abc import Callable
from typing import NamedTuple

import torch

import gazeops
from tests.ops.specs.attention import masked_attention


class Call(NamedTuple):
    """Run `function` forward and backward on tensors of these shapes, with TF32 allowed or not."""

    name: str
    function: Callable
    shapes: list[tuple[int, ...]]
    dtype: torch.dtype = torch.bfloat16
    layout: torch.memory_format = torch.contiguous_format
    tf32: bool = False

    def inputs(self, device="cpu"):
        generator = torch.Generator().manual_seed(0)
        drawn = (torch.randn(shape, generator=generator) for shape in self.shapes)
        return [x.to(device, self.dtype).contiguous(memory_format=self.layout) for x in drawn]


def _attention(name, queries, keys, width, v_width, dtype=torch.bfloat16, tf32=False):
    shapes = [(1, 1, queries, width), (1, 1, keys, width), (1, 1, keys, v_width)]
    return Call(name, gazeops.attention, shapes, dtype, tf32=tf32)


def _biased(name, heads, queries, keys, width, v_width, bias_rows, dtype=torch.bfloat16, tf32=False):
    """The heads share a bias with a gradient."""
    shapes = [(1, heads, queries, width), (1, heads, keys, width), (1, heads, keys, v_width)]
    return Call(name, masked_attention, [*shapes, (1, 1, bias_rows, keys)], dtype, tf32=tf32)


def _below_the_diagonal(q, k, v):
    """The first query sees no key."""
    sees = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril(-1)
    return masked_attention(q, k, v, sees)


def _scaled_criss_cross(q, k, v):
    return gazeops.criss_cross_attention(q, k, v, q.shape[1] ** -0.5)


def _criss_cross(name, width, v_width, h, w, layout=torch.channels_last):
    shapes = [(1, channels, h, w) for channels in (width, width, v_width)]
    return Call(name, _scaled_criss_cross, shapes, layout=layout)


def _aggregate(name, width, h, w, layout):
    """Its backward runs affinity and the transposed aggregation."""
    return Call(name, gazeops.criss_cross_aggregate, [(1, h + w - 1, h, w), (1, width, h, w)], layout=layout)


# Not reached: the choice between a whole batch and pieces, which takes large maps and starts no other binary.
CALLS = [
    _criss_cross("narrow", 8, 64, 2, 3),
    _criss_cross("narrow-nchw", 8, 64, 2, 8, torch.contiguous_format),
    _attention("window", 49, 49, 32, 32),
    _attention("wide-window", 40, 40, 32, 136),
    _attention("head", 69, 69, 64, 64),
    _attention("long-head", 3, 1025, 64, 64),
    _criss_cross("short", 72, 136, 2, 3),
    _attention("wide", 69, 69, 40, 136),
    _criss_cross("wide-nchw", 40, 72, 2, 33, torch.contiguous_format),
    _attention("long-wide", 69, 129, 40, 136),
    _attention("widest", 33, 33, 136, 72),
    *(
        _attention(f"{'tf32' if tf32 else 'float32'}-{width}", 33, 33, width, 40, torch.float32, tf32)
        for tf32 in (False, True)
        for width in (8, 40, 72)
    ),
    _attention("float32-few-tokens", 7, 9, 16, 16, torch.float32),
    _biased("masked-window", 2, 49, 49, 32, 32, 49),
    _attention("masked-head", 69, 69, 64, 64)._replace(function=_below_the_diagonal),
    # Masks add the same few lines to the other settings, so these are variants: see calls.py.
    _biased("variant-masked-head", 2, 69, 37, 64, 64, 1),
    _biased("variant-masked-widest", 1, 33, 33, 136, 72, 33),
    _biased("variant-masked-tf32", 1, 33, 33, 40, 40, 33, torch.float32, tf32=True),
    _aggregate("products", 72, 2, 65, torch.channels_last),
    _aggregate("products-nchw", 16, 33, 8, torch.contiguous_format),
    Call("products-affinity", gazeops.criss_cross_affinity, [(1, 8, 65, 2)] * 2, layout=torch.channels_last),
]
