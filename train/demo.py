"""A small SPMCCA-Net trained from scratch on generated faces: quick, and with no download."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gazeops.models import load_model
from gazeops.train.data import load_crops, make_folds, open_dataset
from gazeops.train.logs import read_history
from gazeops.train.run import train

SETTINGS = {
    "model": "spmcca",
    "data": "generated",
    "pretrained_trunk": False,
    "trunk": "resnet10",
    "trunk_width": 16,
    "image_size": 64,
    "epochs": 8,
    "batch_size": 32,
    "lr": 4e-3,
}
SAMPLES = 12


class DemoRun(NamedTuple):
    results: dict[str, Any]  # as in results.json
    history: list[dict[str, Any]]  # as in metrics.jsonl
    faces: np.ndarray  # [N, H, W, 3] RGB, from the test split
    labels: np.ndarray  # [N, 2] radians
    predicted: np.ndarray


def train_demo(out: Path, device: str | None = None, **overrides: Any) -> DemoRun:
    """Leaves an ordinary run in `out`. `overrides` replace entries of SETTINGS."""
    settings: dict[str, Any] = SETTINGS | overrides
    results = train(out, device=device, **settings)
    model, data = load_model(out), open_dataset(settings["data"])
    rows = make_folds(data)[0].test[:SAMPLES]
    batch = load_crops(data, model.framing.crop_size, rows=rows).read(rows)
    predicted = model(batch.face).angles.detach().numpy()
    return DemoRun(
        results, read_history(out), batch.face.permute(0, 2, 3, 1).numpy(), batch.angles.numpy(), predicted
    )
