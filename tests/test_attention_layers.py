import copy

import pytest
import timm.layers
import torch

import gazeops
from tests.accelerate.helpers import trained
from tests.ops.specs.criss_cross import dense_masked_attention


def criss_cross(channels=16):
    torch.manual_seed(0)
    layer = gazeops.nn.CrissCrossAttention(channels)
    torch.nn.init.constant_(layer.gamma, 0.7)  # at 0, any attention at all would pass
    return layer


@pytest.mark.parametrize("channels", [3, 16])
def test_criss_cross_layer_equals_its_definition(channels):
    layer, x = criss_cross(channels), torch.randn(2, channels, 5, 6, requires_grad=True)
    attended = dense_masked_attention(layer.query_conv(x), layer.key_conv(x), layer.value_conv(x))
    found, expected = layer(x), layer.gamma * attended + x
    torch.testing.assert_close(found, expected)
    wanted, grad = [x, *layer.parameters()], torch.randn_like(x)
    torch.testing.assert_close(*(torch.autograd.grad(out, wanted, grad) for out in (found, expected)))


def test_criss_cross_layer_starts_as_the_identity():
    x = torch.randn(1, 8, 3, 4)
    assert torch.equal(gazeops.nn.CrissCrossAttention(8)(x), x)


def test_criss_cross_layer_loads_both_spellings_of_gamma_strictly():
    ccnet = torch.nn.Sequential(criss_cross()).state_dict()
    mmcv = {key: value for key, value in ccnet.items() if key != "0.gamma"} | {
        "0.gamma.scale": torch.tensor(0.7)
    }
    for state in (ccnet, mmcv):
        model = torch.nn.Sequential(gazeops.nn.CrissCrossAttention(16))
        model.load_state_dict(state, strict=True)
        torch.testing.assert_close(model.state_dict(), ccnet)
    assert "0.gamma.scale" in mmcv


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("training", [True, False])
def test_criss_cross_layer_in_half_precision(dtype, training):
    layer, x = criss_cross().train(training), torch.randn(2, 16, 5, 6)
    for out in (
        copy.deepcopy(layer).to(dtype)(x.to(dtype)),
        torch.autocast("cpu", dtype)(layer)(x.to(dtype)),
    ):
        assert out.dtype == dtype
        torch.testing.assert_close(out.float(), layer(x), rtol=0, atol=8 * torch.finfo(dtype).eps)


def test_self_attention_equals_timms():
    theirs, ours = timm.layers.Attention(64, 4, qkv_bias=True), gazeops.nn.SelfAttention(64, 4)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 50, 64)
    with gazeops.use_backend("native"):
        torch.testing.assert_close(ours(x), theirs(x))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("heads", "reduction", "narrow"), [(1, 2, 12), (2, 4, 6), (3, 16, 3)])
def test_each_criss_cross_head_attends_with_its_own_channels(heads, reduction, narrow, memory_format):
    torch.manual_seed(0)
    layer = gazeops.nn.CrissCrossAttention(24, heads, reduction)
    torch.nn.init.constant_(layer.gamma, 0.7)
    x = torch.randn(2, 24, 5, 6).contiguous(memory_format=memory_format).requires_grad_()
    shares = (conv(x).chunk(heads, 1) for conv in (layer.query_conv, layer.key_conv, layer.value_conv))
    expected = layer.gamma * torch.cat(list(map(gazeops.criss_cross_attention, *shares)), 1) + x
    found, wanted = layer(x), [x, *layer.parameters()]
    assert layer.key_conv.out_channels == narrow
    assert found.is_contiguous(memory_format=memory_format)
    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(out.square().sum(), wanted) for out in (found, expected))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("options", [{"heads": 5}, {"heads": 0}, {"reduction": 0}])
def test_criss_cross_options_are_checked(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        gazeops.nn.CrissCrossAttention(24, **options)


@pytest.mark.parametrize(
    "make",
    [
        lambda: gazeops.nn.CrissCrossAttention(16, heads=2),
        lambda: gazeops.nn.CoordAttention(16),
        lambda: gazeops.nn.StripPoolGate(16),
        lambda: gazeops.nn.StripPoolGate(16, relu=True),
        lambda: gazeops.nn.SelfAttention(16, 2),
    ],
)
@pytest.mark.parametrize("nested", [False, True])
def test_our_layers_pass_symbolic_trace(make, nested):
    layer = trained(make()).eval()
    shape = (2, 9, 16) if isinstance(layer, gazeops.nn.SelfAttention) else (2, 16, 5, 7)
    traced, x = torch.fx.symbolic_trace(torch.nn.Sequential(layer) if nested else layer), torch.randn(shape)
    assert torch.equal(traced(x), layer(x))
    assert set(traced.parameters()) == set(layer.parameters())
