"""Running a model over labelled rows."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gazeops.errors import InputError
from gazeops.models import GazeModel, load_model
from gazeops.models.inference import Inference, Precision
from gazeops.train.batches import images_of
from gazeops.train.data import Crops, Dataset, Fold, load_crops, make_folds, open_dataset
from gazeops.train.metrics import summarise
from gazeops.train.world import World, join_world

SPLITS = ("train", "val", "test", "all")


def predict_rows(
    model: GazeModel,
    crops: Crops,
    rows: np.ndarray,
    world: World,
    batch_size: int,
    precision: Precision = "float32",
) -> np.ndarray:
    """[len(rows), 2] angles, in every process. Each row is computed by exactly one of them."""
    run = Inference(model, precision)
    predicted = torch.zeros(len(rows), 2, device=world.device)
    starts = range(world.rank * batch_size, len(rows), world.size * batch_size)
    batches = crops.batches((rows[at : at + batch_size] for at in starts), pin=world.device.type == "cuda")
    with world.progress("Evaluating", len(starts)) as advance:
        for at, batch in zip(starts, batches, strict=True):
            predicted[at : at + batch_size] = run(*images_of(batch.to(world.device)))
            advance()
    return world.sum(predicted).cpu().numpy()


def digest_of(data: Dataset) -> str:
    """Tells whether two data sets have the same labels in the same order, wherever their files lie."""
    digest = hashlib.sha256(data.angles.tobytes())
    digest.update("\n".join([*data.person.tolist(), *data.split.tolist()]).encode())
    return digest.hexdigest()[:16]


def find_fold(folds: list[Fold], wanted: str) -> int:
    """A fold's place, from its number (the first is 0) or its name."""
    if wanted.isdecimal() and int(wanted) < len(folds):
        return int(wanted)
    names = [fold.name for fold in folds]
    if wanted in names:
        return names.index(wanted)
    raise InputError(
        f"there is no fold {wanted}; this data has 0 to {len(folds) - 1} ({', '.join(names[:20])})"
    )


def evaluate(
    checkpoint: str | Path,
    data: str | Path,
    split: str = "test",
    fold: str | int | None = None,
    device: str | None = None,
    batch_size: int = 16,
    precision: Precision = "float32",
) -> dict[str, Any]:
    """A checkpoint's errors on a data set, with the same fields as a run's `results.json`."""
    if split not in SPLITS:
        raise InputError(f"unknown split {split!r}; choose from {', '.join(SPLITS)}")
    with join_world(device) as world:
        model = load_model(checkpoint, world.device)
        dataset = open_dataset(data)
        split, rows, notes = _choose_rows(model, dataset, split, fold)
        if dataset.framing(model.options.image_size).camera_normalised != model.framing.camera_normalised:
            which = "the model's training faces" if model.framing.camera_normalised else "this data's faces"
            notes.append(f"Only {which} are camera-normalised, which adds to the error.")
        crops = load_crops(dataset, model.framing.crop_size, model.needs_eyes, rows)
        predicted = predict_rows(model, crops, rows, world, batch_size, precision)
    results = summarise(model.name, dataset, split, rows, predicted)
    results["notes"] += notes
    return results


def _choose_rows(
    model: GazeModel, data: Dataset, split: str, fold: str | int | None
) -> tuple[str, np.ndarray, list[str]]:
    """On its own training data a model gets the rows that its run had; on other data, that data's split."""
    own = model.origin.get("data_digest") == digest_of(data)
    everything = np.flatnonzero(~data.train_only)
    if split == "all":
        return split, everything, ["These rows include those that the model was trained on."] if own else []
    if not own and fold is None and split == "test" and not np.isin(data.split, SPLITS).all():
        return "all", everything, ["The data has no test split, so every row counts."]
    folds = make_folds(data, model.origin.get("protocol") if own else None, allow_shared_people=True)
    if fold is None and not own and len(folds) > 1:
        raise InputError(f"this data has {len(folds)} folds; choose one with --fold, or pass --split all")
    index = find_fold(folds, str(model.origin["fold"] if fold is None and own else fold or 0))
    rows = getattr(folds[index], split)
    if not len(rows):
        raise InputError(f"{data.path or data.layout} has no {split} rows; choose another --split, or all")
    notes = [f"Fold {index} ({folds[index].name})."] if len(folds) > 1 else []
    if own and index != model.origin["fold"]:
        notes.append(
            f"The model was trained for fold {model.origin['fold']}, so it may have seen these rows."
        )
    return split, rows, notes
