"""Running a model over labelled rows."""

import copy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from gazeops.errors import InputError
from gazeops.models import GazeModel
from gazeops.models.exported import open_model
from gazeops.models.inference import Inference, Precision
from gazeops.models.own import Network
from gazeops.train.batches import images_of
from gazeops.train.data import Crops, Dataset, load_crops, open_dataset
from gazeops.train.data.one_sided import yaw_notes
from gazeops.train.data.pictures import pictures_of
from gazeops.train.data.placement import cut_alike
from gazeops.train.held_out import Chosen, rows_to_score
from gazeops.train.metrics import summarise
from gazeops.train.outputs import refuse_used_folder, write_evaluation_outputs
from gazeops.train.seen import crops_digest, labels_digest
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


def evaluate(
    checkpoint: str | Path | GazeModel,
    data: str | Path,
    split: str = "test",
    fold: str | int | None = None,
    device: str | None = None,
    batch_size: int = 16,
    precision: Precision = "float32",
    include_trained: bool = False,
    cropped: bool = False,
    model: Network | None = None,
    out: str | Path | None = None,
) -> dict[str, Any]:
    """The errors of a checkpoint or a loaded model on a data set, with the fields of a run's `results.json`.

    Rows that the model was trained on count only with `include_trained`, or `split` "train" or "all".
    With `cropped`, the data's crops are scored as they are, and not cut as the model's training crops were.
    A checkpoint of your own network needs it again as `model`. `out` gets the report and the table of faces.
    """
    path = None if isinstance(checkpoint, nn.Module) else Path(checkpoint)
    run_folder = None if path is None else path if path.is_dir() else path.parent
    with join_world(device) as world:
        if out is not None:
            world.on_main(lambda: refuse_used_folder(Path(out)))
        loaded = world.on_each(lambda: _open(checkpoint, world.device, model))
        dataset = world.on_each(lambda: open_dataset(data))
        chosen, alike = world.on_main(
            lambda: rows_and_framing(loaded, dataset, split, fold, include_trained, cropped, run_folder)
        )
        rows = chosen.rows
        crops = world.on_each(lambda: load_crops(alike, loaded.framing.crop_size, loaded.needs_eyes, rows))
        predicted = predict_rows(loaded, crops, rows, world, batch_size, precision)
        results = summarise(loaded.name, dataset, chosen.split, rows, predicted, options=loaded.options)
        results["notes"] += [*yaw_notes(dataset), *chosen.notes]
        if loaded.framing.drawn and dataset.family != "generated":
            results["notes"].append(
                "The model was trained on generated drawings, and has not learnt real faces."
            )
        if out is not None:
            world.on_main(
                lambda: write_evaluation_outputs(Path(out), path, loaded, crops, rows, predicted, results)
            )
    return results


def rows_and_framing(
    model: GazeModel,
    data: Dataset,
    split: str,
    fold: str | int | None = None,
    include_trained: bool = False,
    cropped: bool = False,
    run_folder: Path | None = None,
) -> tuple[Chosen, Dataset]:
    """The rows to score, and the data as `load_crops` must have it to cut them as the model's crops were."""
    if split not in SPLITS:
        raise InputError(f"unknown split {split!r}; choose from {', '.join(SPLITS)}")
    pictures = pictures_of(data)
    chosen = rows_to_score(model.origin, run_folder, data, pictures, split, fold, include_trained)
    alike, notes = data, ["The crops are the data's own, and may be unlike the model's."]
    if not cropped:
        same_faces = _trained_on_these_crops(model, data, pictures)
        alike, notes = cut_alike(data, model.framing, model.needs_eyes, same_faces)
    return chosen._replace(notes=[*notes, *chosen.notes]), alike


def _open(checkpoint: str | Path | nn.Module, device: torch.device, network: Network | None) -> GazeModel:
    if not isinstance(checkpoint, nn.Module):
        return open_model(checkpoint, device, network)
    if not isinstance(checkpoint, GazeModel):
        raise InputError(
            "a bare module does not say what size of face it takes. For a run, call evaluate(run, data, "
            "model=module); for weights of your own, evaluate(create_model(module, image_size=SIZE), data)"
        )
    if network is not None:
        raise InputError("a loaded model needs no `model`; leave that out")
    # A copy, so that a training loop that calls this keeps its model's mode, device and layout.
    return copy.deepcopy(checkpoint).to(device)


def _trained_on_these_crops(model: GazeModel, data: Dataset, pictures: np.ndarray) -> bool:
    if "seen" in model.origin:
        return model.origin["seen"][-1]["crops_digest"] == crops_digest(data, pictures)
    is_its_table = model.origin.get("data_digest") == labels_digest(data, version=1)
    return is_its_table and model.framing.cut == "unknown"
