"""What only a real GPU can show."""

import pytest
import torch

from tests.ops.harness import SPECS, as_tuple, assert_accurate, results

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.parametrize("spec", [s for s in SPECS if not s.cpu_dtypes], ids=lambda spec: spec.name),
]


def step(spec, inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    outputs = as_tuple(spec.function(*leaves))
    return [*(out.detach() for out in outputs), *torch.autograd.grad(outputs, leaves, outputs)]


def test_side_stream(spec):
    inputs = spec.inputs(device="cuda")
    expected = step(spec, inputs)
    late = [torch.zeros_like(x) for x in inputs]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # a kernel on any other stream would read the zeros
        found = step(spec, [x.copy_(source) for x, source in zip(late, inputs, strict=True)])
    torch.cuda.synchronize()
    assert all(map(torch.equal, found, expected))


def test_cuda_graph(spec):
    static, fresh = spec.inputs(device="cuda"), spec.inputs(device="cuda", seed=1)
    expected = step(spec, fresh)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = step(spec, static)
    torch._foreach_copy_(static, fresh)
    graph.replay()
    assert all(map(torch.equal, found, expected))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one(spec):
    assert_accurate(spec.function, spec.inputs(device="cuda:1"))
    assert torch.cuda.current_device() == 0


def test_float32_with_tf32_allowed(spec, monkeypatch):
    inputs = spec.inputs(device="cuda")
    exact = results(spec.function, inputs)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    for found, expected in zip(results(spec.function, inputs), exact, strict=True):
        torch.testing.assert_close(found, expected, rtol=0, atol=2**-7 * expected.abs().max().item())


def test_more_than_two_to_the_31_elements(spec):
    if spec.mixes_samples:
        pytest.skip("a pair of samples gives another result")
    if torch.cuda.get_device_properties(0).total_memory < 70e9:
        pytest.skip("needs 70 GB of GPU memory")
    pair = spec.inputs((2, *spec.sizes[-1][1:]), torch.bfloat16, "cuda")
    batch = 2**31 // max(x[0].numel() for x in step(spec, pair)) + 1
    found = step(spec, [torch.cat([x[:1].expand(batch, *x.shape[1:]), x[1:]]) for x in pair])
    for a, b in zip(found, step(spec, pair), strict=True):
        torch.testing.assert_close(a[-2:], b)
