"""`compare`: the whole comparison, and its files."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gazeops.devices import choose_device
from gazeops.errors import InputError
from gazeops.models.files import write_atomically
from gazeops.models.maps import LEFT_EYE, Pixel, check_pixel
from gazeops.report.comparison import comparison_csv, comparison_latex, comparison_table, method, people_table
from gazeops.report.page import Section, figure_pdf, figure_png, render_page
from gazeops.select.machine import hardware
from gazeops.train.compare.costs import Networks, costs_of, model_of
from gazeops.train.compare.entries import Runs, gather
from gazeops.train.compare.errors import errors_of
from gazeops.train.compare.figures import FILES, figures_of

PAGE, NUMBERS = "comparison.html", "comparison.json"
FIGURES = [f"{name}.{kind}" for name in FILES for kind in ("pdf", "png")]
MAX_ROWS = 40


def compare(
    runs: Runs,
    out: str | Path,
    baseline: str | None = None,
    names: Sequence[str] = (),
    model: Networks = None,
    data: str | Path | None = None,
    face: str | None = None,
    pixel: Pixel = LEFT_EYE,
    device: str | None = None,
) -> dict[str, Any]:
    """What `gazeops compare` does; returns the contents of `out`/comparison.json.

    `runs` are folders of runs, sweeps or evaluations; or, by each row's name, the folders of its seeds.
    `model` gives the code of your own models, for their costs and maps: one, a list, or by each row's name.
    """
    out, chosen = Path(out), choose_device(device)
    check_pixel(pixel)
    _refuse_others_files(out)
    entries = gather(runs)
    comparison = errors_of(entries, baseline, names)
    rows = entries.rows
    if len(rows) > MAX_ROWS:
        rows = []
        comparison["notes"].append(f"With over {MAX_ROWS} rows there are no costs and no figures.")
    models = {}
    for entry in rows:
        try:
            models[entry.name] = model_of(entry, model, chosen)
        except InputError as error:
            comparison["notes"].append(f"{entry.name} has no costs and no maps: {error}")

    files: dict[str, bytes] = {}
    pictures = []
    for shown in figures_of(rows, comparison, models, data, face, pixel) if rows else ():
        png = figure_png(shown.figure, dpi=200)
        files |= {f"{shown.file}.png": png, f"{shown.file}.pdf": figure_pdf(shown.figure)}
        pictures.append(Section(shown.title, shown.text, image=png))
    costs = costs_of(models, chosen)
    comparison["hardware"] = hardware(chosen)
    for row in comparison["rows"]:
        row |= costs.get(row["name"], dict.fromkeys(("parameters", "flops", "latency_ms")))

    sections = [
        Section("Results", table=comparison_table(comparison)),
        Section("How to read them", "\n".join([*method(comparison), *comparison["notes"]])),
        *pictures,
        *([Section("By person", table=people_table(comparison))] if len(comparison["people"]) > 1 else []),
    ]
    texts = {
        NUMBERS: json.dumps(comparison, indent=2),  # first, since it marks the folder as a comparison's
        "table.tex": comparison_latex(comparison),
        PAGE: render_page(comparison["title"] or "Comparison", sections),
    }
    files = {name: text.encode(errors="replace") for name, text in texts.items()} | files
    out.mkdir(parents=True, exist_ok=True)
    for name, content in (files | {"table.csv": comparison_csv(comparison)}).items():
        write_atomically(out / name, content)
    for name in set(FIGURES) - set(files):  # or an earlier comparison's would pass for this one's
        (out / name).unlink(missing_ok=True)
    return comparison


def _refuse_others_files(out: Path) -> None:
    """An earlier comparison is replaced. A table.tex or curves.pdf of the user's own is not."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file; --out needs a folder")
    if not (out / NUMBERS).exists():
        for name in (PAGE, "table.csv", "table.tex", *FIGURES):
            if (out / name).exists():
                raise InputError(f"{out / name} would be overwritten; choose another --out")
