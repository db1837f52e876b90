"""Convolutions, norms, residuals and ReLUs, in the blocks that people have."""

import copy
import itertools

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.utils.checkpoint import checkpoint

import gazeops
from gazeops import extension
from gazeops.benchmarks import segmenters
from gazeops.benchmarks.originals import StripPooling, conv_norm
from gazeops.swap.tracing import Reads
from tests.accelerate.helpers import (
    FORMATS,
    accelerated,
    assert_keeps_the_error_rule,
    assert_same_step,
    backward_ops,
    drawn,
    runs_our_ops,
    step,
)

MAP = drawn(2, 64, 6, 7)


def shortcut(outs, stride):
    return nn.Sequential(nn.Conv2d(64, outs, 1, stride, bias=False), nn.BatchNorm2d(outs))


def hugging_face():
    return pytest.importorskip("transformers.models.resnet.modeling_resnet").ResNetBottleNeckLayer(
        64, 256, stride=2
    )


def stem():
    return nn.Sequential(nn.Conv2d(64, 16, 7, 2, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(3, 2, 1))


# With the numbers of convolutions and of norms that our kernels must run.
BLOCKS = {
    "torchvision basic": (lambda: torchvision.models.resnet.BasicBlock(64, 64), 2, 2),
    "torchvision bottleneck": (
        lambda: torchvision.models.resnet.Bottleneck(64, 64, 2, shortcut(256, 2)),
        4,
        4,
    ),
    "timm dilated": (lambda: timm.models.resnet.Bottleneck(64, 64, 1, shortcut(256, 1), dilation=2), 4, 4),
    "timm with SE": (lambda: timm.models.resnet.BasicBlock(64, 64, attn_layer=timm.layers.SEModule), 2, 2),
    "timm with drop path": (
        lambda: timm.models.resnet.BasicBlock(64, 64, drop_path=timm.layers.DropPath(0.3)),
        2,
        2,
    ),
    "hugging face": (hugging_face, 4, 4),
    "spnet": (lambda: segmenters.Bottleneck(64, 64, 1, 2, strips=True), 4, 4),
    "strip pooling": (lambda: nn.Sequential(conv_norm(64, 256, (1, 1)), StripPooling(256, (4, 2))), 9, 9),
    "stem": (stem, 0, 1),
}


def pair_of(block):
    torch.manual_seed(0)
    for module in block.modules():
        if isinstance(module, nn.BatchNorm2d):
            nn.init.uniform_(module.weight, 0.5, 1.5), nn.init.normal_(module.bias, std=0.3)
    original = copy.deepcopy(block)
    accelerated(block)
    return block, original


def seeded(make):
    torch.manual_seed(0)
    return pair_of(make())


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_in_every_mix_of_formats(name):
    make, convolutions, norms = BLOCKS[name]
    pair = seeded(make)
    for of_x, of_weights, training in itertools.product(FORMATS, FORMATS, (True, False)):
        block, original = (copy.deepcopy(each).to(memory_format=of_weights).train(training) for each in pair)
        x = MAP.contiguous(memory_format=of_x)
        assert_same_step(block, original, x)
        with torch.no_grad():
            found, expected = block.eval()(x), original.eval()(x)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, check_stride=True)
        if of_x == of_weights:
            ops = backward_ops(block.train(), x)
            assert (ops.count("_Convolution"), ops.count("_TrackedNormAct")) == (convolutions, norms)


@pytest.mark.parametrize("layout", FORMATS)
def test_a_block_keeps_the_error_rule(layout):
    block, original = seeded(BLOCKS["timm dilated"][0])
    assert_keeps_the_error_rule(block, original, MAP.contiguous(memory_format=layout))


def test_an_nchw_stage_converts_only_at_its_ends_and_hooks_see_nchw():
    stage, original = seeded(lambda: nn.Sequential(*(BLOCKS["torchvision basic"][0]() for _ in range(3))))
    assert backward_ops(stage, MAP).count("_Relayout") == 2
    seen = []
    for watched in (stage[1], stage[1].conv2, stage[1].relu):
        with watched.register_forward_hook(lambda _, x, y: seen.append((x[0].stride(), y.stride()))):
            stage.load_state_dict(original.state_dict())
            assert_same_step(stage, original, MAP)
            assert backward_ops(stage, MAP).count("_Convolution") >= 4
    assert set(seen) == {(MAP.stride(), MAP.stride())}
    assert step(stage, MAP)[2].is_contiguous()


