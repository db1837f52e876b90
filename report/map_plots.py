"""A network's maps, drawn over the faces and eyes that they belong to."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
from torch import Tensor

from gazeops.models.maps import Map
from gazeops.models.resize import resize
from gazeops.report.page import new_figure, plot_label

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MEANINGS = {
    "Sensitivity": "each cell's share of the gradient of the two angles by the face's pixels.",
    "Strip gates": "how far the gates of that size are open, from 0 to 1, averaged over the channels.",
    "Criss-cross": "the weights with which the ringed pixel reads its row and column in the last pass; "
    "and, followed back through all passes, the whole face.",
    "ViT attention": "the weights of the ringed patch, averaged over the heads and blocks.",
    "ViT rollout": "each patch's share in the transformer's outputs, followed back through all blocks.",
    "ACFusion": "its spatial attention on the two eyes, from 0 to 1.",
}
SIDE = 192  # pixels of a drawn face
GAP = 0.04  # between two faces, in sides
CAPTION = 0.14

type Images = Sequence[Tensor]  # batches of uint8 crops: the faces and, if the model takes them, each eye


def map_legend(names: Iterable[str]) -> str:
    """A line for each kind of map among `names`."""
    kinds = dict.fromkeys(kind for name in names for kind in MEANINGS if name.startswith(kind))
    scale = "Each map runs from dark to bright over the range printed below it."
    return "\n".join([scale, *(f"{kind}: {MEANINGS[kind]}" for kind in kinds)])


def map_plot(images: Images, maps: Sequence[Mapping[str, Map]]) -> "Figure":
    """One model: a row for each face, and a column for each map."""
    rows = [("", [x[index] for x in images], own) for index, own in enumerate(maps)]
    return map_grid(rows)


def map_grid(rows: Sequence[tuple[str, Images, Mapping[str, Map]]]) -> "Figure":
    """Each row is a label, one face's crops and its maps. Maps of one name share a column."""
    names = list(dict.fromkeys(name for _, _, maps in rows for name in maps))
    widths = [1, *(2 if any(n in m and m[n].over == "eyes" for _, _, m in rows) else 1 for n in names)]
    lefts = np.cumsum([0, *(width + GAP for width in widths)])
    labelled = any(label for label, _, _ in rows)
    figure = new_figure(1.2 * (lefts[-1] + labelled), 1.2 * (1 + CAPTION) * len(rows) + 0.35)
    # One pair of axes for all pictures: a pair for each takes ten times as long to lay out.
    axes = figure.subplots()
    for left, width, name in zip(lefts, widths, ["Face", *names], strict=False):
        axes.text(left + width / 2, -GAP, name.replace(", ", "\n"), ha="center", va="bottom", fontsize=8)
    for index, (label, crops, maps) in enumerate(rows):
        top = index * (1 + CAPTION)
        face, *eyes = (_enlarged(crop.permute(1, 2, 0).expand(-1, -1, 3).numpy()) for crop in crops)
        axes.text(-GAP, top + 0.5, plot_label(label, 18), ha="right", va="center", fontsize=8)
        axes.imshow(face, extent=(0, 1, top + 1, top))
        for left, name in zip(lefts[1:], names, strict=False):
            if name in maps:
                _draw(axes, left, top, np.hstack(eyes) if maps[name].over == "eyes" else face, maps[name])
    axes.set(xlim=(0, lefts[-1]), ylim=(len(rows) * (1 + CAPTION), 0))
    axes.set_axis_off()
    return figure


def _enlarged(image: np.ndarray) -> np.ndarray:
    return resize(np.ascontiguousarray(image), SIDE, SIDE)


def _draw(axes: Any, left: float, top: float, picture: np.ndarray, shown: Map) -> None:
    from matplotlib import colormaps

    low, high = float(shown.values.min()), shown.brightest or float(shown.values.max())
    heat = ((shown.values - low) / (high - low or 1)).clip(0, 1)
    heat = cv2.resize(heat, picture.shape[1::-1], interpolation=cv2.INTER_LINEAR)
    grey = picture.mean(2, keepdims=True)
    grey = (grey - grey.min()) / (np.ptp(grey) or 1)  # a dim face would vanish under the colours
    width = picture.shape[1] / SIDE
    blend = 0.4 * grey + 0.6 * colormaps["inferno"](heat)[..., :3]
    axes.imshow(blend, extent=(left, left + width, top + 1, top))
    if shown.cell:
        y, x = np.add(shown.cell, 0.5) / shown.values.shape
        axes.plot(left + x, top + y, "o", markersize=6, markerfacecolor="none", markeredgecolor="cyan")
    # Two digits of the range itself: the gates may differ only in their fourth.
    digits = min(1 - math.floor(math.log10(high - low)), 6) if high > low else 3
    scale = f"{low:.{digits}f} – {high:.{digits}f}{'+' if shown.brightest else ''}"
    axes.text(left + width / 2, top + 1.02, scale, ha="center", va="top", fontsize=6)
