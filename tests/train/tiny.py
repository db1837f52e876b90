"""Runs that take about a second."""

import os
import sys

import safetensors.torch
import torch
from typer.testing import CliRunner

from gazeops.cli.main import app
from gazeops.train.run import train

TINY = {
    "pretrained_trunk": False,
    "trunk": "resnet10",
    "trunk_width": 4,
    "image_size": 32,
    "precision": "float32",
}
TINY_VIT = {"vit_width": 16, "vit_depth": 1}
RUN = {"data": "generated:50", "epochs": 2, "batch_size": 8, "lr": 1e-3}  # 40 train, 5 val, 5 test
COMMAND = [sys.executable, "-c", "from gazeops.cli.main import main; main()"]


def tiny_settings(model="spmcca", **settings):
    return {"model": model} | TINY | RUN | (TINY_VIT if model == "cta" else {}) | settings


def tiny_run(out, model="spmcca", **settings):
    return train(out, **{"device": "cpu", "quiet": True} | tiny_settings(model, **settings))


def as_flags(settings):
    return [f"--set={key}={value}" for key, value in settings.items()]


def gazeops(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).output


def same_threads():
    """The environment in which another process adds in the same order as this one."""
    return os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}


def assert_same_bits(run, other):
    for name in ("model.safetensors", "state.safetensors"):
        ours, theirs = (safetensors.torch.load_file(folder / name) for folder in (run, other))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
