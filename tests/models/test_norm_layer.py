"""The GPU's op for a transformer's residual sum with its LayerNorm."""

import pytest
import torch

from gazeops.backend import leaving_out
from gazeops.models.options import CTAOptions
from gazeops.models.vit import Encoder, timm_deit
from gazeops.ops.norm import ADDED_LAYER_NORM
from gazeops.ops.norm import op as norm_op
from tests.ops import conftest
from tests.ops.harness import TARGETS, assert_accurate, assert_close, reference

native, target = conftest.native, conftest.target
GPUS = [target for target in TARGETS if target.name in ("cuda", "triton")]
pytestmark = pytest.mark.parametrize("target", GPUS, indirect=True, ids=lambda target: target.name)


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(norm_op, "has_gpu_forms", lambda _: True)


def inputs(device, width, dtype):
    generator = torch.Generator().manual_seed(0)
    x, branch = torch.randn(2, 7, 3, width, generator=generator).to(device).transpose(1, 2)
    return [x + 30, branch.to(dtype), *torch.randn(2, width, generator=generator).to(device)]


def added(*tensors):
    return ADDED_LAYER_NORM(*tensors, 1e-6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", [16, 37, 384, 1024])
def test_outputs_and_gradients(target, width, dtype):
    assert_accurate(added, inputs(target.device, width, dtype))


def test_second_derivatives(target):
    def penalty_gradients(function):
        leaves = [x.requires_grad_() for x in inputs(target.device, 48, torch.float16)]
        loss = sum(y.float().sin().sum() for y in function(*leaves))
        first = torch.autograd.grad(loss, leaves, create_graph=True)
        return torch.autograd.grad(sum(g.float().square().sum() for g in first), leaves)

    assert_close(penalty_gradients(added), penalty_gradients(reference(added)), 0.01)


def test_a_transformer_takes_it_under_autocast(target):
    torch.manual_seed(0)
    encoder = Encoder(timm_deit(CTAOptions(vit_width=32, vit_depth=2), False, 2, 2)).to(target.device)
    tokens = torch.randn(2, 4, 32).to(target.device)

    def step():
        with (
            torch.autocast(tokens.device.type, torch.bfloat16),
            leaving_out(["packed_attention", "convolution"]),
        ):
            out = encoder(tokens)
        gradients = torch.autograd.grad(out.sin().sum(), list(encoder.parameters()))
        return out, torch.cat([gradient.flatten() for gradient in gradients])

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        found = step()
    assert [event.name for event in profile.events()].count("gazeops::added_layer_norm_backward") == 3
    assert_close(found, reference(step)(), 0.02)
