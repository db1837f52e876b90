"""Each public op's docstring has an example, and it runs as shown."""

import doctest

import pytest
import torch

import gazeops
from gazeops.ops import strips

OPS = [
    getattr(gazeops, name)
    for name in gazeops.__all__
    if name.startswith(("criss", "strip")) or "attention" in name or name in ("accelerate", "restore")
]


@pytest.mark.parametrize("op", [*OPS, strips.gate_by_strips, strips.gate_by_map], ids=lambda op: op.__name__)
def test_the_example(op):
    names = {"torch": torch, "gazeops": gazeops, op.__name__: op}
    (example,) = doctest.DocTestFinder().find(op, globs=names)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted
    assert not failed
