"""The GPU's op for a widening 1×1 convolution with its norm."""

import copy

import pytest
import torch
from torch import nn

from gazeops.backend import current_backend
from gazeops.nn.trunk import conv_norm_act, forked_conv_norm_act
from gazeops.ops.norm import PROJECTED_NORM_ACT, run_forked
from gazeops.ops.norm import op as norm_op
from gazeops.select import rules
from tests.ops.harness import TARGETS, assert_accurate, assert_close, channels_last, reference

GPUS = [target for target in TARGETS if target.name in ("cuda", "triton")]
pytestmark = pytest.mark.parametrize("target", GPUS, indirect=True, ids=lambda target: target.name)
live_or_frozen = pytest.mark.parametrize("live", [True, False], ids=["live", "frozen"])


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(norm_op, "has_gpu_forms", lambda _: True)


def inputs(device, channels=64, outputs=128, mean=0.0):
    """x as a ReLU leaves it, the kernel, the weight, the bias and the residual."""
    generator = torch.Generator().manual_seed(0)
    x, residual = (torch.randn(2, n, 7, 11, generator=generator) for n in (channels, outputs))
    x, residual = (channels_last(t.to(device, torch.bfloat16)) for t in (x.relu() + mean, residual))
    kernel = torch.randn(outputs, channels, 1, 1, generator=generator) / 8
    return [x, kernel.to(device), *torch.randn(2, outputs, generator=generator).to(device), residual]


def projected(live, relu=True, readers=1):
    def function(x, kernel, weight, bias, residual=None):
        averages = torch.full_like(bias, 0.25), torch.full_like(bias, 1.5)
        batches = x.new_zeros((), dtype=torch.int64)
        arguments = x, residual, kernel, weight, bias, *averages, batches, live, 0.3, 1e-3, relu
        if readers == 1 or current_backend() == "reference":
            out = PROJECTED_NORM_ACT(*arguments)
            maps = [out.view_as(out) for _ in range(readers)]
        else:
            maps = run_forked(PROJECTED_NORM_ACT, arguments)
        assert batches == live
        return *maps, *(average + 0 * bias for average in averages)

    return function


@live_or_frozen
@pytest.mark.parametrize("readers", [1, 2])
@pytest.mark.parametrize("ends_block", [True, False], ids=["block", "shortcut"])
def test_every_form(target, ends_block, readers, live):
    assert_accurate(projected(live, ends_block, readers), inputs(target.device)[: 4 + ends_block])


@pytest.mark.parametrize(("channels", "outputs"), [(64, 256), (128, 384)])
def test_every_width(target, channels, outputs):
    assert_accurate(projected(live=True), inputs(target.device, channels, outputs))


def test_large_means_of_x_and_of_the_gradient_cancel(target):
    function = projected(live=True, relu=False)

    def with_a_level_gradient(*tensors):
        out, *averages = function(*tensors)
        return out + 8 * out.sum((0, 2, 3), keepdim=True) / out[:, 0].numel(), *averages

    assert_accurate(with_a_level_gradient, inputs(target.device, mean=10)[:4])


def test_other_layouts_and_a_constant_channel(target):
    x, kernel, *others = inputs(target.device)
    x[:, 0], kernel[0], kernel[0, 0] = 3, 0, 1
    assert_accurate(projected(live=True), [x.contiguous(), kernel, *others], torch.Tensor.contiguous)


@live_or_frozen
def test_second_derivatives(target, live):
    def penalty_gradients(function):
        leaves = [x.requires_grad_() for x in inputs(target.device)]
        first = torch.autograd.grad(function(*leaves)[0].float().pow(3).sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(g.float().square().sum() for g in first), leaves[1:4])

    function = projected(live)
    assert_close(penalty_gradients(function), penalty_gradients(reference(function)), 0.05)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_layers_take_it_under_autocast(target, compiled, monkeypatch):
    monkeypatch.setattr(rules, "projected_norm", lambda *_: True)
    torch.manual_seed(0)
    units = nn.ModuleList(nn.Sequential(nn.Conv2d(64, 128, 1, bias=False), nn.BatchNorm2d(128)) for _ in "ab")
    units.to(target.device, memory_format=torch.channels_last)
    x = channels_last(torch.randn(2, 64, 12, 12)).to(target.device, torch.bfloat16)

    def block(units, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            out, twin = forked_conv_norm_act(*units[1], x, conv_norm_act(*units[0], x, relu=False))
        return out.float() * twin

    def step(function):
        own = copy.deepcopy(units)
        function(own, x).mean().backward()
        return [*(p.grad for p in own.parameters()), *own.buffers()]

    backend = "aot_eager" if target.emulated else "inductor"
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        found = step(torch.compile(block, backend=backend, fullgraph=True, disable=not compiled))
    assert "gazeops::projected_norm_act_backward" in {event.name for event in profile.events()}
    assert_close(found, reference(step)(block), 0.05)
