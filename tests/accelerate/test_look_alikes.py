"""Whatever computes something else keeps doing so, at sizes far past those of any probe."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from timm.layers import coord_attn
from torch import nn

from gazeops.benchmarks.originals import CoordAtt, CrissCross, SPBlock
from tests.accelerate.helpers import (
    Attention,
    accelerated,
    assert_keeps_the_error_rule,
    assert_same_step,
    backward_ops,
    drawn,
    trained,
)

MAP, LARGE_VALUES, TALL = drawn(2, 16, 9, 11), 30 * drawn(1, 16, 7, 7), drawn(1, 16, 201, 3)


def criss_cross_with(forward):
    return type("LookAlike", (CrissCross,), {"forward": forward})(16)


def usual(self, x):
    return self.gamma * self.attend(x) + x


def stashing(self, x):
    self.attended = self.attend(x)
    return self.gamma * self.attended + x


def in_place(self, x):
    x = x.clone()
    attended = self.attend(x * 1)
    x.mul_(2)
    return self.gamma * attended + x


def with_part(layer, name, part):
    setattr(layer, name, part)
    return layer


class Pooling(CrissCross):
    def attend(self, x):
        return x if x.shape[2] > 200 else super().attend(x)

    def forward(self, x):
        return super().forward(x)


class Softmax(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.change = change

    def forward(self, scores):
        return self.change(scores.softmax(3))


def weights_by(change):
    return with_part(CrissCross(16), "softmax", Softmax(change))


def cut(weights):
    return torch.cat([weights[..., :64], weights[..., 64:] + weights[..., 64:]], 3)


class Multiplying(SPBlock):
    def forward(self, x):
        return x * super().forward(x)


class NormAfterExpanding(SPBlock):
    """The same outputs, but the running variance is corrected for another count."""

    def forward(self, x):
        rows, cols = self.conv1(self.pool1(x)).expand_as(x), self.conv2(self.pool2(x)).expand_as(x)
        return self.conv3(self.relu(self.bn1(rows) + self.bn2(cols))).sigmoid()


class ChangedBetweenPools(CoordAtt):
    def forward(self, x):
        x = x.clone()
        rows = x.mean(3, keepdim=True)
        x.add_(1)
        return x * rows.sigmoid() * self.pool_w(x).sigmoid()


class WritesToItsStrips(CoordAtt):
    def forward(self, x):
        return self.pool_h(x).sigmoid_() * self.pool_w(x).sigmoid_() * x


# Each with a word of the reason for leaving it, or None where the part that is ours can be swapped.
LAYERS = {
    "only once gamma is not 0": (lambda s, x: s.gamma * s.attend(x).tanh() + x, None),
    "only in training": (lambda s, x: F.dropout(usual(s, x), 0.1, s.training), None),
    "only in gradients": (lambda s, x: s.gamma * s.attend(x.detach()) + x, None),
    "only for large values": (lambda s, x: s.gamma * s.attend(x.clamp(-20, 20)) + x, None),
    "only if H != W": (lambda s, x: usual(s, x).flatten(2).unflatten(2, x.mT.shape[2:]), None),
    "two results": (lambda s, x: (usual(s, x), x), None),
    "x comes first": (lambda s, x: x + s.gamma * s.attend(x), None),
    "in place": (in_place, None),
    "only if H == W": (lambda s, x: x + 0 if x.shape[2] == x.shape[3] else usual(s, x), "branches"),
    "only on large maps": (lambda s, x: x + 0 if x.shape[2] > 200 else usual(s, x), "branches"),
    "only on listed sizes": (lambda s, x: x + 0 if x.shape[2] in {7, 201} else usual(s, x), "branches"),
    "keeps its attention": (stashing, "`attended`"),
}
OTHERS = {
    "threshold in a base": (lambda: Pooling(16), "branches"),
    "another axis": (lambda: with_part(CrissCross(16), "softmax", nn.Softmax(1)), "output"),
    "weights clamped": (lambda: weights_by(lambda w: w.clamp(max=0.999999)), "clamp"),
    "weights detached": (lambda: weights_by(lambda w: w.detach()), "detach"),
    "far weights doubled": (lambda: weights_by(cut), "constant 64"),
    "replaced forward": (lambda: with_part(CrissCross(16), "forward", torch.neg), "replaced"),
    "max pool": (lambda: with_part(CoordAtt(16), "pool_h", nn.AdaptiveMaxPool2d((None, 1))), None),
    "hard gate": (lambda: coord_attn.StripAttn(16, gate_layer="hard_sigmoid"), "no gate"),
    "multiplying": (lambda: Multiplying(16), None),
    "norm after expanding": (lambda: NormAfterExpanding(16), None),
    "changed between pools": (lambda: ChangedBetweenPools(16), "no gate"),
    "writes to its strips": (lambda: WritesToItsStrips(16), None),
}


@pytest.mark.parametrize("name", [*LAYERS, *OTHERS])
def test_a_layer_on_maps(name):
    make, reason = (LAYERS | OTHERS)[name]
    layer = trained(criss_cross_with(make) if name in LAYERS else make())
    original = copy.deepcopy(layer)
    left = accelerated(layer).left
    if reason:
        assert reason in left[""]
        assert type(layer) is type(original)
    else:
        assert not left
    assert_keeps_the_error_rule(layer.eval(), original.eval(), LARGE_VALUES)
    assert_same_step(layer.train(), original.train(), MAP)
    assert_same_step(layer, original, TALL.contiguous(memory_format=torch.channels_last))


class Chunks(Attention):
    def forward(self, x):
        return torch.cat([self.attend(piece) for piece in x.split(49, 1)], 1)


class Halves(Attention):
    def forward(self, x):
        long = x.shape[1] > 64
        return self.attend(x[:, ::2] if long else x)


def window(scores, fill=-math.inf):
    i = torch.arange(scores.shape[-1])
    return scores.masked_fill((i[:, None] - i).abs() > 16, fill)


def own_window(scores):
    i = torch.arange(197)
    return scores.masked_fill((i[:, None] - i).abs() > 16, -math.inf)


def top(scores):
    best = scores.topk(min(32, scores.shape[-1]), -1)
    return torch.full_like(scores, -math.inf).scatter(-1, best.indices, best.values)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (Attention, None),
        (lambda: Attention(window), "used elsewhere"),
        (lambda: Attention(own_window), None),
        (lambda: Attention(lambda s: (s + torch.arange(197.0).sin()) / 3), None),
        (lambda: Attention(lambda s: window(s, -1.0)), "masked_fill"),
        (lambda: Attention(top), "branches"),
        (lambda: Attention(lambda s: (s / 30).tanh() * 30), "tanh"),
        (lambda: Attention(lambda s: s + s.mT), "its scores"),
        (lambda: Attention(weights=lambda w: w * w), "weights"),
        (lambda: Attention(weights=lambda w: F.dropout(w, 0.5)), "dropout"),
        (Chunks, "loops"),
        (Halves, "branches"),
    ],
)
def test_attention_that_differs_only_on_long_sequences(make, reason):
    layer, x = trained(make()), 2 * torch.randn(2, 197, 32)
    original = copy.deepcopy(layer)
    report = accelerated(layer)
    assert (reason in report.left[""]) if reason else report.swapped
    assert ("_PackedAttention" in backward_ops(layer, x)) == (reason is None)
    assert_same_step(layer, original, x)
