"""Each way in which the CPU attentions cut up their work: see docs/cpu-kernels.md."""

import pytest
import torch

import gazeops
from gazeops.backend import current_backend
from gazeops.benchmarks.memory import peak_bytes
from tests.ops.harness import SPECS, assert_accurate, channels_last, results
from tests.threads import on_threads, using_threads

SPEC = {spec.name: spec for spec in SPECS}
LAYOUTS = [torch.clone, channels_last]

# B, Cq, Cv, H, W
MAPS = {
    "one pass, several slices": (3, 70, 150, 13, 19),
    "one pass, whole vectors": (3, 16, 80, 16, 32),
    "two passes, several slices": (1, 40, 80, 50, 47),
    "blocks of queries in rows": (1, 16, 32, 2, 300),
    "blocks of queries in columns": (1, 5, 20, 300, 3),
}
# B, heads, queries, keys, D, Dv
HEADS = {
    "several slices": (1, 2, 70, 71, 80, 144),
    "blocks of queries": (1, 1, 301, 403, 32, 72),
    "heads that do not divide among three threads": (2, 2, 130, 70, 24, 16),
    "many short heads": (2, 19, 9, 13, 24, 16),
    "thin products in several slices": (1, 2, 3, 40, 136, 8),
}
CASES = [
    pytest.param(SPEC[name], size, id=f"{name}-{words}")
    for name in SPEC
    if name == "attention" or name.startswith("criss_cross")
    for words, size in (HEADS if name == "attention" else MAPS).items()
]


def kernel_on_threads(count, function):
    """The reference keeps the test's own threads."""
    return lambda *xs: (function if current_backend() == "reference" else on_threads(count, function))(*xs)


@pytest.mark.parametrize("count", [1, 3, 64])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("spec", "size"), CASES)
def test_accurate_and_repeatable(spec, size, dtype, count):
    function = kernel_on_threads(count, spec.function)
    for layout in LAYOUTS:
        inputs = [layout(x) for x in spec.inputs(size, dtype)]
        assert_accurate(function, inputs, layout)
        assert all(map(torch.equal, results(function, inputs), results(function, inputs)))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("size", [(3, 8, 8, 9, 11), (1, 8, 8, 50, 47)], ids=["one pass", "two passes"])
def test_gradients_where_one_key_has_nearly_all_of_the_weight(size, layout):
    spec = SPEC["criss_cross_attention"]
    q, k, v = (layout(x) for x in spec.inputs(size))
    assert_accurate(spec.function, [16 * q, k, v], layout)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("shape", "megabytes"), [((1, 512, 97, 97), 6.6), ((4, 512, 14, 14), 0.7)])
def test_working_memory_on_two_threads(shape, megabytes, layout):
    b, channels, h, w = shape
    inputs = SPEC["criss_cross_attention"].inputs((b, channels // 8, channels // 8, h, w))[:2]
    inputs = [layout(x).requires_grad_() for x in (*inputs, torch.randn(shape))]
    grad = layout(torch.randn(shape))
    with using_threads(2):
        peak = peak_bytes(
            lambda: torch.autograd.grad(gazeops.criss_cross_attention(*inputs), inputs, grad), grad.device
        )
    working = peak - grad.nbytes - sum(x.nbytes for x in inputs)  # less the output and the gradients
    assert 0 < working <= megabytes * 1e6
