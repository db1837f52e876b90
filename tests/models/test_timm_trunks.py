"""Trunks other than our ResNets. timm's `test_` networks are tiny members of the real families."""

import copy

import pytest
import timm
import torch

from gazeops.errors import InputError
from gazeops.models import load_model, save_model
from tests.models.small import crops, small_model


def with_trunk(name, trunk, **options):
    return small_model(name, trunk=trunk, trunk_width=64, image_size=64, **options)


@pytest.mark.parametrize(
    ("name", "trunk", "options"),
    [
        ("l2cs", "test_vit", {}),
        ("spmcca", "test_resnet", {}),
        ("spmcca", "test_convnext", {"strip_places": "none", "mcca_after": "layer2"}),
        ("cta", "test_efficientnet", {}),
        ("cta", "test_convnext", {"structure": "serial", "trunk_layers": 4}),
    ],
)
def test_a_copy_trains_its_own_modules_and_reloads(tmp_path, name, trunk, options):
    model = copy.deepcopy(with_trunk(name, trunk, **options))
    model.loss(model(*crops()), torch.ones(3, 2)).backward()
    added = [p for key, p in model.named_parameters() if ".gate." in key or ".after." in key]
    assert bool(added) == (name == "spmcca")
    assert all(p.grad is not None for p in [*added, *model.trunk.stem_parameters()])
    save_model(model, tmp_path / "model.safetensors")
    torch.testing.assert_close(load_model(tmp_path)(*crops()).angles, model.eval()(*crops()).angles)


@torch.no_grad()
def test_the_trunk_gets_the_statistics_that_its_weights_were_trained_with():
    model, face = with_trunk("l2cs", "test_vit").eval(), crops(size=64)[0]
    assert timm.get_pretrained_cfg("test_vit").mean == (0.5, 0.5, 0.5)
    torch.testing.assert_close(
        model.trunk(model.face_input(face)).flatten(1), model.trunk.net(face / 127.5 - 1)
    )


@pytest.mark.parametrize(
    ("trunk", "options", "message"),
    [
        ("convnext_tini", {}, "did you mean convnext_tiny"),
        ("local-dir:weights", {}, "not a backbone of timm"),
        ("test_convnext", {}, "strip_places=none"),
        ("test_vit", {"strip_places": "none"}, "mcca_after=none"),
    ],
)
def test_a_trunk_that_the_model_cannot_use_is_named(trunk, options, message):
    with pytest.raises(InputError, match=message):
        with_trunk("spmcca", trunk, **options)
