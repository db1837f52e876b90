"""The rows on which an int8 export is calibrated and checked."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from gazeops.errors import InputError
from gazeops.models import GazeModel
from gazeops.models.quantise import Labelled
from gazeops.train.batches import images_of
from gazeops.train.data import Dataset, load_crops, open_dataset
from gazeops.train.evaluation import rows_and_framing

CALIBRATION_ROWS, CHECK_ROWS = 64, 1000
BATCH = 4  # calibration keeps every map of a batch


def int8_rows(
    model: GazeModel, data: str | Path, fold: str | int | None = None, cropped: bool = False
) -> tuple[Iterator[Labelled], Iterator[Labelled]]:
    """Batches of training rows, and of validation rows or, if there are none, of test rows."""
    dataset = open_dataset(data)
    chosen, alike = rows_and_framing(model, dataset, "train", fold, cropped=cropped)
    calibration = _spread(chosen.rows, CALIBRATION_ROWS)
    try:
        chosen, _ = rows_and_framing(model, dataset, "val", fold, cropped=True)
    except InputError:
        chosen, _ = rows_and_framing(model, dataset, "test", fold, cropped=True)
    held_out = _spread(np.setdiff1d(chosen.rows, calibration), CHECK_ROWS)
    if not len(held_out):
        raise InputError(f"{data} has too few rows to calibrate on some and check on others")
    return _batches(model, alike, calibration), _batches(model, alike, held_out)


def _spread(rows: np.ndarray, most: int) -> np.ndarray:
    """Drawn at random, but always the same: even steps could fall in with a data set's cycle of poses."""
    return np.sort(np.random.default_rng(0).permutation(rows)[:most])


def _batches(model: GazeModel, data: Dataset, rows: np.ndarray) -> Iterator[Labelled]:
    crops = load_crops(data, model.framing.crop_size, model.needs_eyes, rows)
    batches = (crops.read(rows[at : at + BATCH]) for at in range(0, len(rows), BATCH))
    return ((images_of(batch), batch.angles) for batch in batches)
