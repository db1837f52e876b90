"""Known layers are swapped, and the model is otherwise as it was."""

import copy
import io
import itertools
import pickle
import threading

import pytest
import timm
import torch
import torchvision
from timm import layers
from timm.layers import coord_attn
from torch import nn

import gazeops
from gazeops.benchmarks.originals import ELA, EMA, CoordAtt, CrissCross, SPBlock
from gazeops.swap import fused_class
from tests.accelerate.helpers import (
    FORMATS,
    MmcvCrissCross,
    accelerated,
    assert_same_step,
    drawn,
    runs_our_ops,
    trained,
)

MAP, TOKENS = drawn(2, 16, 9, 11), drawn(2, 13, 32)


def unfused_vit():
    layer = layers.Attention(32, 2)
    layer.fused_attn, layer.scale = False, 0.7
    return layer


class Renamed(nn.Module):
    """Coordinate attention as in its authors' MobileNetV2, which stretches the factors to the whole map."""

    def __init__(self):
        super().__init__()
        self.squeeze = nn.Sequential(nn.Conv2d(16, 8, 1), nn.BatchNorm2d(8), nn.Hardswish())
        self.conv2, self.conv3 = nn.Conv2d(8, 16, 1), nn.Conv2d(8, 16, 1)

    def forward(self, x):
        h, w = x.shape[2:]
        pool = nn.functional.adaptive_avg_pool2d
        rows, cols = self.squeeze(torch.cat([pool(x, (h, 1)), pool(x, (1, w)).mT], 2)).split([h, w], 2)
        return (
            x * self.conv3(cols.mT).sigmoid().expand(-1, -1, h, w) * self.conv2(rows).sigmoid().expand_as(x)
        )


LAYERS = {
    "ccnet": (lambda: CrissCross(16), "criss-cross attention"),
    "mmcv": (lambda: MmcvCrissCross(16), "criss-cross attention"),
    "spblock": (lambda: SPBlock(16), "SPBlock"),
    "coordatt": (lambda: CoordAtt(16), "coordinate attention"),
    "other-names": (Renamed, "coordinate attention"),
    "ema": (lambda: EMA(16, groups=2), "coordinate attention"),
    "ela": (lambda: ELA(16), "coordinate attention"),
    "timm-coord": (
        lambda: coord_attn.CoordAttn(16, gate_layer="hard_sigmoid", has_skip=True),
        "coordinate attention",
    ),
    "timm-simple": (lambda: coord_attn.SimpleCoordAttn(16), "strip attention"),
    "timm-local": (lambda: coord_attn.EfficientLocalAttn(16, has_skip=True), "coordinate attention"),
    "timm-strip": (lambda: coord_attn.StripAttn(16, has_skip=True), "strip attention"),
    "timm-strip-bare": (lambda: coord_attn.StripAttn(16, use_conv=False), "strip attention"),
    "vit": (lambda: layers.Attention(32, 2, qkv_bias=True, proj_drop=0.3), "ViT attention"),
    "vit-own-scale": (unfused_vit, "ViT attention"),
    "vit-normed": (
        lambda: layers.Attention(32, 2, qk_norm=True, scale_norm=True, gated=True, norm_layer=nn.LayerNorm),
        "attention",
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
    return layer, original, TOKENS if request.param.startswith("vit") else MAP


def test_outputs_gradients_and_statistics_stay(pair):
    layer, original, x = pair
    for training in (True, False):
        assert_same_step(layer.train(training), original.train(training), x)
    for of_x, of_weights in itertools.product(FORMATS, repeat=2) if x.dim() == 4 else ():
        twins = (copy.deepcopy(each).to(memory_format=of_weights) for each in (layer, original))
        assert_same_step(*twins, x.contiguous(memory_format=of_x))
    assert list(layer.state_dict()) == list(original.state_dict())
    assert isinstance(layer, type(original))
    assert repr(layer) == repr(original)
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


def centre_on_the_gpu(lines, height):
    return -torch.diag(torch.tensor(float("inf")).cuda().repeat(height), 0).unsqueeze(0).repeat(lines, 1, 1)


class OnlyOnGpu(CrissCross):
    """As CCNet's own code, it makes its mask with .cuda(), by a function that is an attribute."""

    def attend(self, x):
        b, _, h, w = x.size()
        q, k, v = self.query_conv(x), self.key_conv(x), self.value_conv(x)
        columns = [m.permute(0, 3, 1, 2).contiguous().view(b * w, -1, h) for m in (q, k, v)]
        column = torch.bmm(columns[0].permute(0, 2, 1), columns[1]) + self.centre(b * w, h)
        row = torch.einsum("bcyx,bcyz->byxz", q, k)
        weights = self.softmax(torch.cat([column.view(b, w, h, h).permute(0, 2, 1, 3), row], 3))
        column = torch.bmm(columns[2], weights[:, :, :, 0:h].permute(0, 2, 3, 1).reshape(b * w, h, h))
        row = torch.einsum("byxz,bcyz->bcyx", weights[:, :, :, h : h + w], v)
        return column.view(b, w, -1, h).permute(0, 2, 3, 1) + row


def test_a_layer_that_calls_cuda_is_proven_without_a_gpu():
    layer, original = OnlyOnGpu(16), trained(CrissCross(16))
    layer.centre = centre_on_the_gpu
    layer.load_state_dict(original.state_dict())
    assert accelerated(layer).swapped
    assert_same_step(layer, original, MAP)


def test_restore_undoes_it(pair):
    layer, original, x = pair
    assert gazeops.restore(layer) is layer
    assert (type(layer), vars(layer).keys()) == (type(original), vars(original).keys())
    assert not runs_our_ops(layer, x)


def test_a_pickle_that_names_a_kind_opens():
    class AsStored:
        def __reduce__(self):
            return fused_class._blank, ("criss-cross attention", CrissCross), vars(original)

    original = trained(CrissCross(16))
    layer = pickle.loads(pickle.dumps(AsStored()))
    assert_same_step(layer, original, MAP)
    assert runs_our_ops(layer, MAP)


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
        pytest.param(
            lambda model, x: torch.jit.script(model),
            marks=pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no jit.script"),
        ),
    ],
    ids=["compile", "export", "fx", "script"],
)
def test_torchs_tools_still_take_the_model(convert):
    block = torchvision.models.resnet.BasicBlock(64, 64), torch.randn(2, 64, 5, 6)
    for layer, x in ((layers.Attention(32, 2), TOKENS), (coord_attn.CoordAttn(16), MAP), block):
        model = nn.Sequential(layer).eval()
        expected = model(x)
        assert accelerated(model).swapped
        torch.testing.assert_close(convert(model, x)(x), expected)


def test_models_with_nothing_to_swap():
    assert "no layer" in str(accelerated(timm.models.resnet.Bottleneck(8, 2)))
    assert "already" in accelerated(gazeops.nn.CrissCrossAttention(16)).left[""]
    with pytest.raises(TypeError, match="model must be"):
        gazeops.accelerate({})
