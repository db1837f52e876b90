"""The binaries that the benchmark shapes start, in bfloat16. Sizes and alignment can change a binary."""

import itertools

import torch

import gazeops
from gazeops.benchmarks.absent_gpu import compiling_for, each_candidate
from gazeops.benchmarks.cases import attention, strips
from gazeops.benchmarks.cases import criss_cross as criss_cross_cases
from tests.gpu.calls import distinct
from tests.ops.specs.attention import masked_attention

LAYOUTS = torch.channels_last, torch.contiguous_format
MAPS = list(itertools.product(criss_cross_cases.SHAPES, LAYOUTS))


def forward_and_backward(function, shapes, layout=torch.contiguous_format):
    options = {"dtype": torch.bfloat16, "memory_format": layout, "requires_grad": True}
    inputs = [torch.empty(shape, **options) for shape in shapes]
    out = function(*inputs)
    out.backward(torch.empty_like(out))


def criss_cross(b, width, v_width, h, w, layout=torch.channels_last):
    forward_and_backward(
        gazeops.criss_cross_attention, [(b, c, h, w) for c in (width, width, v_width)], layout
    )


def affinity(b, width, h, w, layout=torch.channels_last):
    forward_and_backward(gazeops.criss_cross_affinity, [(b, width, h, w)] * 2, layout)


def aggregate(b, width, h, w, layout=torch.channels_last):
    forward_and_backward(gazeops.criss_cross_aggregate, [(b, h + w - 1, h, w), (b, width, h, w)], layout)


def attention_binaries(architecture):
    """Of plain and criss-cross attention, under every candidate."""
    with compiling_for(architecture) as launches:
        for b, heads, tokens, width in attention.SHORT + attention.OTHER:
            for _ in each_candidate():
                forward_and_backward(gazeops.packed_attention, [(b, tokens, 3, heads, width)])
        for b, heads, tokens, width in attention.WINDOWS[:1]:
            forward_and_backward(
                masked_attention, [*[(b, heads, tokens, width)] * 3, (1, heads, tokens, tokens)]
            )
        for (b, channels, h, w), layout in MAPS:
            for _ in each_candidate():
                criss_cross(b, channels // 8, channels, h, w, layout)
    return distinct(launches)


def other_binaries(architecture):
    """Of the products and the strip layer, with their default settings."""
    with compiling_for(architecture) as launches:
        for (b, channels, h, w), layout in MAPS:
            aggregate(b, channels, h, w, layout)
            affinity(b, channels // 8, h, w, layout)
        for shape, layout in itertools.product(strips.SHAPES, LAYOUTS):
            forward_and_backward(gazeops.nn.StripPoolGate(shape[1]).to(memory_format=layout), [shape], layout)
    return distinct(launches)
