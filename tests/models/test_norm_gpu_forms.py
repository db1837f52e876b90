"""The norm's forms for a GPU: with two readers of its result, and with a ResNet's max-pool."""

import copy

import pytest
import torch

from gazeops.backend import current_backend
from gazeops.models.options import ModelOptions
from gazeops.models.resnet import ResNet
from gazeops.models.shortcuts import conv_of_resized
from gazeops.ops.norm import NORM_ACT, POOLED_NORM_ACT, TRACKED_NORM_ACT, run_forked
from gazeops.ops.norm import op as norm_op
from tests.ops import conftest
from tests.ops.harness import TARGETS, assert_accurate, assert_close, channels_last, reference, results
from tests.ops.targets import ALL_DTYPES

native, target = conftest.native, conftest.target
GPUS = [target for target in TARGETS if target.name in ("cuda", "cuda_host")]
pytestmark = pytest.mark.parametrize("target", GPUS, indirect=True, ids=lambda target: target.name)
live_or_frozen = pytest.mark.parametrize("live", [True, False], ids=["live", "frozen"])


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(norm_op, "has_gpu_forms", lambda _: True)


def inputs(size, device, dtype=torch.float32):
    """Two maps, then the weight, the bias and the running mean."""
    generator = torch.Generator().manual_seed(0)
    maps = [channels_last(torch.randn(size, generator=generator).to(device, dtype)) for _ in range(2)]
    return *maps, *torch.randn(3, size[1], generator=generator).to(device)


def running(mean, like):
    return mean.to(like, copy=True), mean.to(like).exp(), like.new_zeros((), dtype=torch.int64)


def pooled(mean, live):
    def function(x, weight, bias):
        *averages, batches = running(mean, weight)
        out = POOLED_NORM_ACT(x, weight, bias, *averages, batches, live, 0.3, 1e-3)
        assert batches == live
        return out, *(average + 0 * bias for average in averages)

    return function


def forked(mean, live, readers=slice(2)):
    def function(x, residual, weight, bias):
        statistics = running(mean, weight)
        op, later = (TRACKED_NORM_ACT, (*statistics, 0.3)) if live else (NORM_ACT, statistics[:2])
        arguments = x, residual, weight, bias, *later, 1e-3, True
        if current_backend() == "reference":
            return ((out := op(*arguments)), out.view_as(out))[readers]
        return run_forked(op, arguments)[readers]

    return function


@live_or_frozen
@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
@pytest.mark.parametrize("size", [(2, 64, 12, 10), (3, 48, 9, 7), (40, 16, 1, 2)], ids=str)
def test_pooled(target, size, dtype, live):
    x, _, weight, bias, mean = inputs(size, target.device, dtype)
    assert_accurate(pooled(mean, live), [x, weight, bias])


def test_the_first_of_equal_values_gets_the_gradient(target):
    x, _, weight, bias, mean = inputs((2, 16, 7, 8), target.device)
    weight[0], bias[0] = 0, 1  # every value of this channel ties
    function, tensors = pooled(mean, live=False), [x.round(), weight, bias]
    assert_close(results(function, tensors), results(reference(function), tensors))


def test_a_nan_wins_its_windows(target):
    x, _, weight, bias, mean = inputs((2, 16, 7, 8), target.device)
    x[0, :, 3, 3] = torch.nan
    function = pooled(mean, live=False)
    found, expected = (f(x, weight, bias)[0] for f in (function, reference(function)))
    assert torch.equal(found.isnan(), expected.isnan())


@live_or_frozen
@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
@pytest.mark.parametrize("readers", [slice(2), slice(1), slice(1, 2)], ids=["both", "first", "second"])
def test_forked(target, readers, dtype, live):
    *tensors, mean = inputs((3, 32, 19, 23), target.device, dtype)
    assert_accurate(forked(mean, live, readers), tensors)


@live_or_frozen
def test_second_derivatives(target, live):
    x, residual, weight, bias, mean = inputs((2, 16, 5, 6), target.device)

    def penalty_gradients(function, tensors):
        leaves = [x.detach().requires_grad_() for x in tensors]
        loss = sum(y.square().mean() for y in function(*leaves) if y.dim() == 4)
        first = torch.autograd.grad(loss, leaves, create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in first), leaves)

    for function, *maps in ((pooled(mean, live), x), (forked(mean, live), x, residual)):
        tensors = [*maps, weight, bias]
        torch.testing.assert_close(*(penalty_gradients(f, tensors) for f in (function, reference(function))))


def trunk_and_images(device):
    torch.manual_seed(0)
    trunk = ResNet(ModelOptions(trunk="resnet18", trunk_width=16), False, layers=2)
    for block in (*trunk.layer1, *trunk.layer2):
        torch.nn.init.ones_(block.bn2.weight)
    images = channels_last(torch.randn(2, 3, 24, 24))
    return trunk.to(device, memory_format=torch.channels_last), images.to(device)


def step(trunk, images, wrap=lambda trunk: trunk):
    trunk = copy.deepcopy(trunk)
    out = wrap(trunk)(images)
    return [out, *torch.autograd.grad(out.sin().sum(), list(trunk.parameters())), *trunk.buffers()]


@live_or_frozen
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_resnet_takes_both(target, compiled, live):
    trunk, images = trunk_and_images(target.device)
    trunk.train(live)
    backend = "aot_eager" if target.emulated else "inductor"
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        found = step(trunk, images, torch.compile(backend=backend, fullgraph=True, disable=not compiled))
    names = {event.name.removeprefix("gazeops::") for event in profile.events()}
    assert {"pooled_norm_act_backward", "forked_norm_act_backward"} <= names
    assert_close(found, reference(step)(trunk, images), 1e-4)


def test_a_hook_sees_the_whole_gradient_of_a_map(target):
    def gradient():
        trunk, images = trunk_and_images(target.device)
        seen = []
        trunk.layer2[0].conv1.register_forward_pre_hook(lambda _, given: seen.extend(given))
        return torch.autograd.grad(trunk(images).sin().sum(), seen)

    assert_close(gradient(), reference(gradient)(), 1e-4)


def test_a_doubling_as_a_product_is_bilinear(target):
    x = channels_last(torch.randn(2, 16, 5, 5)).to(target.device, torch.bfloat16)

    def doubled(x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return conv_of_resized(torch.nn.Identity(), x, 10).to(x.dtype)

    assert_accurate(doubled, [x])
