"""`gazeops tune`, on planted candidates and on the real kernels."""

import json

import pytest
import torch
from typer.testing import CliRunner

import gazeops
from gazeops import samples
from gazeops.cli.main import app
from gazeops.select import choice, machine
from gazeops.select.calls import Call
from gazeops.select.records import FAULTS
from gazeops.select.tune import tune
from tests.models.test_fast_path import distance, one_step
from tests.select.planted import PLANTED
from tests.select.test_trial import CPU, runs_the_kernel, tensor

pytestmark = pytest.mark.filterwarnings("error:gazeops")


def test_the_fastest_right_candidate_is_kept_past_wrong_slow_uncompilable_and_crashing_ones(cache):
    jobs = [(PLANTED, Call.of("planted", (tensor(), how))) for how in ("candidates", "crashing")]
    *contests, verdict, crashed = tune(jobs, CPU)
    assert {c.launch: {name: v.outcome for name, v in c.verdicts.items()} for c in contests} == {
        "forward": {
            "slow": "right",
            "crashing": "crashes",
            "uncompilable": "fails",
            "good": "right",
            "wrong": "wrong",
        },
        "backward": {"wrong gradient": "wrong", "good": "right"},
    }
    assert (verdict.outcome, crashed.outcome) == ("faster", "crashes")
    choice.forget()
    assert machine.machine_of(CPU).launches == {"forward": "good", "backward": "good"}
    assert runs_the_kernel("candidates")
    assert not runs_the_kernel("crashing")


def test_the_settings_of_a_way_that_has_lost_are_left_to_other_calls(cache):
    *contests, _ = tune([(PLANTED, Call.of("planted", (tensor(), "two ways")))], CPU)
    assert {contest.launch: contest.winner for contest in contests} == {"way": "good"}


def test_the_command_tunes_the_cpu_for_real_and_doctor_shows_it(tuned, tmp_path, monkeypatch):
    small = samples.samples(CPU, "small")
    monkeypatch.setattr(samples, "samples", lambda device, extent: small)
    gazeops.strip_pool(torch.zeros(3, 5, 7, 9))
    result = CliRunner().invoke(app, ["tune", "--device", "cpu", "--json", str(tmp_path / "new/tune.json")])
    assert result.exit_code == 0, result.output
    verdicts = json.loads((tmp_path / "new/tune.json").read_text())["verdicts"]
    assert verdicts[0]["call"] == "strip_pool 3×5×7×9 float32 forward only"
    assert len(verdicts) == 1 + len(small)
    assert all(verdict["outcome"] in ("faster", "slower") and verdict["ms"] > 0 for verdict in verdicts)
    shown = CliRunner().invoke(app, ["doctor"]).output
    assert all(f"{v['call']}: the kernel is {v['outcome']}: {v['detail']}" in shown for v in verdicts)


@pytest.mark.parametrize("name", ["spmcca", "cta"])
def test_every_call_of_a_model_passes_its_trial(tuned, name, monkeypatch):
    monkeypatch.setattr(choice, "TIMING_SECONDS", 0)
    ours, exact = (one_step(name, "cpu", backend, precision="float32") for backend in ("auto", "reference"))
    assert distance(ours[0], exact[0]) < 1e-5
    assert distance(ours[2], exact[2]) < 1e-5  # the trials have not touched the running statistics
    one_step(name, "cpu", "auto", precision="bfloat16")
    verdicts = tuned.records.all()
    assert {"tracked_norm_act", "strip_layer" if name == "spmcca" else "packed_attention"} <= {
        v.call.op for v in verdicts
    }
    assert not [verdict for verdict in verdicts if verdict.outcome in FAULTS]
