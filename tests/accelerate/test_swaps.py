"""Known layers are swapped, and the model is otherwise as it was."""

import copy
import io
import threading

import pytest
import timm
import torch
from timm import layers
from timm.layers import coord_attn
from torch import nn

import gazeops
from gazeops.benchmarks.originals import CoordAtt, CrissCross, SPBlock
from tests.accelerate.helpers import MmcvCrissCross, accelerated, assert_same_step, runs_our_ops, trained

MAP, TOKENS = torch.randn(2, 16, 9, 11), torch.randn(2, 13, 32)


def unfused_vit():
    layer = layers.Attention(32, 2)
    layer.fused_attn, layer.scale = False, 0.7
    return layer


LAYERS = {
    "ccnet": (lambda: CrissCross(16), "criss-cross attention"),
    "mmcv": (lambda: MmcvCrissCross(16), "criss-cross attention"),
    "spblock": (lambda: SPBlock(16), "SPBlock"),
    "coordatt": (lambda: CoordAtt(16), "coordinate attention"),
    "timm-coord": (
        lambda: coord_attn.CoordAttn(16, gate_layer="hard_sigmoid", has_skip=True),
        "coordinate attention",
    ),
    "timm-simple": (lambda: coord_attn.SimpleCoordAttn(16), "simple coordinate attention"),
    "timm-local": (lambda: coord_attn.EfficientLocalAttn(16, has_skip=True), "efficient local attention"),
    "timm-strip": (lambda: coord_attn.StripAttn(16, has_skip=True), "strip attention"),
    "timm-strip-bare": (lambda: coord_attn.StripAttn(16, use_conv=False), "strip attention"),
    "vit": (lambda: layers.Attention(32, 2, qkv_bias=True, proj_drop=0.3), "ViT attention"),
    "vit-own-scale": (unfused_vit, "ViT attention"),
    "vit-normed": (
        lambda: layers.Attention(32, 2, qk_norm=True, scale_norm=True, gated=True, norm_layer=nn.LayerNorm),
        "ViT attention",
    ),
}


@pytest.fixture(params=LAYERS)
def pair(request):
    """A swapped layer, which is the whole model; its original; and an input."""
    make, kind = LAYERS[request.param]
    layer = trained(make())
    original = copy.deepcopy(layer)
    report = accelerated(layer)
    assert (report.swapped, report.left) == ({"": kind}, {})
    return layer, original, TOKENS if kind == "ViT attention" else MAP


def test_outputs_gradients_and_statistics_stay(pair):
    layer, original, x = pair
    for training in (True, False):
        assert_same_step(layer.train(training), original.train(training), x)
    assert list(layer.state_dict()) == list(original.state_dict())
    assert isinstance(layer, type(original))
    assert layer(x).is_contiguous()  # callers may view it
    assert runs_our_ops(layer, x)
    assert not runs_our_ops(original, x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_gives_the_same_dtype(pair, dtype):
    layer, original, x = pair
    with torch.autocast("cpu"):
        found, expected = layer.eval()(x.to(dtype)), original.eval()(x.to(dtype))
    torch.testing.assert_close(found, expected, rtol=0, atol=0.03 * expected.abs().max().item())


def test_copies_and_pickles_are_swapped_and_independent(pair):
    layer, original, x = pair
    file = io.BytesIO()
    torch.save(layer, file)
    file.seek(0)
    twins = copy.deepcopy(layer), torch.load(file, weights_only=False)
    for parameter in layer.parameters():
        parameter.detach().zero_()
    for twin in twins:
        assert_same_step(twin, copy.deepcopy(original), x)
        assert runs_our_ops(twin, x)


def test_the_check_leaves_no_trace():
    model = nn.Sequential(CrissCross(16), CoordAtt(16), SPBlock(16).eval())
    model[0].query_conv.requires_grad_(False)
    model(MAP).sum().backward()
    calls = []
    for module in (model[1], model[1].conv1):
        module.register_forward_hook(lambda *_: calls.append(1))

    def snapshot():
        grads = [p.grad for p in model.parameters()]
        flags = [m.training for m in model.modules()] + [p.requires_grad for p in model.parameters()]
        return copy.deepcopy([model.state_dict(), grads, flags, torch.get_rng_state()])

    before, parameters = snapshot(), list(model.parameters())
    assert len(accelerated(model).swapped) == 3
    torch.testing.assert_close(snapshot(), before, rtol=0, atol=0)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert not calls
    model(MAP)
    assert len(calls) == 2


@pytest.mark.parametrize(
    "mode",
    [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta")],
    ids=["no_grad", "inference_mode", "autocast", "meta"],
)
def test_the_callers_mode_and_dtype_do_not_matter(mode):
    with mode(), gazeops.use_backend("native"):
        assert len(accelerated(nn.Sequential(CrissCross(16), CoordAtt(16)).bfloat16()).swapped) == 2


def test_the_check_does_not_wait_for_other_processes(monkeypatch):
    model = nn.SyncBatchNorm.convert_sync_batchnorm(SPBlock(16), process_group=threading.Lock())
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    assert accelerated(model).swapped
    assert type(model.bn1) is nn.SyncBatchNorm


def test_auto_leaves_small_inputs_to_the_original():
    layer = gazeops.accelerate(CoordAtt(16), report=None)
    with gazeops.use_backend("auto"):
        assert not runs_our_ops(layer, MAP)
        assert runs_our_ops(layer, torch.randn(4, 16, 112, 112))


def test_a_shared_layer_stays_shared_and_a_second_call_changes_nothing():
    layer = CrissCross(16)
    model = nn.Sequential(layer, layer)
    first, fused = accelerated(model), type(layer)
    assert model[0] is model[1] is layer
    assert accelerated(model) == first
    assert type(layer) is fused


@pytest.fixture
def vit():
    return timm.create_model("vit_tiny_patch16_224", img_size=32, embed_dim=48, depth=5, num_classes=3).eval()


def test_a_timm_vit_and_the_printed_report(vit, capsys):
    original, x = copy.deepcopy(vit), torch.randn(2, 3, 32, 32)
    gazeops.accelerate(vit)
    assert "swapped blocks.0.attn, blocks.1.attn, blocks.2.attn and 2 more: ViT" in capsys.readouterr().out
    assert_same_step(vit, original, x)
    assert runs_our_ops(vit, x)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "convert",
    [
        lambda model, x: torch.compile(model, fullgraph=True, backend="eager"),
        lambda model, x: torch.export.export(
            model, (x,), dynamic_shapes=[{0: torch.export.Dim("b")}]
        ).module(),
        lambda model, x: torch.fx.symbolic_trace(model),
        lambda model, x: torch.jit.script(model),
    ],
    ids=["compile", "export", "fx", "script"],
)
def test_torchs_tools_still_take_the_model(convert):
    for layer, x in ((layers.Attention(32, 2), TOKENS), (coord_attn.CoordAttn(16), MAP)):
        model = nn.Sequential(layer).eval()
        expected = model(x)
        assert accelerated(model).swapped
        torch.testing.assert_close(convert(model, x)(x), expected)


def test_models_with_nothing_to_swap():
    assert "no layer" in str(accelerated(timm.models.resnet.Bottleneck(16, 4)))
    assert "already" in accelerated(gazeops.nn.CrissCrossAttention(16)).left[""]
    with pytest.raises(TypeError, match="model must be"):
        gazeops.accelerate({})
