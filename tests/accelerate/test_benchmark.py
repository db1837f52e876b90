"""`gazeops bench accelerate`."""

import json

import pytest
import torch
from typer.testing import CliRunner

import gazeops
from gazeops.benchmarks import accelerated
from gazeops.benchmarks.models_check import AnotherResult
from gazeops.benchmarks.originals import conv_norm
from gazeops.cli.main import app
from gazeops.errors import InputError


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.setitem(accelerated.OWN, "small", lambda: conv_norm(3, 16, (3, 3)))
    words = ["bench", "accelerate", "--batch", "2", "--image-size", "8", "--rounds", "2", "--device", "cpu"]
    return lambda *more: CliRunner().invoke(app, [*words, *more], catch_exceptions=False)


@pytest.mark.parametrize("task", ["train", "infer"])
def test_both_layouts_are_timed(bench, tmp_path, task):
    printed = bench(
        "small", "--json", str(tmp_path / "new" / "a.json"), *["--infer"] * (task == "infer")
    ).output
    rows = json.loads((tmp_path / "new" / "a.json").read_text())["rows"]
    assert [(row["layout"], row["task"]) for row in rows] == [("NCHW", task), ("channels_last", task)]
    assert f"{rows[0]['before']['median_ms'] / rows[0]['after']['median_ms']:.2f}×" in printed


def test_another_result_or_an_unknown_model_stops_it(bench, monkeypatch):
    with pytest.raises(InputError, match="no model 'resnet51x'"):
        bench("resnet51x")
    monkeypatch.setattr(gazeops, "accelerate", lambda model, report: model.pop(2))
    with pytest.raises(AnotherResult):
        bench("small")


@pytest.mark.parametrize(("name", "kind"), [("ccnet", "criss-cross attention"), ("spnet", "strip pooling")])
def test_the_segmenters_are_swapped_whole(name, kind):
    reports = []
    with torch.device("meta"):
        gazeops.accelerate(accelerated.OWN[name](), reports.append)
    assert kind in ", ".join(reports[0].swapped.values())
    assert not reports[0].left
