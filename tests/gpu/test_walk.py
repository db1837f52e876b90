"""Walks what the GPU benchmarks and tests will run, at its real sizes, on fake CUDA tensors.

It finds what breaks a graph's capture and what does not fit the card. It cannot see inside an op.
"""

import math

import pytest
import torch

import gazeops
from gazeops.benchmarks.cases import find_cases
from gazeops.benchmarks.contenders import OURS, eager_contenders
from gazeops.benchmarks.models import JOBS, contender_names
from gazeops.benchmarks.models_contenders import Job, Problem
from gazeops.models.spmcca import MCCA
from tests.gpu.fake_cuda import GPU, H100, walking
from tests.ops.test_gpu import GPU_SPECS, step

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="fake tensors would stay in the real GPU's caches"),
    pytest.mark.skipif(not torch.version.cuda, reason="needs a torch that was built with CUDA"),
    pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor"),
]

# The rest is for what the walk cannot count: libraries' workspaces, ops' temporaries and fragmentation.
ROOM = 0.8 * H100.total_memory


@pytest.fixture
def walk():
    with walking() as walk:
        yield walk


def assert_fit_for_a_graph(walk, call):
    call()  # it may set things up: a capture is never the first call
    walk.start_watching()
    call()
    assert not walk.faults, "\n".join(dict.fromkeys(walk.faults))
    assert walk.peak < ROOM, f"needs {walk.peak / 1e9:.0f} GB"


def ran_our_ops(walk):
    return any(name.startswith("gazeops::") for name in walk.ops)


@pytest.mark.parametrize(
    ("job", "name"),
    [
        pytest.param(job, name, id=f"{job.name}-{name}")
        for job in JOBS["cuda"]
        if job.batch > 1
        for name in contender_names(job, GPU, quick=True)
    ],
)
@pytest.mark.thorough
def test_model_benchmarks(walk, job, name):
    assert_fit_for_a_graph(walk, Problem(job, GPU).contender(name).call)
    assert ran_our_ops(walk) == name.startswith(OURS)


@pytest.mark.parametrize("extreme", [min, max])
@pytest.mark.parametrize("case", find_cases(), ids=lambda case: case.name)
def test_op_benchmarks(walk, case, extreme):
    workload = case.build(extreme(case.shapes, key=math.prod), GPU, torch.bfloat16)
    contenders = [c for c in eager_contenders(workload) if c.name not in workload.compiled_peers]
    pools = 0
    for contender in contenders:
        assert_fit_for_a_graph(walk, contender.step)
        pools += walk.peak - walk.in_use
    # Their graphs are all alive together, and so are those of as many compiled peers.
    assert walk.in_use + 2 * pools < ROOM


@pytest.mark.parametrize("spec", GPU_SPECS, ids=lambda spec: spec.name)
def test_specs_of_the_gpu_tests(walk, spec):
    inputs = spec.inputs(device=GPU)
    assert_fit_for_a_graph(walk, lambda: step(spec, inputs))
    assert ran_our_ops(walk)


class WaitInBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: grad * grad.sum().item())


FAULTS = {
    "a constant from the host": (lambda x: x * torch.ones(x.shape[3]).to(x), "copies"),
    "a tensor made from a number": (lambda x: x * torch.tensor(2.0, device=x.device), "copies"),
    "a list as an index": (lambda x: x[[1, 0]], "copies"),
    "a branch on a value": (lambda x: x if x.sum() > 0 else -x, "waits"),
    "a wait in backward": (WaitInBackward.apply, "waits"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_copy_or_wait_is_found(walk, monkeypatch, fault):
    (plant, words), forward = FAULTS[fault], MCCA.forward
    monkeypatch.setattr(MCCA, "forward", lambda self, x: plant(forward(self, x)))
    problem = Problem(Job("spmcca", "train", 32, 2), GPU, trunk="resnet10")
    with pytest.raises(AssertionError, match=f"{words} .*test_walk.py"):
        assert_fit_for_a_graph(walk, problem.contender(OURS).call)


def test_a_second_set_of_activations_does_not_fit(walk):
    """As when a graph's pool is kept while the step runs beside it."""
    contender = Problem(Job("cta", "train", 224, 256), GPU).contender("gazeops, float32")
    with pytest.raises(AssertionError, match=r"needs 1\d\d GB"):
        assert_fit_for_a_graph(walk, lambda: (contender.forward(), contender.call()))


def test_backward_gives_each_gradient_and_frees_activations_as_it_goes(walk):
    x = torch.empty(1, 16, 128, 128, device=GPU, requires_grad=True)
    weights = [torch.empty_like(x, requires_grad=True) for _ in range(8)]
    before, out = walk.in_use, x
    for weight in weights:
        out = out * weight
    sum(gazeops.strip_pool(out)).sum().backward()
    assert all(leaf.grad.shape == x.shape for leaf in (x, *weights))
    # Each weight's gradient takes the place of an activation: 8 maps and a few in flight, not 16.
    assert 9 <= (walk.peak - before) / x.nbytes <= 12
