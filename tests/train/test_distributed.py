"""Two processes under torchrun, on loopback."""

import json
import socket
import subprocess
import sys

import pytest

from gazeops.train.evaluation import evaluate
from gazeops.train.logs import read_history
from gazeops.train.state import load_state
from tests.train.tiny import as_flags, tiny_run, tiny_settings

# The second process takes longer over its cache than the limit on the steps' exchanges allows.
SLOW_CACHE = """
import time
from datetime import timedelta
import torch.distributed as dist
from gazeops.cli.main import main
from gazeops.train import offsets, run

def limit(seconds):
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=seconds))

def load_crops(*arguments, load=run.load_crops):
    limit(0.2)
    time.sleep(dist.get_rank())
    return load(*arguments)

def train_fold(*arguments, train=run.train_fold):
    limit(600)
    return train(*arguments)

run.load_crops, run.train_fold = load_crops, train_fold
offsets.LEAST_ROWS = 5
main()
"""
COMMAND = [sys.executable, "-c", SLOW_CACHE]


@pytest.mark.usefixtures("no_plots")
def test_two_processes_train_as_one_and_count_each_sample_once(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    settings = tiny_settings(batch_size=8, accumulate=2, image_size=48, lr=1e-4, person_offsets=True)
    monkeypatch.setattr("gazeops.train.offsets.LEAST_ROWS", 5)
    run = tmp_path / "two"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    words = [*torchrun, *address, *COMMAND, "train", "--out", run, "--device", "cpu", *as_flags(settings)]
    output = subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True, cwd=tmp_path).stdout
    assert output.count("Mean angular error") == 1

    # Five test rows in batches of two: the processes get unequal shares.
    results, alone = json.loads((run / "results.json").read_text()), evaluate(run, settings["data"])
    assert results["count"] == alone["count"] == 5
    assert results["mean_angular_error_deg"] == pytest.approx(alone["mean_angular_error_deg"], abs=1e-3)

    tiny_run(tmp_path / "one", **settings | {"accumulate": 4})
    losses = [[record["loss"] for record in read_history(tmp_path / name)] for name in ("one", "two")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    one, two = (load_state(tmp_path / name / "state.safetensors").offsets for name in ("one", "two"))
    assert one.any()
    assert two.numpy() == pytest.approx(one.numpy(), abs=1e-4)
