"""Plots of a training run, each as PNG bytes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gazeops.report.page import figure_png, new_figure

CURVES = {"loss": "Training loss", "val_error_deg": "Validation error (°)"}


def learning_curves(histories: Mapping[str, Sequence[Mapping[str, Any]]]) -> bytes:
    """One line for each named history, a history being the records of a run's metrics.jsonl."""
    keys = [key for key in CURVES if any(h[0][key] is not None for h in histories.values())]
    figure = new_figure(9, 3.2)
    for axes, key in zip(figure.subplots(1, len(keys), squeeze=False)[0], keys, strict=True):
        for history in histories.values():
            axes.plot([r["epoch"] for r in history], [r[key] for r in history], marker=".")
        axes.set(xlabel="Epoch", title=CURVES[key], ylim=(0, None))
        axes.locator_params("x", integer=True)
        axes.grid(alpha=0.3)
    if 1 < len(histories) <= 20:
        legend = figure.legend(figure.axes[0].lines, histories, loc="outside right upper", fontsize="x-small")
        for text in legend.get_texts():
            text.set_parse_math(False)  # a person's name may hold dollar signs
    return figure_png(figure)


def error_plot(labels_deg: np.ndarray, predicted_deg: np.ndarray, errors_deg: np.ndarray) -> bytes:
    """The spread of the angular error, and each angle's prediction against its label."""
    figure = new_figure(9, 3.2)
    spread, *scatters = figure.subplots(1, 3)
    spread.hist(errors_deg, bins=30, range=(0, max(errors_deg.max(), 1)))
    spread.set(xlabel="Angular error (°)", ylabel="Faces")
    for index, (axes, name) in enumerate(zip(scatters, ("Yaw", "Pitch"), strict=True)):
        axes.plot(labels_deg[:, index], predicted_deg[:, index], ".", markersize=3, alpha=0.5)
        axes.axline((0, 0), slope=1, color="grey", linewidth=0.8)
        axes.set(xlabel="Label (°)", ylabel="Prediction (°)", title=name)
    return figure_png(figure)


def feature_map_plot(faces: np.ndarray, maps: Mapping[str, np.ndarray]) -> bytes:
    """A row for each [H, W, 3] face, with its [h, w] map from each named layer beside it."""
    figure = new_figure(1.6 * (1 + len(maps)), 1.6 * len(faces) + 0.3)
    grid = figure.subplots(len(faces), 1 + len(maps), squeeze=False)
    for column, (name, images) in zip(grid.T, {"face": faces, **maps}.items(), strict=True):
        column[0].set_title(name, fontsize="medium")
        for axes, image in zip(column, images, strict=True):
            axes.imshow(image, cmap="inferno", interpolation="bilinear")
            axes.set_axis_off()
    return figure_png(figure)
