"""The three networks and their ablations."""

import pytest
import timm
import torch

import gazeops
from gazeops.errors import InputError
from gazeops.models import create_model
from gazeops.models.fusion import EYE_FUSIONS
from gazeops.models.spmcca import MCCA
from gazeops.nn import StripPoolGate
from tests.models.small import crops, small_model

ABLATIONS = [
    ("l2cs", {}),
    *(("spmcca", {"strip_places": places}) for places in ("none", "A", "B", "C", "A+B")),
    *(("spmcca", {"mcca_after": layer}) for layer in ("none", "layer2", "layer3", "layer4")),
    ("spmcca", {"strip_relu": True, "regression": "mse", "trunk": "resnet50"}),
    *(("cta", {"eye_fusion": fusion}) for fusion in EYE_FUSIONS),
    *(("cta", {"aggregation": kind}) for kind in ("no_hadamard", "concat")),
    *(("cta", {"trunk_layers": layers}) for layers in (1, 3, 4)),
    ("cta", {"eye_resize": "bilinear", "image_size": 50}),
    ("cta", {"structure": "serial", "trunk_layers": 4}),
]
LABELS = torch.tensor([[0.3, -0.2], [-1.0, 0.4], [0.1, 0.9]])


def angles_and_gradients(model):
    model.zero_grad()
    output = model(*crops())
    model.loss(output, LABELS).backward()
    return output.angles.detach(), {name: p.grad for name, p in model.named_parameters()}


@pytest.mark.parametrize(("name", "options"), ABLATIONS, ids=str)
def test_every_parameter_gets_a_gradient(name, options):
    angles, gradients = angles_and_gradients(small_model(name, **options))
    assert angles.shape == (3, 2)
    assert [key for key, grad in gradients.items() if grad is None or not grad.isfinite().all()] == []
    assert [key for key, grad in gradients.items() if key.endswith("weight") and not grad.any()] == []


@pytest.mark.parametrize("name", ["spmcca", "cta"])
def test_kernels_and_reference_agree_on_the_whole_model(name):
    results = []
    for backend in ("native", "reference"):
        with gazeops.use_backend(backend):
            results.append(angles_and_gradients(small_model(name)))
    (angles, gradients), (expected_angles, expected) = results
    torch.testing.assert_close(angles, expected_angles, rtol=0, atol=1e-5)
    largest = max(grad.abs().max() for grad in expected.values())
    for key, grad in expected.items():
        # The floor is for gradients that are zero but for rounding, such as the key bias's.
        assert (gradients[key] - grad).abs().max() <= 1e-3 * grad.abs().max() + 1e-6 * largest, key


def test_the_default_places_are_the_papers():
    model = create_model("spmcca", pretrained_trunk=False, trunk_width=4)
    gates = [name for name, module in model.named_modules() if isinstance(module, StripPoolGate)]
    blocks = ["layer1.2", "layer2.3", "layer3.5", "layer4.0", "layer4.1", "layer4.2"]
    assert gates == [f"trunk.{block}.gate" for block in blocks]
    assert [name for name, m in model.named_modules() if isinstance(m, MCCA)] == ["trunk.after.layer1"]


def test_added_modules_start_near_the_identity():
    plain = small_model("l2cs").eval()
    added = create_model("spmcca", pretrained_trunk=False, **plain.options.model_dump()).eval()
    added.load_state_dict(plain.state_dict(), strict=False)
    before, after = (model.trunk(model.face_input(crops()[0])) for model in (plain, added))
    assert (after - before).norm() < 0.2 * before.norm()


@torch.no_grad()
def test_face_tokens_equal_timms():
    torch.manual_seed(0)
    theirs = timm.create_model("deit_small_patch16_224", num_classes=0, depth=2).eval()
    for block in theirs.blocks:
        block.attn.qkv.weight *= 5  # away from uniform attention
    model = create_model("cta", pretrained_trunk=False, vit_depth=2, trunk="resnet10").eval()
    model.vit.load_state_dict(theirs.state_dict())
    face = torch.randn(1, 3, 224, 224)
    with gazeops.use_backend("native"):
        torch.testing.assert_close(model.vit(face), theirs.forward_features(face), rtol=1e-4, atol=1e-4)
    assert model._face_map(face).shape == (1, 384, 28, 28)


def test_acfusion_joins_each_eye_with_the_other_of_the_same_face():
    fusion = EYE_FUSIONS["acfusion"](8)
    left, right = torch.randn(2, 3, 8, 5, 5)
    expected = [
        a + fusion.second(fusion.conv(fusion.first(a) * b).relu()) for a, b in ((left, right), (right, left))
    ]
    torch.testing.assert_close(fusion(torch.cat([left, right])), torch.cat(expected))


@pytest.mark.parametrize(("name", "options"), [("spmcca", {}), ("cta", {}), ABLATIONS[-1]], ids=str)
@torch.no_grad()
def test_a_face_gets_the_same_angles_alone_as_in_a_batch(name, options):
    model = small_model(name, **options).eval()
    torch.testing.assert_close(model(*(x[1:2] for x in crops())).angles, model(*crops()).angles[1:2])


@pytest.mark.parametrize("name", ["spmcca", "cta"])
@torch.no_grad()
def test_angles_are_float32_in_half_precision(name):
    model = small_model(name).eval()
    expected = model(*crops()).angles
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(model(*crops()).angles, expected, rtol=0, atol=0.05)
    torch.testing.assert_close(model.bfloat16()(*crops()).angles, expected, rtol=0, atol=0.05)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("resnet", {}, "choose from spmcca, cta, l2cs"),
        ("spmcca", {"image_sise": 64}, "did you mean 'image_size'"),
        ("l2cs", {"strip_places": "A"}, "unknown key 'strip_places'"),
        ("spmcca", {"bins": 0}, "bins=0"),
        ("cta", {"structure": "serial", "eye_fusion": "single"}, "one branch"),
        ("spmcca", {"trunk": "resnet10"}, "pretrained_trunk=False"),
    ],
)
def test_bad_options_are_named(name, options, message):
    with pytest.raises(InputError, match=message):
        create_model(name, **options)


def test_a_failed_download_says_how_to_go_on(monkeypatch):
    def offline(*args, **kwargs):
        raise ConnectionError("no route")

    monkeypatch.setattr(timm, "create_model", offline)
    with pytest.raises(InputError, match=r"(?s)resnet50\.tv_in1k: no route.*pretrained_trunk=false"):
        create_model("spmcca")
