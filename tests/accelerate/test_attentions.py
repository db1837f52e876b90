"""The attentions of timm, torchvision and Hugging Face, and hand-written ones."""

import copy
import itertools

import pytest
import timm
import torch
import torchvision
from timm.models.swin_transformer import WindowAttention
from torch import nn
from torch.utils.checkpoint import checkpoint

import gazeops
from tests.accelerate.helpers import (
    Untraceable,
    accelerated,
    assert_same_step,
    backward_ops,
    drawn,
    runs_our_ops,
    swapped_and_original,
)

PHOTO, TOKENS = drawn(2, 3, 32, 32), drawn(2, 13, 32)


def hugging_face(name, **options):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    options = {
        "Segformer": {
            "hidden_sizes": [16, 32],
            "depths": [1, 1],
            "num_encoder_blocks": 2,
            "sr_ratios": [2, 1],
        },
        "Swin": {"embed_dim": 16, "depths": [2], "num_heads": [2], "window_size": 4},
        "Beit": sizes | {"use_relative_position_bias": True, "patch_size": 8},
    }.get(name, sizes | {"patch_size": 8}) | options
    config = getattr(transformers, f"{name}Config")(image_size=32, **options)
    return getattr(transformers, f"{name}Model")(config)


def from_timm(name, **options):
    return timm.create_model(name, img_size=32, embed_dim=32, num_classes=3, **options)


MODELS = {
    "torchvision": lambda: torchvision.models.VisionTransformer(32, 8, 2, 2, 32, 16),
    "timm swin": lambda: from_timm(
        "swin_tiny_patch4_window7_224", depths=(2,), num_heads=(2,), window_size=4
    ),
    "timm beit": lambda: from_timm("beit_base_patch16_224", depth=2, num_heads=2, patch_size=8),
    "timm dinov3": lambda: from_timm("vit_small_patch16_dinov3", depth=2, num_heads=2, patch_size=8),
    **{name: lambda name=name: hugging_face(name) for name in ("ViT", "Dinov2", "Segformer", "Swin", "Beit")},
}


@pytest.mark.parametrize("name", MODELS)
def test_each_listed_attention_runs(name):
    model, original = swapped_and_original(MODELS[name]())
    listed = [kind for kind in accelerated(model).swapped.values() if "attention" in kind]
    for training in (True, False):
        assert_same_step(model.train(training), original.train(training), PHOTO)
        ops = backward_ops(copy.deepcopy(model), PHOTO)
        assert ops.count("_Attention") + ops.count("_PackedAttention") == len(listed) == 2


def test_hugging_face_saves_the_model_under_its_own_name(tmp_path):
    model = gazeops.accelerate(hugging_face("Segformer"), None)
    model.save_pretrained(tmp_path)
    assert model.config.architectures == ["SegformerModel"]


def test_what_would_never_run_is_not_listed():
    class WantsWeights(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(32, 2)

        def forward(self, x):
            return self.attention(x, x, x)[0]

    class Checkpointed(Untraceable):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    for model, reason in (
        (hugging_face("ViT", attn_implementation="eager"), '"eager"'),
        (WantsWeights(), "need_weights"),
        (Checkpointed(), "checkpoints"),
    ):
        report = accelerated(model)
        assert not report.swapped
        assert reason in next(iter(report.left.values()))


@pytest.mark.parametrize("fused", [True, False])
def test_shifted_windows_with_a_learned_bias(fused):
    layer = WindowAttention(32, 2, window_size=3)
    layer.fused_attn = fused
    pair, x = swapped_and_original(layer), torch.randn(8, 9, 32)
    for mask in (None, -100.0 * (torch.rand(4, 9, 9) < 0.3)):
        assert_same_step(*pair, x, mask=mask)
        assert "_PackedAttention" in backward_ops(layer, x, mask=mask)


class Axial(nn.Module):
    """Along one axis of a map, with the heads folded into the batch."""

    def __init__(self):
        super().__init__()
        self.to_q, self.to_kv, self.to_out = nn.Linear(32, 32), nn.Linear(32, 64), nn.Linear(32, 32)

    def forward(self, x, context=None):
        context = x if context is None else context
        q, k, v = self.to_q(x), *self.to_kv(context).chunk(2, dim=-1)
        lines, _, channels, width = *q.shape, 16
        q, k, v = map(lambda t: t.reshape(lines, -1, 2, width).transpose(1, 2).flatten(0, 1), (q, k, v))  # noqa: C417
        weights = (torch.einsum("bid,bjd->bij", q, k) * width**-0.5).softmax(dim=-1)
        out = torch.einsum("bij,bjd->bid", weights, v)
        out += 1
        return self.to_out(out.view(lines, 2, -1, width).transpose(1, 2).reshape(lines, -1, channels))


def test_axial_attention():
    pair = swapped_and_original(Axial())
    for context in (None, torch.randn(2, 5, 32)):
        assert_same_step(*pair, TOKENS, context)
        assert runs_our_ops(pair[0], TOKENS, context)


def test_calls_of_sdpa_in_code_that_has_no_proof():
    pair = swapped_and_original(Untraceable())
    mask = torch.randn(13, 7)
    covered = [{}, {"scale": 0.7}, {"attn_mask": mask > -1}, {"attn_mask": mask.requires_grad_()}]
    covered.append({"attn_mask": torch.randn(2, 13, 7)})
    for options in [*covered, {"is_causal": True}, {"dropout_p": 0.5}]:
        assert_same_step(*pair, TOKENS, **options)
        assert runs_our_ops(pair[0], TOKENS, **options) == any(options is each for each in covered)


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))))
def test_the_result_has_the_strides_that_sdpa_gives(order):
    class Plain(nn.Module):
        def forward(self, x):
            return nn.functional.scaled_dot_product_attention(x, x, x)

    x = torch.randn(2, 3, 5, 8).permute(order).contiguous().permute([order.index(i) for i in range(4)])
    assert_same_step(*swapped_and_original(Plain()), x)


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("options", [{}, {"bias": False}, {"kdim": 8, "vdim": 8}])
def test_multihead_attention(batch_first, options):
    class Caller(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.MultiheadAttention(32, 2, batch_first=batch_first, **options)

        def forward(self, x, **masks):
            x = x if batch_first else x.transpose(0, 1)
            other = x[..., :8] if "kdim" in options else x
            return self.inner(x, other, other, need_weights=False, **masks)

    pair = swapped_and_original(Caller())
    hidden, padding = torch.rand(13, 13) < 0.3, torch.arange(13) >= torch.tensor([[9], [13]])
    for masks in (
        {},
        {"attn_mask": hidden, "key_padding_mask": padding},
        {"attn_mask": torch.randn(4, 13, 13)},
    ):
        assert_same_step(*pair, TOKENS, **masks)
        assert runs_our_ops(pair[0], TOKENS, **masks)
