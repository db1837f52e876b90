"""What a finished run or an evaluation leaves: each face's prediction, a page and, last, results.json."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gazeops.errors import InputError
from gazeops.models import GazeModel
from gazeops.models.checkpoint import MODEL_FILE
from gazeops.models.files import write_atomically
from gazeops.models.maps import attention_maps
from gazeops.report.arrows import png_bytes, sample_sheet
from gazeops.report.map_plots import map_legend, map_plot
from gazeops.report.page import Section, Table, figure_png, render_page
from gazeops.report.results import headline, result_tables
from gazeops.report.run_plots import error_plot, learning_curves
from gazeops.report.tables import csv_bytes
from gazeops.train import folder
from gazeops.train.batches import images_of
from gazeops.train.data import Batch, Crops, Dataset
from gazeops.train.logs import read_history
from gazeops.train.metrics import ERROR, errors_deg, summarise
from gazeops.train.settings import Config

COLUMNS = ("row", "image", "person", "yaw_deg", "pitch_deg", "label_yaw_deg", "label_pitch_deg", "error_deg")
SAMPLES, MAPPED = 12, 4


def write_fold_outputs(
    out: Path,
    config: Config,
    model: GazeModel,
    crops: Crops,
    rows: np.ndarray,
    predicted: np.ndarray,
    history: list[dict[str, Any]],
    results: dict[str, Any],
) -> None:
    curve = Section("Learning curve", image=learning_curves({"": history}))
    pictures = [curve, *_face_sections(model, crops, rows, predicted)]
    _write(out, run_name(out), config.flat(), crops.data, rows, predicted, results, pictures)


def refuse_used_folder(out: Path) -> None:
    """Before an evaluation that is to be written into `out`."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file; --out needs a folder")
    for pattern in (folder.SETTINGS, *folder.OUTPUTS):
        for file in out.glob(pattern):
            raise InputError(f"{out} already holds {file.name}; choose another --out")


def write_evaluation_outputs(
    out: Path,
    checkpoint: Path | None,
    model: GazeModel,
    crops: Crops,
    rows: np.ndarray,
    predicted: np.ndarray,
    results: dict[str, Any],
) -> None:
    """A run's page, table and results for any data. `checkpoint` is None for a model that came loaded."""
    data = crops.data
    # For `compare`, which finds the model and the faces by them.
    sources = {
        "checkpoint": checkpoint and str(checkpoint.absolute()),
        "data": str(data.path.absolute()) if data.path else f"generated:{len(data)}",
    }
    shown = {key: value for key, value in sources.items() if value} | model.options.model_dump()
    pictures = _face_sections(model, crops, rows, predicted)
    out.mkdir(parents=True, exist_ok=True)
    name = run_name(checkpoint or out)
    _write(out, name, shown, data, rows, predicted, results | {"evaluated": sources}, pictures)


def run_name(path: Path) -> str:
    """The last part of the path, with those before it where it says little: `l2cs/seed-0/fold-01`."""
    path = path.resolve()
    if path.name == MODEL_FILE:
        return run_name(path.parent)
    return (
        f"{run_name(path.parent)}/{path.name}" if re.fullmatch(r"(seed|fold)-\d+", path.name) else path.name
    )


def data_name(data: Dataset) -> str:
    if data.path is None:
        return data.layout
    path = data.path.resolve()
    return path.parent.name if path.name == "labels.csv" else path.name


def evenly_spaced(count: int, most: int) -> np.ndarray:
    """Up to `most` of range(count), each from the middle of its share: the ends of a table are often odd."""
    shown = min(most, count)
    return (2 * np.arange(shown) + 1) * count // (2 * shown)


