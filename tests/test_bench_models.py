"""`gazeops bench models`, on small networks."""

import json

import pytest
import torch
from typer.testing import CliRunner

from gazeops.benchmarks import models, models_epoch, models_suite
from gazeops.benchmarks.machine import Machine
from gazeops.benchmarks.models_contenders import COMPILED, EAGER, OURS, PUBLISHED, Job, Problem
from gazeops.cli.main import app
from gazeops.errors import InputError
from gazeops.models.spmcca import MCCA

CPU = torch.device("cpu")
SMALL = {"trunk": "resnet10", "trunk_width": 16}
MACHINE = Machine("a test", {}, 10, 100)


def test_the_command_reports_training_inference_and_a_real_epoch(tmp_path, monkeypatch):
    jobs = [Job("spmcca", "train", 32, 4), Job("spmcca", "infer", 32, 2), Job("cta", "train", 32, 4)]
    monkeypatch.setitem(models.JOBS, "cpu", jobs)
    monkeypatch.setattr(models_suite, "Problem", lambda *given: Problem(*given, **SMALL))
    monkeypatch.setattr(models_suite, "time_epoch", lambda *given: models_epoch.time_epoch(*given, **SMALL))
    monkeypatch.setattr(models_suite, "measure_machine", lambda *_: MACHINE)
    monkeypatch.setattr(models_suite, "keep_freed_memory", lambda: None)
    file = tmp_path / "new" / "models.json"
    result = CliRunner().invoke(app, f"bench models --quick --only SPMCCA --device cpu --json {file}".split())
    assert result.exit_code == 0, result.exception
    assert "spmcca-infer-32x2" in result.stdout
    report = json.loads(file.read_text())
    (train, infer), (epoch,) = report["rows"], report["epochs"]
    ms = {name: entry["time"]["median_ms"] for name, entry in train["entries"].items()}
    assert (train["over_published"], train["over_best"]) == (ms[PUBLISHED] / ms[OURS], ms[EAGER] / ms[OURS])
    assert 0 < train["entries"][OURS]["activations_mb"] < train["entries"][PUBLISHED]["activations_mb"]
    assert all(spent > 0 for spent in train["breakdown_ms"][OURS].values())
    assert infer["breakdown_ms"][OURS]["Adam"] == 0
    assert epoch["images_per_second"] > 0
    assert epoch["first_step_s"] > 0


@pytest.mark.parametrize("name", [PUBLISHED, EAGER])
def test_the_peers_run_none_of_our_kernels(name):
    peer = Problem(Job("cta", "train", 32, 2), CPU, trunk="resnet10", vit_width=64, vit_depth=1).contender(
        name
    )
    with torch.autograd.profiler.profile() as profile:
        peer.call()
    assert not [event.name for event in profile.function_events if "gazeops" in event.name]


def test_a_peer_that_cannot_compile_is_named(monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(torch, "compile", refuse)
    row = models.run_job(Problem(Job("spmcca", "infer", 32, 2), CPU, **SMALL))
    assert row.unavailable == {COMPILED: "no compiler"}


def test_another_result_is_not_timed(monkeypatch):
    forward = MCCA.forward
    monkeypatch.setattr(
        MCCA, "forward", lambda self, x: forward(self, x) * (1 if x.is_contiguous() else torch.nan)
    )
    with pytest.raises(AssertionError, match="another result"):
        models.run_job(Problem(Job("spmcca", "infer", 32, 2), CPU, **SMALL), quick=True)


def test_an_unknown_job_lists_the_known_ones():
    with pytest.raises(InputError, match="spmcca-train-224x8"):
        models.find_jobs(CPU, ["resnet"])
