"""Nothing is lost: kills, signals, and runs that are already there."""

import os
import signal
import subprocess
import time

import pytest

from gazeops.errors import InputError
from gazeops.models import load_model
from gazeops.train import folder
from gazeops.train.logs import read_history
from gazeops.train.run import train
from gazeops.train.signals import Stopped
from gazeops.train.state import load_state
from gazeops.train.step import TrainStep
from tests.train.tiny import (
    COMMAND,
    as_flags,
    assert_same_bits,
    gazeops,
    same_threads,
    tiny_run,
    tiny_settings,
)

pytestmark = pytest.mark.usefixtures("no_plots")


def curve(run):
    return [(record["epoch"], record["loss"], record["val_error_deg"]) for record in read_history(run)]


def after_step(monkeypatch, count, action):
    step, calls = TrainStep.__call__, iter(range(1, 10**6))

    def counted(*arguments):
        loss = step(*arguments)
        if next(calls) == count:
            action()
        return loss

    monkeypatch.setattr(TrainStep, "__call__", counted)


@pytest.mark.parametrize(("number", "code"), [(signal.SIGKILL, -9), (signal.SIGTERM, 143)])
def test_a_killed_command_resumes_bit_for_bit(tmp_path, number, code):
    # Saving at every step makes it likely that the kill lands in the middle of a save.
    settings = tiny_settings(epochs=5, checkpoint_minutes=0, precision="auto")
    run = tmp_path / "killed"
    words = [*COMMAND, "train", "--out", run, "--device", "cpu", *as_flags(settings)]
    with subprocess.Popen(words, env=same_threads(), cwd=tmp_path) as process:
        while not (run / "metrics.jsonl").exists() and process.poll() is None:
            time.sleep(0.005)
        while not (run / ".state.safetensors.partial").exists() and process.poll() is None:
            pass
        process.send_signal(number)
    assert process.returncode == code
    assert load_state(run / "state.safetensors").position.epoch < 5
    gazeops("train", "--out", run, "--device", "cpu", "--resume")
    tiny_run(tmp_path / "unbroken", **settings)
    assert_same_bits(run, tmp_path / "unbroken")
    assert curve(run) == curve(tmp_path / "unbroken")


@pytest.mark.parametrize(("model", "steps"), [("spmcca", 3), ("spmcca", 10), ("cta", 7)])
def test_ctrl_c_saves_at_the_very_step(tmp_path, monkeypatch, model, steps):
    tiny_run(tmp_path / "unbroken", model)
    run, handler = tmp_path / "stopped", signal.getsignal(signal.SIGINT)
    after_step(monkeypatch, steps, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(Stopped, match="SIGINT and saved"):
        tiny_run(run, model)
    position = load_state(run / "state.safetensors").position
    assert 5 * position.epoch + position.step == steps
    assert load_model(run).name == model
    assert signal.getsignal(signal.SIGINT) is handler
    tiny_run(run, model, resume=True)
    assert_same_bits(run, tmp_path / "unbroken")
    assert curve(run) == curve(tmp_path / "unbroken")


def test_a_death_before_each_file_of_a_run_loses_nothing(tmp_path, monkeypatch):
    tiny_run(tmp_path / "unbroken", keep="last")
    fsync = os.fsync
    # One settings file, then model, state and metrics for each of two epochs, then four last files.
    for written in (0, 2, 3, 5, 6, 10):
        run, calls = tmp_path / str(written), iter(range(100))

        def dying(descriptor, calls=calls, written=written):
            return fsync(descriptor) if next(calls) != written else 1 / 0

        monkeypatch.setattr(os, "fsync", dying)
        with pytest.raises(ZeroDivisionError):
            tiny_run(run, keep="last")
        tiny_run(run, keep="last", resume=True)
        assert_same_bits(run, tmp_path / "unbroken")
        assert curve(run) == curve(tmp_path / "unbroken")


def test_a_run_is_kept_from_harm(tmp_path):
    results = tiny_run(tmp_path)
    files = {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()}
    for change, message in [
        ({}, "already holds a run"),
        ({"resume": True, "lr": 0.5}, "has lr=0.001"),
        ({"resume": True, "model": "cta"}, "trains spmcca"),
        ({"resume": True, "data": "generated:60"}, "labels are not those"),
    ]:
        with pytest.raises(InputError, match=message):
            tiny_run(tmp_path, **change)
    lock = folder.lock(tmp_path)
    with pytest.raises(InputError, match="another process"):
        tiny_run(tmp_path, resume=True)
    lock.release()
    assert train(tmp_path, resume=True) == results
    assert files == {path: path.read_bytes() for path in files}


@pytest.mark.parametrize("name", ["model.safetensors", "settings.toml"])
def test_other_files_are_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match="would be overwritten"):
        tiny_run(tmp_path, resume=True)


def test_a_run_can_be_made_longer(tmp_path):
    tiny_run(tmp_path / "unbroken", epochs=2, schedule="constant")
    tiny_run(tmp_path / "longer", epochs=1, schedule="constant")
    assert train(tmp_path / "longer", resume=True, device="cpu", epochs=2)["epochs"] == 2
    assert_same_bits(tmp_path / "longer", tmp_path / "unbroken")
    (tmp_path / "longer/state.safetensors").unlink()
    with pytest.raises(InputError, match="is gone"):
        train(tmp_path / "longer", resume=True, epochs=3)


def test_a_run_that_never_saved_can_start_again(tmp_path):
    with pytest.raises(InputError, match="not finite"):
        tiny_run(tmp_path, lr=1e30)
    assert tiny_run(tmp_path, epochs=1)["epochs"] == 1
