"""A comparison's figures, as wide as a two-column page. A row has the same colour in all of them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gazeops.report.comparison import Comparison
from gazeops.report.page import new_figure, plot_label

if TYPE_CHECKING:
    from matplotlib.figure import Figure

WIDTH = 7.0
# Okabe and Ito's, which colour-blind readers can tell apart. Later rows repeat them with other marks.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#7F7F7F", "#F0E442")
MARKS = "osD^v"
LINES = ("-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1)))
MAX_NAMED_PEOPLE = 30


def difference_plot(comparison: Comparison) -> "Figure":
    rows = comparison["rows"]
    figure = new_figure(WIDTH, 0.8 + 0.3 * len(rows))
    axes = figure.subplots()
    axes.axvline(0, color="grey", linewidth=0.8)
    for index, row in enumerate(rows):
        margin = row["interval_deg"] and row["interval_deg"][1] - row["difference_deg"]
        axes.errorbar(row["difference_deg"] or 0, index, xerr=margin, capsize=3, **_style(index, line=False))
    axes.set_yticks(range(len(rows)), [plot_label(row["name"], 45) for row in rows])
    axes.set(xlabel="Difference from the baseline (°)", ylim=(len(rows) - 0.5, -0.5))
    return _finished(figure)


def curve_plot(curves: Mapping[str, Sequence[np.ndarray]]) -> "Figure":
    """For each name, its seeds' [epochs, 2] validation errors and losses."""
    titles = {0: "Validation error (°)", 1: "Training loss"}
    if all(np.isnan(run[:, 0]).all() for runs in curves.values() for run in runs):
        del titles[0]
    figure = new_figure(WIDTH, 2.6 + _legend_height(curves))
    for axes, column in zip(figure.subplots(1, len(titles), squeeze=False)[0], titles, strict=True):
        lines = {}
        for index, (name, runs) in enumerate(curves.items()):
            if runs:
                epochs = np.arange(min(map(len, runs)))
                seeds, style = np.array([run[epochs, column] for run in runs]), _style(index)
                (lines[name],) = axes.plot(
                    epochs + 1, seeds.mean(0), markevery=1 + len(epochs) // 15, **style
                )
                axes.fill_between(
                    epochs + 1, seeds.min(0), seeds.max(0), color=style["color"], alpha=0.15, lw=0
                )
        axes.set(xlabel="Epoch", ylabel=titles[column])
        axes.locator_params("x", integer=True)
        axes.grid(alpha=0.3)
    return _finished(figure, lines)


def people_plot(comparison: Comparison) -> "Figure":
    """Bars for each person; for a crowd, lines over the people in the order of the baseline's error."""
    rows, people = comparison["rows"], list(comparison["people"])
    figure = new_figure(WIDTH, 2.6 + _legend_height(row["name"] for row in rows))
    axes, places = figure.subplots(), np.arange(len(people))
    handles: dict[str, Any] = {}
    crowd = len(people) > MAX_NAMED_PEOPLE
    if crowd:
        baseline = next(row for row in rows if row["name"] == comparison["baseline"])
        people.sort(key=lambda person: baseline["people"][person]["mean"])
        axes.set_xlabel("People, in the order of the baseline's error")
    else:
        names = [plot_label(person, 20) for person in people]
        axes.set_xticks(places, names, rotation=90 * (len(people) * max(map(len, names)) > 80))
    for index, row in enumerate(rows):
        means, sds = ([row["people"][person][key] for person in people] for key in ("mean", "sd"))
        style, width = _style(index), 0.8 / len(rows)
        if crowd:
            style.update(marker="", linewidth=0.8)
            (handles[row["name"]],) = axes.plot(places + 1, means, **style)
        else:
            handles[row["name"]] = axes.bar(
                places - 0.4 + (index + 0.5) * width,
                means,
                width,
                yerr=None if None in sds else sds,
                color=style["color"],
                hatch=("", "///", "...", "xxx", "---")[index // len(COLOURS) % len(MARKS)],
                error_kw={"linewidth": 0.7},
            )
    axes.set(ylabel="Angular error (°)", ylim=(0, None))
    return _finished(figure, handles)


def arrow_plot(
    faces: Sequence[np.ndarray], labels_deg: np.ndarray, predicted_deg: Mapping[str, np.ndarray]
) -> "Figure":
    """Every model's gaze and the label's on each [H, W, 3] face. The arrows stay vectors in a PDF."""
    from matplotlib.lines import Line2D
    from matplotlib.patheffects import withStroke

    columns = min(len(faces), 5)
    lines = math.ceil(len(faces) / columns)
    figure = new_figure(WIDTH, WIDTH / 5 * lines + _legend_height([*predicted_deg, "Label"]))
    axes = figure.subplots()
    # The label lies beneath and is wider, so that it shows where a prediction covers it.
    rim = withStroke(linewidth=4, foreground="black")
    label: dict[str, Any] = {"color": "white", "linewidth": 2.8, "path_effects": [rim]}
    arrows = [("Label", labels_deg, label)]
    for index, (name, angles) in enumerate(predicted_deg.items()):
        style = _style(index)
        arrows.append(
            (name, angles, {"color": style["color"], "linestyle": style["linestyle"], "linewidth": 1.3})
        )
    yaw, pitch = np.radians([angles for _, angles, _ in arrows]).transpose(2, 1, 0)
    reach = -np.stack([np.cos(pitch) * np.sin(yaw), np.sin(pitch)], 2)  # [face, arrow, x and y]
    # One scale for all, by the longest: eyes that move by a few degrees would otherwise give dots.
    reach *= 0.48 / max(np.linalg.norm(reach, axis=2).max(), 0.1)
    for at, face in enumerate(faces):
        top, left = 1.03 * np.array(divmod(at, columns))
        axes.imshow(face, extent=(left, left + 1, top + 1, top))
        for (_, _, look), (across, down) in zip(arrows, reach[at], strict=True):
            centre, tip = (left + 0.5, top + 0.5), (left + 0.5 + across, top + 0.5 + down)
            shape = {"arrowstyle": "->", "shrinkA": 0, "shrinkB": 0, "mutation_scale": 9}
            axes.annotate("", tip, centre, arrowprops=shape | look, in_layout=False)
    axes.set(xlim=(0, 1.03 * columns - 0.03), ylim=(1.03 * lines - 0.03, 0))
    axes.set_axis_off()
    return _finished(figure, {name: Line2D([], [], **look) for name, _, look in arrows})


def _style(index: int, line: bool = True) -> dict[str, Any]:
    turn = index // len(COLOURS) % len(MARKS)
    look = {"color": COLOURS[index % len(COLOURS)], "marker": MARKS[turn], "markersize": 3.5}
    return look | {"linestyle": LINES[turn] if line else "", "linewidth": 1.2}


def _legend_columns(names: Iterable[str]) -> int:
    return max(1, 110 // (8 + max(map(len, names))))


def _legend_height(names: Iterable[str]) -> float:
    names = list(names)
    return 0.1 + 0.2 * math.ceil(len(names) / _legend_columns(names))


def _finished(figure: "Figure", legend: Mapping[str, Any] | None = None) -> "Figure":
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=8)
        for axis in (axes.xaxis, axes.yaxis):
            axis.label.set_fontsize(9)
    if legend:
        names, columns = [plot_label(name, 100) for name in legend], _legend_columns(legend)
        figure.legend(
            legend.values(), names, loc="outside lower center", ncols=columns, fontsize=8, frameon=False
        )
    return figure
