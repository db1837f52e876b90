"""A finished run or evaluation, read back from its folder."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gazeops.errors import InputError
from gazeops.report.results import headline
from gazeops.report.tables import from_text
from gazeops.train import folder


@dataclass(frozen=True, eq=False)
class Finished:
    """The arrays have an entry for each tested face."""

    path: Path
    results: dict[str, Any]
    rows: np.ndarray
    images: np.ndarray
    people: np.ndarray
    labels_deg: np.ndarray
    predicted_deg: np.ndarray
    errors_deg: np.ndarray

    @property
    def folds(self) -> list[Path]:
        """The folders that hold a model and a history."""
        count = len(self.results.get("folds", ()))
        return [self.path / folder.FOLD.format(index) for index in range(count)] or [self.path]


def read_finished(path: Path) -> Finished:
    """The faces are in an order that does not depend on the order of the data's table."""
    if not (path / folder.RESULTS).is_file():
        if (path / folder.SETTINGS).is_file():
            raise InputError(f"the run in {path} is not finished; continue it with --resume")
        raise InputError(f"{path} is not the folder of a run, a sweep or an evaluation")
    try:
        results = json.loads((path / folder.RESULTS).read_bytes())
        headline(results), results["notes"][:], dict(results["subsets"])
        lines = folder.read_predictions(path)
        columns = ("label_yaw_deg", "label_pitch_deg", "yaw_deg", "pitch_deg", "error_deg")
        numbers = np.array([[float(line[key]) for key in columns] for line in lines]).reshape(
            -1, len(columns)
        )
        images, people = (np.array([from_text(line[key]) for line in lines]) for key in ("image", "person"))
        whole = len(lines) == results["count"] and np.isfinite(numbers).all()
    except (ValueError, KeyError, TypeError):
        whole = False
    if not whole:
        raise InputError(f"{folder.RESULTS} or {folder.PREDICTIONS} in {path} is missing or damaged")
    order = np.lexsort((numbers[:, 1], numbers[:, 0], people, images))
    rows, numbers = np.array([int(line["row"]) for line in lines])[order], numbers[order]
    return Finished(
        path, results, rows, images[order], people[order], numbers[:, :2], numbers[:, 2:4], numbers[:, 4]
    )
