"""Each map against the same weights written out in full."""

import numpy as np
import pytest
import torch
from timm.models.vision_transformer import VisionTransformer

from gazeops.errors import InputError
from gazeops.models import create_model
from gazeops.models.maps import attention_maps
from tests.models.small import crops, small_model

PIXEL = (0.7, 0.2)


def inputs_of(layers, model, *images):
    seen = []
    hooks = [layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])) for layer in layers]
    model.eval()(*images)
    for hook in hooks:
        hook.remove()
    return seen


def assert_same(found, expected):
    expected = expected.detach().numpy()
    np.testing.assert_allclose(found.values, expected, rtol=0, atol=1e-3 * np.ptp(expected))


def test_criss_cross_weights_of_the_chosen_pixel():
    model, face = small_model("spmcca", trunk_width=32), crops()[0]
    layer = model.trunk.after["layer1"].attention
    layer.query_conv.weight.data *= 20
    maps = attention_maps(model, face, pixel=PIXEL)[1]
    y, x = torch.arange(144) // 12, torch.arange(144) % 12
    apart = (y[:, None] != y) & (x[:, None] != x)
    first, second = (
        (layer.query_conv(seen)[1].flatten(1).T @ layer.key_conv(seen)[1].flatten(1))
        .masked_fill(apart, -torch.inf)
        .softmax(1)
        for seen in inputs_of([layer], model, face)
    )
    chosen = 2 * 12 + 8
    assert_same(maps["Criss-cross"], second[chosen].view(12, 12))
    assert_same(maps["Criss-cross, 2 passes"], (second @ first)[chosen].view(12, 12))


@pytest.mark.parametrize("relu", [False, True])
def test_strip_gates_are_what_the_layer_multiplies_by(relu):
    model, face = small_model("spmcca", strip_relu=relu), crops(1)[0]
    gate = model.trunk.layer2[0].gate
    gate.conv3.weight.data *= 50
    x = inputs_of([gate], model, face)[0] + 1e-12
    assert_same(attention_maps(model, face)[0]["Strip gates, 6×6"], (gate(x) / x)[0].mean(0))


@pytest.mark.parametrize(("structure", "side"), [("parallel", 3), ("serial", 6)])
def test_the_transformers_attention_and_rollout(structure, side):
    model, images = small_model("cta", vit_depth=2, structure=structure), crops(1)
    layers = [block.attn for block in model.vit.blocks]
    for layer in layers:
        layer.qkv.weight.data *= 10
    dense = []
    for layer, x in zip(layers, inputs_of(layers, model, *images), strict=True):
        q, k, _ = layer.qkv(x)[0].chunk(3, 1)  # one head
        dense.append((q @ k.T / 32**0.5).softmax(1))
    maps, face = attention_maps(model, *images, pixel=PIXEL)[0], slice(1, 1 + side * side)
    chosen = 1 + int(0.2 * side) * side + int(0.7 * side)
    assert_same(maps["ViT attention"], (sum(dense) / 2)[chosen, face].view(side, side))
    first, second = ((weights + torch.eye(len(weights))) / 2 for weights in dense)
    assert_same(maps["ViT rollout"], (second @ first).mean(0)[face].view(side, side))


def test_acfusion_shows_the_left_eye_on_the_left():
    model, images = small_model("cta"), crops(1)
    spatial = model.eye_fusion.second
    x = inputs_of([spatial], model, *images)[0]
    left, right = spatial(x).sum(1) / x.sum(1)
    assert_same(attention_maps(model, *images)[0]["ACFusion"], torch.cat([left, right], 1))


def test_sensitivity_lies_where_the_network_looks():
    model = small_model("l2cs")
    window = torch.zeros(48, 48)
    window[3:9, 30:42] = 1
    model.trunk.register_forward_pre_hook(lambda _, inputs: inputs[0] * window)
    (maps,) = attention_maps(model, crops(1)[0])
    assert list(maps) == ["Sensitivity"]
    assert maps["Sensitivity"].values[1:3, 10:14].sum() == pytest.approx(1)


def test_the_model_is_left_as_it_was():
    model = small_model("spmcca").train()
    model.trunk.bn1.eval()
    before = {key: value.clone() for key, value in model.state_dict().items()}
    with torch.inference_mode():
        assert "Sensitivity" in attention_maps(model, crops(1)[0], pixel=(1, 1))[0]
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert (model.trunk.layer1.training, model.trunk.bn1.training) == (True, False)
    assert all(p.grad is None for p in model.parameters())
    assert not any(module._forward_hooks for module in model.modules())
    with pytest.raises(InputError, match="shares of the face's side"):
        attention_maps(model, crops(1)[0], pixel=(40, 12))


def test_a_users_timm_transformer():
    torch.manual_seed(0)
    network = VisionTransformer(32, 8, num_classes=2, embed_dim=16, depth=1, num_heads=2, qk_norm=True)
    model, face, weights = create_model(network, image_size=32), crops(1)[0], []
    layer = model.network.blocks[0].attn
    layer.fused_attn = False
    layer.attn_drop.register_forward_hook(lambda _, __, output: weights.append(output))
    maps = attention_maps(model, face, pixel=PIXEL)[0]
    assert_same(maps["ViT attention"], weights[0][0].mean(0)[1 + 2, 1:].view(4, 4))
