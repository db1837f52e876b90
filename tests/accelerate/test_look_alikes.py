"""Whatever computes something else keeps doing so."""

import copy

import pytest
import torch
import torch.nn.functional as F
from timm import layers
from timm.layers import coord_attn
from timm.models.swin_transformer import WindowAttention
from torch import nn

from gazeops.benchmarks.originals import CoordAtt, CrissCross, SPBlock
from tests.accelerate.helpers import accelerated, assert_same_step, runs_our_ops, trained

MAP, TOKENS = torch.randn(2, 16, 9, 11), torch.randn(2, 13, 32)


def criss_cross_with(forward):
    return type("LookAlike", (CrissCross,), {"forward": forward})(16)


def usual(self, x):
    return self.gamma * self.attend(x) + x


def stashing(self, x):
    self.attended = self.attend(x)
    return self.gamma * self.attended + x


def with_part(layer, name, part):
    setattr(layer, name, part)
    return layer


class Pooling(CrissCross):
    def attend(self, x):
        return x if x.shape[2] > 200 else super().attend(x)

    def forward(self, x):
        return super().forward(x)


class Multiplying(SPBlock):
    def forward(self, x):
        return x * super().forward(x)


class NormAfterExpanding(SPBlock):
    """The same outputs, but the running variance is corrected for another count."""

    def forward(self, x):
        rows, cols = self.conv1(self.pool1(x)).expand_as(x), self.conv2(self.pool2(x)).expand_as(x)
        return self.conv3(self.relu(self.bn1(rows) + self.bn2(cols))).sigmoid()


FORWARDS = {
    "only once gamma is not 0": (lambda self, x: self.gamma * self.attend(x).tanh() + x, "output"),
    "only in training": (lambda self, x: F.dropout(usual(self, x), 0.1, self.training), "train mode"),
    "only in gradients": (lambda self, x: self.gamma * self.attend(x.detach()) + x, "gradients"),
    "only for large values": (lambda self, x: self.gamma * self.attend(x.clamp(-20, 20)) + x, "output"),
    "only if H != W": (lambda self, x: usual(self, x).flatten(2).unflatten(2, x.mT.shape[2:]), "output"),
    "only if H == W": (lambda self, x: x if x.shape[2] == x.shape[3] else usual(self, x), "output"),
    "only on large maps": (lambda self, x: x if x.shape[2] > 200 else usual(self, x), "threshold"),
    "two results": (lambda self, x: (usual(self, x), x), "output"),
    "two inputs": (lambda self, x, y: usual(self, x + y), "trial run"),
    "in place": (lambda self, x: x.add_(self.gamma * self.attend(x.clone())), "input"),
    "keeps its attention": (stashing, "attributes"),
}


@pytest.mark.parametrize("difference", FORWARDS)
def test_another_forward(difference):
    forward, reason = FORWARDS[difference]
    layer = criss_cross_with(forward).eval()
    before = type(layer)
    assert reason in accelerated(layer).left[""]
    assert type(layer) is before


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: WindowAttention(32, 2), "relative_position_bias_table"),
        (lambda: coord_attn.StripAttn(16, gate_layer="hard_sigmoid"), "not a Sigmoid"),
        (lambda: with_part(CrissCross(16), "softmax", nn.Softmax(1)), "output"),
        (lambda: with_part(CoordAtt(16), "pool_h", nn.AdaptiveMaxPool2d((None, 1))), "pool_h"),
        (lambda: with_part(CrissCross(16), "forward", lambda x: x), "replaced"),
        (lambda: Pooling(16), "threshold"),
        (lambda: Multiplying(16), "output"),
        (lambda: NormAfterExpanding(16), "running statistics"),
    ],
)
def test_other_parts(make, reason):
    assert reason in accelerated(make()).left[""]


def test_layers_of_one_class_are_judged_apart():
    def forward(self, x):
        return self.factor * usual(self, x)

    first = with_part(criss_cross_with(forward), "factor", 1)
    report = accelerated(nn.Sequential(first, with_part(copy.deepcopy(first), "factor", 2)))
    assert (list(report.swapped), list(report.left)) == (["0"], ["1"])


def swapped_and_original(layer):
    original = copy.deepcopy(trained(layer))
    assert accelerated(layer).swapped
    return layer, original


def test_masks_and_other_arguments_go_to_the_original():
    layer, original = swapped_and_original(layers.Attention(32, 2))
    mask = torch.randn(13, 13)
    for args, kwargs in [((mask,), {}), ((), {"attn_mask": mask}), ((None, True), {})]:
        assert_same_step(layer, original, TOKENS, *args, **kwargs)
    torch.testing.assert_close(layer(x=TOKENS), original(TOKENS))
    assert runs_our_ops(layer, TOKENS, None, is_causal=False)
    with pytest.raises(TypeError, match="unknown"):
        layer(TOKENS, unknown=None)


def test_dropout_of_the_weights_goes_to_the_original_in_training():
    layer, original = swapped_and_original(layers.Attention(32, 2))
    layer.attn_drop.p = original.attn_drop.p = 0.5
    assert_same_step(layer, original, TOKENS)
    assert runs_our_ops(layer.eval(), TOKENS)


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


def test_changing_a_setting_undoes_the_swap():
    layer = with_part(criss_cross_with(lambda self, x: self.factor * usual(self, x)), "factor", 1)
    layer, original = swapped_and_original(layer)
    assert type(type(layer)(16)) is type(original)
    layer.factor = original.factor = 2
    assert_same_step(layer, original, MAP)
