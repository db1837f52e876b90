"""Kernels that update BatchNorm's running statistics leave them as BatchNorm does, however they are run."""

import copy
import re

import pytest
import torch
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import gazeops
from gazeops.nn import StripPoolGate
from gazeops.nn.trunk import norm_act
from tests.nn.strip_layers import published
from tests.ops.harness import channels_last

pytestmark = [
    pytest.mark.usefixtures("native_kernels_on_nan_filled_outputs"),
    pytest.mark.parametrize("device", ["cpu"] + ["cuda"] * torch.cuda.is_available()),
]
OPS = {"tracked_norm_act", "strip_layer", "strip_branches"}
FROZEN_OPS = {"norm_act", "frozen_strip_layer", "frozen_strip_branches"}


class Network(nn.Module):
    """Has each op that updates statistics once."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm2d(16, momentum=0.3)
        self.linear, self.relu = StripPoolGate(16), StripPoolGate(16, relu=True)
        self.linear.bn2.momentum = 0.6
        self.plain = False

    def forward(self, x):
        if self.plain:
            return published(self.relu, published(self.linear, self.norm(x)))
        return self.relu(self.linear(norm_act(self.norm, x, relu=False)))


@pytest.fixture
def network(device):
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield Network().to(device)


@pytest.fixture
def x(network, device):
    return channels_last(torch.randn(4, 16, 5, 7, device=device) + 0.5).requires_grad_()


def train(out):
    out.sin().sum().backward()


def assert_as_batch_norm(network, x, steps, plain_steps=None):
    """After `steps(network, x)`, buffers and gradients equal those of the plain network in float64."""
    plain = copy.deepcopy(network).double()
    plain.plain = True
    (plain_steps or steps)(plain, x.detach().double().requires_grad_())
    steps(network, x)
    found, expected = (
        dict(n.named_buffers()) | {name: p.grad for name, p in n.named_parameters()} for n in (network, plain)
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, check_dtype=False)


def one_step(network, x):
    train(network(x))


def two_forwards_before_one_backward(network, x):
    train(network(x) + network(2 * x))


def second_derivatives(network, x):
    train(*torch.autograd.grad(network(x).sin().sum(), x, create_graph=True))


def frozen_second_derivatives(network, x):
    second_derivatives(network.eval(), x)


def checkpointed(network, x):
    train(checkpoint(network, x, use_reentrant=False))


def checkpointed_reentrant(network, x):
    train(checkpoint(network, x, use_reentrant=True))


def in_inference_mode(network, x):
    with torch.inference_mode():
        network(x)
    one_step(network, x)


def after_pytorchs_own_forward(network, x):
    plain, network.plain = network.plain, True
    out = network(x)
    network.plain = plain
    train(out + network(2 * x))


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize(
    "steps",
    [
        one_step,
        two_forwards_before_one_backward,
        second_derivatives,
        frozen_second_derivatives,
        checkpointed,
        checkpointed_reentrant,
        in_inference_mode,
        after_pytorchs_own_forward,
    ],
)
def test_equal_to_batch_norms(network, x, steps, backend):
    with gazeops.use_backend(backend):
        assert_as_batch_norm(network, x, steps)


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_frozen_pass_keeps_the_statistics_that_it_used(network, x, create_graph):
    (expected,) = torch.autograd.grad(network.eval()(x).sum(), x)
    out = network(x)
    network.train()(3 * x)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), x, create_graph=create_graph)[0], expected)


def test_distributed_data_parallel(network, x):
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        steps = two_forwards_before_one_backward
        assert_as_batch_norm(network, x, lambda n, x: steps(nn.parallel.DistributedDataParallel(n), x), steps)
    finally:
        torch.distributed.destroy_process_group()


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        self.seen.append((op, arguments))
        return op(*arguments, **(options or {}))


@pytest.mark.parametrize("training", [True, False])
def test_only_our_ops_touch_the_statistics_and_they_pass_opcheck(network, x, training):
    with Calls() as calls:
        network.train(training)(x)
    buffers = set(map(id, network.buffers()))
    users = [(op, arguments) for op, arguments in calls.seen if buffers & set(map(id, arguments))]
    assert {op.name().removeprefix("gazeops::") for op, _ in users} == (OPS if training else FROZEN_OPS)
    for op, arguments in users:
        inputs = [a.detach().requires_grad_(a.requires_grad) if torch.is_tensor(a) else a for a in arguments]
        assert set(torch.library.opcheck(op, inputs).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", ["norm", "linear.bn1", "relu.bn2"])
@pytest.mark.parametrize("count", [torch.zeros(0, dtype=torch.int64), torch.tensor(0, dtype=torch.int32)])
def test_a_count_that_the_kernel_would_write_past_is_refused(network, x, name, count):
    network.get_submodule(name).num_batches_tracked = count.to(x.device)
    with pytest.raises((RuntimeError, ValueError), match=r"batches\d? must"):
        network(x)


def test_versions_move_as_batch_norms_do(network, x):
    plain = copy.deepcopy(network)
    plain.plain, network = True, copy.deepcopy(network)
    plain(x), network(x)
    assert [b._version for b in network.buffers()] == [b._version for b in plain.buffers()]


def test_inductor_runs_each_op_once_on_the_buffers_themselves(network, x):
    torch.compiler.reset()
    compiled, code = torch.compile(network, fullgraph=True), []

    def steps(_, x):
        code.extend(run_and_get_code(two_forwards_before_one_backward, compiled, x)[1])

    assert_as_batch_norm(network, x, steps, two_forwards_before_one_backward)
    calls = re.findall(rf"= torch\.ops\.gazeops\.({'|'.join(OPS)})\.default\((.*)", "".join(code))
    assert {name for name, _ in calls} == OPS
    for name, arguments in calls:
        # A copy would be a `buf`; only the maps and strips are.
        assert len(re.findall(r"\bbuf\d+", arguments)) <= (2 if name == "strip_branches" else 1), arguments
    assert not any(
        f"gazeops.{name}.default(" in part for name in OPS for part in code if "tangents_1" in part
    )


def test_checkpointing_under_the_compiler_updates_once(network, x):
    torch.compiler.reset()
    compiled = torch.compile(lambda n, x: checkpoint(n, x, use_reentrant=False), fullgraph=True)
    assert_as_batch_norm(network, x, lambda n, x: train(compiled(n, x)), one_step)
