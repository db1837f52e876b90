"""What `gazeops data` shows and checks."""

from collections import Counter
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Table

from gazeops.errors import InputError
from gazeops.models.workers import cores, map_ahead, progress_bar
from gazeops.report.arrows import TILE, sample_sheet
from gazeops.train.data.dataset import SPLITS, Dataset
from gazeops.train.data.one_sided import refuse_shifted_yaw, yaw_notes
from gazeops.train.data.protocols import make_folds, usual_protocol

SAMPLES = 24
PEOPLE_SHOWN = 30
PROBLEMS_SHOWN = 10


def summarise(data: Dataset) -> dict[str, Any]:
    folds = make_folds(data, allow_shared_people=True)
    notes = [*data.notes, *{fold.note for fold in folds if fold.note}, *yaw_notes(data)]
    try:
        refuse_shifted_yaw(data)
        make_folds(data)
    except InputError as refusal:
        notes.append(f"Training will refuse this data. {refusal}")
    counts = {fold.name: {part: len(getattr(fold, part)) for part in SPLITS} for fold in folds}
    tested = np.concatenate([fold.test for fold in folds])
    degrees = np.degrees(data.angles.astype(np.float64)).round(2)
    return {
        "layout": data.layout,
        "count": len(data),
        "has_eyes": data.has_eyes,
        "camera_normalised": data.source.camera_normalised,
        "yaw_range_deg": [degrees[:, 0].min(), degrees[:, 0].max()],
        "pitch_range_deg": [degrees[:, 1].min(), degrees[:, 1].max()],
        "protocol": usual_protocol(data),
        "splits": counts.get("split", {}),
        "folds": counts,
        "people": dict(sorted(Counter(name for name in data.person.tolist() if name).items())),
        "subsets": {
            name: {"rule": rule, "count": int(mask.sum()), "test": int(mask[tested].sum())}
            for name, (rule, mask) in data.subsets.items()
        },
        "notes": notes,
    }


def print_summary(summary: dict[str, Any]) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    traits = ["with eyes" if summary["has_eyes"] else "without eyes"]
    traits += ["camera-normalised"] * summary["camera_normalised"]
    console.print(f"{summary['layout']}: {summary['count']:,} faces, {', '.join(traits)}", style="bold")
    ranges = (*summary["yaw_range_deg"], *summary["pitch_range_deg"])
    console.print("Yaw {:.1f}° to {:.1f}°, pitch {:.1f}° to {:.1f}°".format(*ranges))
    table = Table("fold", *SPLITS, title=f"Protocol: {summary['protocol']}", title_justify="left")
    for index, (name, parts) in enumerate(summary["folds"].items()):
        table.add_row(f"{index}: {name}", *(f"{parts[part]:,}" for part in SPLITS))
    console.print(table)
    for name, subset in summary["subsets"].items():
        console.print(
            f"Subset {name} ({subset['rule']}): {subset['count']:,} faces, {subset['test']:,} in test"
        )
    if people := [f"{name} ({faces:,})" for name, faces in summary["people"].items()]:
        more = ", ... (--json lists them all)" if len(people) > PEOPLE_SHOWN else ""
        console.print(f"People: {len(people):,}. {', '.join(people[:PEOPLE_SHOWN])}{more}")
    for note in summary["notes"]:
        console.print(f"Note: {note}", soft_wrap=True)


def sheet_of(data: Dataset) -> np.ndarray:
    """Faces from across the set's yaw and then its pitch, where a wrong sign or order is plain to see."""
    ranks = np.linspace(0.02, 0.98, SAMPLES // 2) * (len(data) - 1)
    chosen = np.argsort(data.angles, axis=0, kind="stable")[ranks.round().astype(int)].T.ravel()
    rows = list(dict.fromkeys(chosen.tolist()))
    captions = [f"yaw {yaw:+.0f}  pitch {pitch:+.0f} deg" for yaw, pitch in np.degrees(data.angles[rows])]
    return sample_sheet([data.cut(row, TILE).face for row in rows], data.angles[rows], captions=captions)


def check_images(data: Dataset) -> None:
    """Raises one error that lists the rows whose images cannot be used."""

    def problem(row: int) -> str | None:
        try:
            data.cut(row, 32, data.has_eyes)
        except InputError as error:
            return str(error)
        return None

    with progress_bar() as progress:
        results = map_ahead(problem, range(len(data)), ahead=8 * cores(), threads=cores())
        problems = list(filter(None, progress.track(results, len(data), description="Checking images")))
    if problems:
        heading = f"{len(problems):,} of {len(data):,} rows cannot be used, among them:"
        raise InputError("\n  ".join([heading, *problems[:PROBLEMS_SHOWN]]))


def unused_name(path: Path) -> Path:
    names = (path if n == 1 else path.with_stem(f"{path.stem}-{n}") for n in count(1))
    return next(name for name in names if not name.exists())
