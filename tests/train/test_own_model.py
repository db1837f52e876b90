"""A user's own model through training, resuming, evaluation and export; and their own loop."""

import copy
import pickle
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from gazeops.errors import InputError
from gazeops.models import create_model, load_model
from gazeops.models.checkpoint import read_tensors, write_checked
from gazeops.models.export import export_model
from gazeops.train.batches import images_of, jitter, mirror
from gazeops.train.data import load_crops, open_dataset
from gazeops.train.evaluation import evaluate
from gazeops.train.logs import read_history
from gazeops.train.run import train
from tests.train.own_models import Net, WithEyes
from tests.train.tiny import RUN, as_flags, assert_same_bits, gazeops

pytestmark = pytest.mark.usefixtures("no_plots")
ERROR, DATA, SPEC = "mean_angular_error_deg", RUN["data"], "tests.train.own_models:Net"
SETTINGS = RUN | {"image_size": 16, "schedule": "constant", "precision": "float32"}


def own_run(out, model, **settings):
    return train(out, model=model, device="cpu", quiet=True, **SETTINGS | settings)


def test_a_factory_trains_resumes_evaluates_and_exports(tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    results = own_run(whole, Net, width=6)
    gazeops("train", "--model", SPEC, "--out", broken, *as_flags(SETTINGS | {"epochs": 1, "width": 6}))
    with pytest.raises(InputError, match=r"--model package\.module:factory"):
        train(broken, resume=True, epochs=2)
    gazeops("train", "--model", SPEC, "--out", broken, "--resume", "--epochs", 2)
    assert_same_bits(whole, broken)

    model = load_model(whole, model=SPEC)
    assert (results["model"], model.network.trunk[0].out_channels) == ("own/Net", 6)
    assert f"{results[ERROR]:.2f}°" in gazeops("eval", whole, "--data", DATA, "--model", SPEC)
    assert evaluate(model.train(), DATA, out=tmp_path / "eval")[ERROR] == pytest.approx(results[ERROR])
    assert model.training
    assert (tmp_path / "eval/predictions.csv").read_bytes() == (whole / "predictions.csv").read_bytes()
    assert export_model(model, tmp_path / "own.pt2") < 0.01
    with pytest.raises(InputError, match="another network"):
        load_model(whole, model=Net(width=5))


@pytest.mark.parametrize("through_a_factory", [False, True])
def test_a_module_with_eyes_and_its_own_loss_is_left_as_it_was(tmp_path, through_a_factory):
    module = WithEyes()
    before = copy.deepcopy(module.state_dict())
    own_run(tmp_path, (lambda: module) if through_a_factory else module, precision="bfloat16")
    assert read_history(tmp_path)[0]["loss"] > 100
    model = load_model(tmp_path, model=module)
    assert model.needs_eyes
    assert not torch.equal(model.network.head.weight, before["head.weight"])
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


def test_no_file_makes_us_import_code(tmp_path, monkeypatch):
    (tmp_path / "strangers.py").write_text("make = None")
    monkeypatch.syspath_prepend(tmp_path)
    own_run(run := tmp_path / "run", Net, epochs=1)
    with pytest.raises(InputError, match="never code"):
        load_model(run)
    description, tensors = read_tensors(run / "model.safetensors")
    write_checked(run / "model.safetensors", description | {"model": "strangers:make"}, tensors)
    settings = run / "settings.toml"
    settings.write_text(settings.read_text().replace("own/Net", "strangers:make"))
    for call in (lambda: load_model(run), lambda: train(run, resume=True), lambda: train(tmp_path, settings)):
        with pytest.raises(InputError, match=r"unknown model|names code"):
            call()
    assert "strangers" not in sys.modules


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        (nn.Sequential(nn.Flatten(), nn.LazyLinear(3)), {}, r"must return \[2, 2\].*\[2, 3\]"),
        (nn.Sequential(nn.Flatten(), nn.Linear(7, 2)), {}, r"fails on faces of \[2, 3, 16, 16\]"),
        ("tests.train.own_models:Missing", {}, "cannot import"),
        (lambda: 3, {}, "must return a torch.nn.Module"),
        (lambda depth: Net(), {}, "missing a required argument: 'depth'"),
        (Net, {"widht": 3}, "did you mean 'width'"),
    ],
)
def test_a_model_that_cannot_work_is_refused_before_anything_is_written(tmp_path, model, settings, message):
    with pytest.raises(InputError, match=message):
        own_run(tmp_path / "run", model, **settings)
    assert not (tmp_path / "run").exists()


def test_the_examples_in_the_docs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, names = (Path(__file__).parents[2] / "docs/own-models.md").read_text(), {}
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(code, names)
    assert (names["results"]["count"], len(names["crops"])) == (5, 40)


def test_one_of_our_models_gives_the_same_angles_as_a_users():
    ours = create_model(
        "cta", False, trunk="resnet10", trunk_width=4, image_size=32, vit_width=16, vit_depth=1
    )
    images = images_of(load_crops(open_dataset(DATA), 32, eyes=True).read([0, 1]))
    wrapped = create_model(ours, image_size=32)
    torch.testing.assert_close(wrapped.eval()(*images).angles, ours.eval()(*images).angles)


@pytest.mark.parametrize(("eyes", "workers"), [(False, 1), (True, 0)])
def test_crops_go_through_a_data_loader(eyes, workers):
    data = open_dataset(DATA)
    crops = load_crops(data, 64, eyes, rows=data.split == "train")
    pickled = pickle.dumps(crops)
    assert len(pickled) < 3 * 64 * 64 * 2  # less than two faces
    again, rows = pickle.loads(pickled), []
    for rank in range(2):
        sampler = DistributedSampler(again, num_replicas=2, rank=rank)
        for batch in DataLoader(again, 8, sampler=sampler, num_workers=workers):
            expected = crops.read(batch.rows)
            torch.testing.assert_close(
                (images_of(batch), batch.angles), (images_of(expected), expected.angles)
            )
            rows += batch.rows.tolist()
    assert sorted(rows) == np.flatnonzero(data.split == "train").tolist()

    torch.manual_seed(0)
    batch = next(iter(DataLoader(crops, 16))).to("cpu")
    flipped = mirror(batch)
    turned = (flipped.face != batch.face).flatten(1).any(1)
    assert 0 < turned.sum() < 16
    assert torch.equal(flipped.angles[:, 0] != batch.angles[:, 0], turned)
    assert not torch.equal(jitter(batch).face, batch.face)
