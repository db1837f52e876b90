"""What a trace read is checked at each call, and what it cannot follow ends it."""

import copy
import random
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from timm import layers
from torch import nn
from torch.nn.utils import parametrizations, prune

from gazeops.benchmarks.originals import CrissCross, SPBlock
from tests.accelerate.helpers import (
    accelerated,
    assert_same_step,
    backward_ops,
    drawn,
    runs_our_ops,
    swapped_and_original,
)

MAP, TOKENS = drawn(2, 16, 9, 11), drawn(2, 13, 32)
FACTOR, SETTINGS, LOG, TABLE = 1, types.SimpleNamespace(factor=1), [], {"factor": 1}


def helper(x):
    return FACTOR * x


class Layer(CrissCross):
    """`extra(self, y)` follows the attention."""

    shared = 1

    def __init__(self, extra=None):
        super().__init__(16)
        self.factor, self.factors, self.extra, self.child = 1, [1], extra, nn.Identity()

    def method(self, y):
        return y

    def forward(self, x):
        return self.extra(self, super().forward(x))


def on_each(change):
    return lambda layers, patch: [change(layer) for layer in layers]


def setting(owner, name, value):
    return lambda layers, patch: patch.setattr(owner, name, value)


HERE = sys.modules[__name__]
CHANGES = {
    "attribute": (lambda s, y: s.factor * y, on_each(lambda s: setattr(s, "factor", 2))),
    "past __setattr__": (lambda s, y: s.factor * y, on_each(lambda s: vars(s).update(factor=2))),
    "list": (lambda s, y: s.factors[0] * y, on_each(lambda s: s.factors.insert(0, 2))),
    "class attribute": (lambda s, y: s.shared * y, setting(Layer, "shared", 2)),
    "was missing": (lambda s, y: getattr(s, "late", 1) * y, on_each(lambda s: setattr(s, "late", 2))),
    "hasattr": (
        lambda s, y: -y if hasattr(s, "late") else y,
        on_each(lambda s: setattr(s, "late", nn.ReLU())),
    ),
    "method": (lambda s, y: s.method(y), setting(Layer, "method", lambda s, y: 2 * y)),
    "method on the object": (lambda s, y: s.method(y), on_each(lambda s: setattr(s, "method", torch.neg))),
    "forward": (lambda s, y: y, setting(Layer, "forward", lambda s, x: -x)),
    "forward of a base": (lambda s, y: y, setting(CrissCross, "forward", lambda s, x: -x)),
    "child": (lambda s, y: s.child(y), on_each(lambda s: setattr(s, "child", nn.Tanh()))),
    "child's setting": (lambda s, y: y, on_each(lambda s: setattr(s.softmax, "dim", 1))),
    "child's forward": (lambda s, y: s.child(y), setting(nn.Identity, "forward", lambda s, y: -y)),
    "hook": (lambda s, y: y, on_each(lambda s: s.softmax.register_forward_hook(lambda *a: a[2].square()))),
    "compiled child": (lambda s, y: y, on_each(lambda s: s.softmax.compile(backend="eager"))),
    "pruned": (lambda s, y: y, on_each(lambda s: prune.l1_unstructured(s.key_conv, "weight", 0.5))),
    "parametrised": (lambda s, y: y, on_each(lambda s: parametrizations.weight_norm(s.key_conv))),
    "global of a helper": (lambda s, y: helper(y), setting(HERE, "FACTOR", 2)),
    "global function": (lambda s, y: helper(y), setting(HERE, "helper", torch.neg)),
    "global object": (lambda s, y: SETTINGS.factor * y, setting(SETTINGS, "factor", 2)),
    "torch's function": (lambda s, y: F.relu(y), setting(F, "relu", torch.neg)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_later_change_is_followed(name, monkeypatch):
    extra, change = CHANGES[name]
    pair = swapped_and_original(Layer(extra))
    assert runs_our_ops(pair[0], MAP)
    change(pair, monkeypatch)
    assert not runs_our_ops(pair[0], MAP)
    assert_same_step(*pair, MAP)


def test_a_closed_over_value_is_followed_and_a_second_call_proves_anew():
    factor = 1
    pair = swapped_and_original(Layer(lambda s, y: factor * y))
    factor = 2
    assert_same_step(*pair, MAP)
    assert accelerated(pair[0]).swapped
    assert runs_our_ops(pair[0], MAP)
    assert_same_step(*pair, MAP)


class MayGiveNothing(nn.Linear):
    def forward(self, y):
        return None


def asks_for_none(self, y):
    found = self.child(y)
    return y if found is None else found


def catches(self, y):
    try:
        return y.view(-1)
    except RuntimeError:
        return y


@pytest.mark.parametrize(
    ("extra", "reason"),
    [
        (lambda s, y: y * random.random(), "`random`"),
        (lambda s, y: y if torch.rand(1) < 0.5 else -y, "branches"),
        (lambda s, y: y if torch.is_grad_enabled() else -y, "`is_grad_enabled`"),
        (torch.no_grad()(lambda s, y: -y), "cannot follow"),
        (lambda s, y: LOG.append(y) or y, "`append`"),
        (lambda s, y: print(y) or y, "`print`"),
        (lambda s, y: TABLE["factor"] * y, "`TABLE`"),
        (lambda s, y: s.factors.append(1) or y, "changes a list"),
        (lambda s, y: y if y.dtype is torch.float32 else -y, "`is`"),
        (lambda s, y: y if y.dtype == torch.float32 else -y, "branches"),
        (lambda s, y: y if y.device.type == "cpu" else -y, "branches"),
        (lambda s, y: -y if y.dtype.is_floating_point else y, "branches"),
        (lambda s, y: y if isinstance(s.gamma, torch.Tensor) else -y, "type"),
        (lambda s, y: y if hasattr(s.child(y), "shape") else -y, "type"),
        (lambda s, y: y if f"{y.device}" == "cpu" else -y, "text"),
        (lambda s, y: y if isinstance(s.child(y), tuple) else -y, "type"),
        (lambda s, y: y if s.gamma.grad is None else -y, "`grad`"),
        (lambda s, y: y * len(y), "length"),
        (lambda s, y: y * int(y.shape[2]), "plain number"),
        (lambda s, y: y if s.child(y) is None else -y, "None"),
        (asks_for_none, "None"),
        (catches, "`try`"),
    ],
)
def test_what_a_graph_cannot_hold_leaves_the_layer(extra, reason, capsys):
    layer = Layer(extra)
    layer.child = MayGiveNothing(2, 2)
    state = random.getstate()
    assert reason in accelerated(layer).left[""]
    assert (type(layer), layer.factors, LOG, capsys.readouterr().out) == (Layer, [1], [], "")
    assert random.getstate() == state


def test_layers_of_one_class_are_judged_apart():
    first = Layer(lambda s, y: s.factor * y)
    second = copy.deepcopy(first)
    second.factor = 2
    pair = swapped_and_original(nn.Sequential(first, second))
    assert backward_ops(pair[0], MAP).count("_CrissCrossAttention") == 2
    assert_same_step(*pair, MAP)


def test_odd_modules_are_left_and_the_rest_is_swapped():
    class Final(CrissCross):
        def __init_subclass__(cls):
            raise TypeError("final")

    report = accelerated(nn.Sequential(Final(16), nn.Sequential(nn.LazyConv2d(16, 1)), CrissCross(16)))
    assert list(report.swapped) == ["2"]
    assert report.left["0"] == "its class allows no subclass: final"


def test_a_new_layer_of_a_swapped_ones_type_is_plain():
    layer, original = swapped_and_original(CrissCross(16))
    assert type(type(layer)(16)) is type(original)


def test_masks_and_other_arguments():
    layer, original = swapped_and_original(layers.Attention(32, 2))
    mask = torch.randn(13, 13)
    for args, kwargs in [((mask,), {}), ((), {"attn_mask": mask > 0}), ((None, True), {})]:
        assert_same_step(layer, original, TOKENS, *args, **kwargs)
    torch.testing.assert_close(layer(x=TOKENS), original(TOKENS))
    assert runs_our_ops(layer, TOKENS, None, is_causal=False)
    assert runs_our_ops(layer, TOKENS, mask)
    with pytest.raises(TypeError, match="unknown"):
        layer(TOKENS, unknown=None)
    with pytest.raises(TypeError, match="multiple values"):
        layer(TOKENS, x=TOKENS)


@pytest.mark.parametrize("fused", [True, False])
def test_dropout_of_the_weights_goes_to_the_original_in_training(fused):
    layer = layers.Attention(32, 2, attn_drop=0.5)
    layer.fused_attn = fused
    layer, original = swapped_and_original(layer)
    assert_same_step(layer, original, TOKENS)
    assert runs_our_ops(layer.eval(), TOKENS)
    layer.attn_drop.train(), original.eval().attn_drop.train()
    assert_same_step(layer, original, TOKENS)


def test_a_hook_on_the_weights_still_sees_them():
    layer, _ = swapped_and_original(CrissCross(16))
    seen = []
    with layer.softmax.register_forward_hook(lambda _, __, weights: seen.append(weights.shape)):
        layer(MAP)
    assert seen == [(2, 9, 11, 20)]
    assert runs_our_ops(layer, MAP)


def test_a_child_that_is_replaced_later_is_used():
    pair = swapped_and_original(SPBlock(16))
    for layer in pair:
        layer.relu = nn.GELU()
    assert_same_step(*pair, MAP)