def _face_sections(model: GazeModel, crops: Crops, rows: np.ndarray, predicted: np.ndarray) -> list[Section]:
    shown = evenly_spaced(len(rows), SAMPLES)
    batch = crops.read(rows[shown])
    faces, labels = batch.face.permute(0, 2, 3, 1).numpy(), batch.angles.numpy()
    captions = [f"error {error:.1f} deg" for error in errors_deg(predicted[shown], labels)]
    arrows = Section(
        "Predictions",
        "Red is the prediction and green the label, on evenly spaced rows.",
        image=png_bytes(sample_sheet(faces, labels, predicted[shown], captions)),
    )
    if next(model.parameters(), None) is None:  # an exported file, which has no layers to look into
        return [arrows]
    return [arrows, map_section(model, crops.read(rows[evenly_spaced(len(rows), MAPPED)]))]


def map_section(model: GazeModel, batch: Batch) -> Section:
    images = images_of(batch)
    try:
        maps = attention_maps(model, *images)
    except RuntimeError as error:  # from a user's network; its run must still get its results
        return Section("Maps", f"The maps could not be made: {error}")
    return Section("Maps", map_legend(maps[0]), image=figure_png(map_plot(images, maps)))


def write_protocol_outputs(
    out: Path, config: Config, data: Dataset, folds: Mapping[str, Path], fold_results: list[dict[str, Any]]
) -> dict[str, Any]:
    """Join the finished folds; returns the results over all their test rows."""
    parts = zip(*map(_read_predictions, folds.values(), fold_results), strict=True)
    rows, predicted = map(np.concatenate, parts)
    results = summarise(config.settings.model, data, "test", rows, predicted, config.settings.protocol)
    results["notes"] = _joint_notes({name: r["notes"] for name, r in zip(folds, fold_results, strict=True)})
    results["folds"] = {
        name: {key: fold[key] for key in ("count", ERROR, "kept_epoch")}
        for name, fold in zip(folds, fold_results, strict=True)
    }
    results["mean_of_folds_deg"] = float(np.mean([fold[ERROR] for fold in fold_results]))
    curves = learning_curves({name: read_history(place) for name, place in folds.items()})
    text = "Each fold's folder has its own page, with predictions and maps."
    pictures = [Section("Learning curves", text, image=curves)]
    _write(out, run_name(out), config.flat(), data, rows, predicted, results, pictures)
    return results


def _write(
    out: Path,
    name: str,
    settings: Mapping[str, Any],
    data: Dataset,
    rows: np.ndarray,
    predicted: np.ndarray,
    results: dict[str, Any],
    pictures: list[Section],
) -> None:
    labels = data.angles[rows]
    errors = errors_deg(predicted, labels)
    numbers = np.column_stack([np.degrees(predicted), np.degrees(labels), errors]).round(4).tolist()
    lines = (
        (row, data.name(row), str(data.person[row]), *values)
        for row, values in zip(rows.tolist(), numbers, strict=True)
    )
    write_atomically(out / folder.PREDICTIONS, csv_bytes(COLUMNS, lines))
    table = Table(("Setting", "Value"), [(key, str(value)) for key, value in settings.items()])
    sections = [
        Section("Result", "\n".join([headline(results), *results["notes"]])),
        *pictures,
        Section("Errors", image=error_plot(np.degrees(labels), np.degrees(predicted), errors)),
        *(Section(title, table=table) for title, table in result_tables(results).items()),
        Section("Settings", table=table),
    ]
    title = f"{name}: {results['model']} on {data_name(data)}"
    write_atomically(out / folder.REPORT, render_page(title, sections).encode(errors="replace"))
    write_atomically(out / folder.RESULTS, json.dumps(results, indent=2).encode())


def _read_predictions(out: Path, results: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    lines = folder.read_predictions(out)
    if len(lines) != results["count"]:
        raise InputError(f"{out / folder.PREDICTIONS} is missing or damaged")
    degrees = [[float(line["yaw_deg"]), float(line["pitch_deg"])] for line in lines]
    return np.array([int(line["row"]) for line in lines]), np.radians(degrees)


def _joint_notes(notes: Mapping[str, list[str]]) -> list[str]:
    """Every fold's notes: once if all have it, and otherwise under the fold's name."""
    named = (
        note if all(note in others for others in notes.values()) else f"Fold {name}: {note}"
        for name, own in notes.items()
        for note in own
    )
    return list(dict.fromkeys(named))