class Odd(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.conv, self.other, self.body = nn.Conv2d(64, 64, 3, padding=1), nn.Conv2d(64, 64, 1), body
        self.norm, self.shift = nn.BatchNorm2d(64), nn.Parameter(torch.randn(64, 1, 1))

    def forward(self, x):
        x = x * 1
        return self.body(self, x) + 0.5 * x.mT.contiguous().mT


def adds_into_its_input(self, x):
    x += self.norm(self.conv(2 * x))
    return x.relu()


def changes_the_input_later(self, x):
    with_kernel = self.norm(self.conv(x.detach()[:]).detach())
    return (with_kernel + x.mul_(2)).relu()


def uses_the_middle(self, x):
    middle = self.norm(self.conv(x))
    return middle.relu() + middle


def drops_the_result(self, x):
    y = self.norm(self.conv(x))
    y.relu_()
    return y


@pytest.mark.parametrize(
    "body",
    [
        adds_into_its_input,
        changes_the_input_later,
        uses_the_middle,
        drops_the_result,
        lambda s, x: (s.norm(s.conv(x)) + s.norm(s.other(x))).relu(),  # the order of the running averages
        lambda s, x: (s.norm(s.conv(x)) + s.shift).relu(),
        lambda s, x: (s.norm(s.conv(x)) + x.mean((2, 3), keepdim=True)).relu(),
        lambda s, x: torch.add(s.norm(s.conv(x)), x, alpha=2).relu(),
        lambda s, x: (x.contiguous() + s.norm(s.conv(x))).relu(),
        lambda s, x: F.dropout(s.norm(s.conv(x)), 0.5),  # its mask depends on the format
    ],
)
def test_unusual_blocks(body):
    pair = seeded(lambda: Odd(body))
    for layout in FORMATS:
        assert_same_step(*pair, MAP.contiguous(memory_format=layout))


def test_a_frozen_block_takes_one_kernel_for_each_unit():
    block, original = (each.eval().requires_grad_(False) for each in seeded(BLOCKS["torchvision basic"][0]))
    with torch.profiler.profile() as profile:
        found = block(MAP)
    assert [event.name for event in profile.events()].count("gazeops::convolution_norm_act") == 2
    torch.testing.assert_close(found, original(MAP), rtol=1e-4, atol=1e-4)


def test_auto_leaves_small_maps_to_pytorch():
    block, _ = seeded(BLOCKS["torchvision basic"][0])
    with gazeops.use_backend("auto"):
        assert not runs_our_ops(block, MAP)
        assert runs_our_ops(block, torch.randn(2, 64, 32, 32)) == (extension.instruction_set != "baseline")


def test_a_call_that_ran_none_of_our_ops_is_not_checked_again(monkeypatch):
    block, original = seeded(lambda: conv_norm(64, 64, (3, 3)))
    checks, repeat = [], Reads.repeat
    monkeypatch.setattr(Reads, "repeat", lambda *args: checks.append(1) or repeat(*args))
    with gazeops.use_backend("auto"):
        for _ in range(3):
            assert_same_step(block, original, MAP)
    assert len(checks) == 1
    assert runs_our_ops(block, MAP)


@pytest.mark.parametrize("backend", ["auto", "native"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(backend, reentrant):
    # The two branches save tensors of one shape, so a repetition in another order would go unnoticed.
    block, original = seeded(lambda: torchvision.models.resnet.BasicBlock(64, 64, 1, shortcut(64, 1)))
    with gazeops.use_backend(backend):
        for each in (block, original) * 2:
            checkpoint(each, MAP.clone().requires_grad_(), use_reentrant=reentrant).square().sum().backward()
    found, expected = ([p.grad for p in each.parameters()] for each in (block, original))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


def test_an_input_that_is_written_to_is_not_copied():
    pair = seeded(lambda: nn.Sequential(nn.ReLU(inplace=True), nn.Conv2d(64, 64, 1)))
    x = MAP.clone()
    pair[0](x)
    assert torch.equal(x, MAP.relu())


def test_the_convolutions_of_a_forward_that_has_no_proof_are_swapped_one_by_one():
    model, original = seeded(lambda: Odd(lambda s, x: s.norm(s.conv(x)) if x.shape[2] > 3 else x))
    assert list(accelerated(model).swapped) == ["conv", "other"]
    for layout in FORMATS:
        x = MAP.contiguous(memory_format=layout)
        assert_same_step(model, original, x)
        assert "_Convolution" in backward_ops(copy.deepcopy(model), x)


@pytest.mark.parametrize("shape", [(0, 64, 4, 4), (2, 64, 1, 1), (2, 64, 1, 5), (2, 64, 2, 2)])
@pytest.mark.parametrize("layout", FORMATS)
def test_tiny_maps(shape, layout):
    block, original = (each.eval() for each in seeded(BLOCKS["torchvision bottleneck"][0]))
    x = torch.randn(shape).to(memory_format=layout)
    upsampled = (
        F.interpolate(each(x), (3, 3)) for each in (block, original)
    )  # takes its format from strides
    torch.testing.assert_close(*upsampled, rtol=1e-4, atol=1e-4, check_stride=shape[0] > 0)
