"""torch.compile keeps a swap. Also run under the oldest torch, so it imports no other library's layers."""

import pytest
import torch
from torch import nn

from gazeops.benchmarks.originals import CoordAtt, CrissCross, conv_norm
from tests.accelerate.helpers import Attention, Untraceable, assert_same_step, drawn, swapped_and_original

MAP, TOKENS = drawn(2, 64, 5, 6), drawn(2, 13, 32)


@pytest.mark.parametrize(
    ("make", "x", "op"),
    [
        (Attention, TOKENS, "packed_attention"),
        (lambda: nn.TransformerEncoderLayer(32, 2, 8, 0.0), TOKENS, "packed_attention"),
        (Untraceable, TOKENS, "attention"),
        (lambda: CrissCross(16), MAP[:, :16].contiguous(), "criss_cross_attention"),
        (lambda: CoordAtt(64), MAP, "linked_strip_gate"),
        (lambda: conv_norm(64, 64, (3, 3)), MAP, "convolution"),
    ],
)
def test_the_graph_holds_our_op(make, x, op):
    def backend(graph, inputs):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    targets = []
    layer, original = swapped_and_original(make())
    torch.compiler.reset()
    assert_same_step(torch.compile(layer, backend=backend, fullgraph=True), original, x)
    assert f"gazeops.{op}.default" in targets
