"""`--init`: gentle on few rows, and never worse than the start."""

import signal

import pytest
import torch

from gazeops.errors import InputError
from gazeops.models import load_model
from gazeops.models.checkpoint import read_model
from gazeops.train.data import open_dataset
from gazeops.train.defaults import with_defaults
from gazeops.train.evaluation import evaluate
from gazeops.train.recipes import BUILT_IN, read_recipe
from gazeops.train.run import train
from gazeops.train.settings import Config
from gazeops.train.signals import Stopped
from gazeops.train.state import Position
from tests.train.test_resume import after_step
from tests.train.tiny import RUN, gazeops, tiny_run

pytestmark = pytest.mark.usefixtures("no_plots")
ERROR, DATA = "mean_angular_error_deg", RUN["data"]


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    tiny_run(run := tmp_path_factory.mktemp("start"), epochs=1)
    return run


def test_few_rows_leave_the_statistics_and_mostly_move_the_heads(tmp_path, start):
    flags = ["--init", start, "--data", DATA, "--epochs", 1, "--batch-size", 40, "--set", "keep=last"]
    output = gazeops("train", *flags, "--out", tmp_path)
    val, test = (evaluate(start, DATA, split)[ERROR] for split in ("val", "test"))
    assert f"start  val {val:.2f}°  test {test:.2f}°" in output
    before, after = (load_model(run).state_dict() for run in (start, tmp_path))
    moved = {key: (after[key] - before[key]).abs().max().item() for key in before}
    assert not any(change for key, change in moved.items() if "running" in key)
    # Adam's first step moves each weight by its learning rate.
    assert (moved["trunk.conv1.weight"], moved["yaw_head.weight"]) == pytest.approx((1e-5, 1e-4), rel=0.02)


def test_a_run_that_only_gets_worse_keeps_the_start_even_if_stopped(tmp_path, start, monkeypatch):
    monkeypatch.setattr("gazeops.train.loop.Loop._validate", lambda loop: 180.0)
    after_step(monkeypatch, 1, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(Stopped):
        train(tmp_path, init=start, data=DATA, epochs=1, quiet=True)
    results = train(tmp_path, resume=True, quiet=True)
    assert results["kept_epoch"] == 0
    assert results[ERROR] == pytest.approx(results["start_error_deg"])
    torch.testing.assert_close(
        load_model(tmp_path).state_dict(), load_model(start).state_dict(), rtol=0, atol=0
    )
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(InputError, match="held the best epoch"):
        train(tmp_path, resume=True, epochs=2)


@pytest.mark.parametrize(
    ("keep", "start_error", "epoch"),
    [("no_worse", 8, 3), ("no_worse", 4, 0), ("best", 8, 2), ("best", 4, 0), ("last", 4, None)],
)
def test_the_start_counts_as_an_epoch(keep, start_error, epoch):
    history = [{"epoch": n, "val_error_deg": error} for n, error in enumerate([9, 5, 7, 9], 1)]
    assert (
        Position(4, history=history, start_errors={"val": start_error, "test": 99}).kept_epoch(keep) == epoch
    )


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, (1e-5, 10, "all")),
        ({"lr": 1e-3}, (1e-3, 1, "all")),
        ({"data": "generated:700"}, (2e-4, 1, False)),
        ({"bins": 60}, (2e-4, 1, False)),
    ],
)
def test_the_defaults_follow_the_amount_of_data(start, given, expected):
    given = {"model": "spmcca", "data": DATA} | given
    settings = with_defaults(given, open_dataset(given["data"]), read_model(start)).settings
    assert (settings.lr, settings.head_lr_factor, settings.freeze_norms) == expected
    assert settings.keep == "no_worse"


@pytest.mark.parametrize("recipe", BUILT_IN)
def test_no_default_changes_a_recipe(start, recipe):
    given = read_recipe(recipe) | {"data": DATA}
    for stored in (None, read_model(start)):
        settings = with_defaults(given, open_dataset(DATA), stored).settings
        assert settings == Config.of(given).settings
        assert (settings.head_lr_factor, settings.jitter, settings.measure_norms) == (1, False, False)


FORMAT_3 = {"person_offsets": False}
FORMAT_2 = FORMAT_3 | {"keep_state": False, "head_lr_factor": 1, "jitter_zoom": 0.15, "measure_norms": False}


@pytest.mark.parametrize(("version", "added"), [(2, FORMAT_2), (3, FORMAT_3)])
def test_a_run_of_an_earlier_format_resumes_with_the_settings_of_its_time(tmp_path, version, added):
    tiny_run(tmp_path, "cta", epochs=1)
    lines = (tmp_path / "settings.toml").read_text().replace("format 4", f"format {version}").splitlines(True)
    (tmp_path / "settings.toml").write_text("".join(x for x in lines if not x.startswith(tuple(added))))
    train(tmp_path, resume=True, quiet=True, epochs=2, keep_state=False)
    assert read_recipe(tmp_path / "settings.toml").items() >= added.items()
    assert not (tmp_path / "state.safetensors").exists()
