"""Collects what a comparison's figures show: histories, faces and maps."""

import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gazeops.errors import InputError
from gazeops.models import GazeModel
from gazeops.models.maps import Pixel, attention_maps
from gazeops.report import comparison_plots as plots
from gazeops.report.map_plots import map_grid, map_legend
from gazeops.train.batches import images_of
from gazeops.train.compare.entries import Entry, training_of
from gazeops.train.compare.errors import histories_of
from gazeops.train.data import Dataset, load_crops, open_dataset
from gazeops.train.evaluation import rows_and_framing
from gazeops.train.finished import Finished, read_finished
from gazeops.train.outputs import evenly_spaced

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FILES = ("differences", "curves", "people", "arrows", "maps")
FACES, FACE_SIDE = 10, 224


class Shown(NamedTuple):
    file: str
    title: str
    text: str
    figure: "Figure"


def figures_of(
    rows: list[Entry],
    comparison: dict[str, Any],
    models: Mapping[str, GazeModel],
    data: str | Path | None,
    face: str | None,
    pixel: Pixel,
) -> Iterator[Shown]:
    """Those that can be drawn. Why another cannot is added to the comparison's notes."""
    first = rows[0].runs[0]
    if face is not None and face not in first.images:
        raise InputError(f"--face must name a tested image, such as {first.images[0].item()!r}; got {face!r}")
    if len(rows) > 1:
        text = "Each row's error minus the baseline's, with its interval. Left of the line is better."
        yield Shown("differences", "Differences", text, plots.difference_plot(comparison))
    curves = {entry.name: [_curves(h) for run in entry.runs if (h := histories_of(run))] for entry in rows}
    if any(curves.values()):
        text = (
            "The mean over the seeds, in a band from the lowest to the highest. "
            "Models with different losses compare only by their errors."
        )
        yield Shown("curves", "Learning curves", text, plots.curve_plot(curves))
    if len(comparison["people"]) > 1:
        text = "The mean and standard deviation over the seeds."
        yield Shown("people", "Errors by person", text, plots.people_plot(comparison))

    opened = functools.cache(open_dataset)

    def data_of(run: Finished) -> Dataset:
        return opened(data or _data_path(run))

    try:
        yield _arrows(rows, data_of(first), face)
        if models:
            yield _maps(
                {entry: models[entry.name] for entry in rows if entry.name in models}, data_of, face, pixel
            )
    except InputError as error:
        if data:
            raise
        comparison["notes"].append(
            f"Figures of faces are left out: {error}. --data says where the data is now."
        )
    except RuntimeError as error:  # from a user's network
        comparison["notes"].append(f"The maps could not be made: {error}")


def _curves(folds: list[list[dict[str, Any]]]) -> np.ndarray:
    """[epochs, 2]: the validation error, NaN if there is none, and the loss; the mean over the folds."""
    epochs = min(map(len, folds))
    return np.array([[(r["val_error_deg"], r["loss"]) for r in fold[:epochs]] for fold in folds], float).mean(
        0
    )


def _data_path(run: Finished) -> str:
    if "evaluated" in run.results:
        return run.results["evaluated"]["data"]
    if training := training_of(run):
        return training.settings["data"]
    raise InputError(f"the settings of {run.path} are missing or damaged")


def _row_in(data: Dataset, run: Finished, index: int) -> int:
    """The data's row for a tested face, also where the table has been reordered since."""
    alike = np.flatnonzero(np.abs(np.degrees(data.angles) - run.labels_deg[index]).max(1) < 1e-3).tolist()
    for row in sorted(alike, key=lambda row: row != run.rows[index]):
        if data.name(row) == run.images[index]:
            return row
    raise InputError(f"{data.path or data.layout} has no {run.images[index].item()!r} with the tested label")


def _arrows(rows: list[Entry], data: Dataset, face: str | None) -> Shown:
    first = rows[0].runs[0]
    shown = evenly_spaced(len(first.rows), FACES)
    if face is not None:
        chosen = first.images.tolist().index(face)
        shown = np.array([chosen, *shown[shown != chosen][: FACES - 1]])
    faces = [data.cut(_row_in(data, first, index), FACE_SIDE).face for index in shown]
    predicted = {entry.name: entry.runs[0].predicted_deg[shown] for entry in rows}
    text = "Each row's first seed, on evenly spaced faces of the test. All arrows have one scale."
    return Shown("arrows", "Predictions", text, plots.arrow_plot(faces, first.labels_deg[shown], predicted))


def _maps(
    models: Mapping[Entry, GazeModel], data_of: Callable[[Finished], Dataset], face: str | None, pixel: Pixel
) -> Shown:
    # The first fold's model is the one that is loaded, and it may have trained on the other folds' faces.
    tested = min((read_finished(entry.runs[0].folds[0]) for entry in models), key=lambda run: len(run.rows))
    index = tested.images.tolist().index(face) if face in tested.images else _most_frontal(tested)
    lines = []
    for entry, model in models.items():
        run = entry.runs[0]
        data = data_of(run)
        if "evaluated" in run.results:  # other data than the model's own, so it may need cutting anew
            _, data = rows_and_framing(model, data, "all")
        row = [_row_in(data, tested, index)]
        images = images_of(load_crops(data, model.framing.crop_size, model.needs_eyes, row).read(row))
        lines.append((entry.name, [x[0] for x in images], attention_maps(model, *images, pixel=pixel)[0]))
    legend = map_legend(name for _, _, maps in lines for name in maps)
    return Shown(
        "maps", "Maps", f"Each row's first seed, on {tested.images[index]}.\n{legend}", map_grid(lines)
    )


def _most_frontal(run: Finished) -> int:
    return int(np.abs(run.labels_deg).sum(1).argmin())
