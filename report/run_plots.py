"""Plots of a training run, each as PNG bytes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gazeops.report.page import figure_png, new_figure, plot_label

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
        names = [plot_label(name) for name in histories]
        figure.legend(figure.axes[0].lines, names, loc="outside right upper", fontsize="x-small")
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
