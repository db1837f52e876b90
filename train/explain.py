"""A checkpoint's maps on chosen faces, as one figure."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gazeops.devices import choose_device
from gazeops.errors import InputError
from gazeops.models import load_model
from gazeops.models.files import write_atomically
from gazeops.models.maps import LEFT_EYE, Map, Pixel, attention_maps, check_pixel
from gazeops.models.own import Network
from gazeops.report.map_plots import map_plot
from gazeops.report.page import figure_pdf, figure_png
from gazeops.train.batches import images_of
from gazeops.train.data import Dataset, load_crops, open_dataset
from gazeops.train.evaluation import rows_and_framing
from gazeops.train.outputs import MAPPED, evenly_spaced

MAX_FACES = 50


def draw_maps(
    checkpoint: str | Path,
    data: str | Path,
    out: str | Path,
    faces: Sequence[str] = (),
    pixel: Pixel = LEFT_EYE,
    model: Network | None = None,
    device: str | None = None,
    cropped: bool = False,
) -> list[dict[str, Map]]:
    """What `gazeops maps` does: writes a .png or .pdf file, and returns each face's maps by name.

    `faces` are images as the data's labels name them. By default four of those that `evaluate` would score.
    """
    out = Path(out)
    check_pixel(pixel)
    if out.suffix.lower() not in (".png", ".pdf"):
        raise InputError(f"--out needs a .png or .pdf file; got {out}")
    if out.exists():
        raise InputError(f"{out} would be overwritten; choose another --out")
    loaded, dataset = load_model(checkpoint, choose_device(device), model), open_dataset(data)
    named = _rows_named(dataset, faces)
    chosen, alike = rows_and_framing(loaded, dataset, "all" if faces else "test", cropped=cropped)
    rows = named or chosen.rows[evenly_spaced(len(chosen.rows), MAPPED)]
    images = images_of(load_crops(alike, loaded.framing.crop_size, loaded.needs_eyes, rows).read(rows))
    maps = attention_maps(loaded, *images, pixel=pixel)
    figure = map_plot(images, maps)
    out.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(out, figure_pdf(figure) if out.suffix.lower() == ".pdf" else figure_png(figure, dpi=200))
    return maps


def _rows_named(data: Dataset, faces: Sequence[str]) -> list[int]:
    names = np.array([data.name(row) for row in range(len(data) if faces else 0)])
    rows = []
    for face in faces:
        if face not in names:
            raise InputError(f"--face must name an image of the data, such as {data.name(0)!r}; got {face!r}")
        rows += np.flatnonzero(names == face).tolist()  # a photo may hold several faces
    if len(rows) > MAX_FACES:
        raise InputError(f"a figure holds up to {MAX_FACES} faces, and these are {len(rows):,}")
    return rows
