"""The errors of a comparison's rows. Only the runs' tables are read: no model, and no data."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gazeops.errors import InputError
from gazeops.train.compare.entries import Entries, Entry, Runs, gather, seed_of, settings_of, training_of
from gazeops.train.compare.interval import paired_difference
from gazeops.train.finished import Finished
from gazeops.train.logs import read_history
from gazeops.train.metrics import ERROR


def compare_errors(runs: Runs, baseline: str | None = None, names: Sequence[str] = ()) -> dict[str, Any]:
    """The result of `compare`, without the models' costs. It writes nothing, and takes a moment."""
    return errors_of(gather(runs), baseline, names)


def errors_of(entries: Entries, baseline: str | None, names: Sequence[str]) -> dict[str, Any]:
    rows = entries.rows
    _rename(rows, names)
    base = next((entry for entry in rows if baseline in (None, entry.name)), None)
    if base is None:
        raise InputError(f"no row is called {baseline!r}; choose from {'; '.join(e.name for e in rows)}")
    first = base.runs[0]
    for entry in rows:
        for run in entry.runs:
            _refuse_other_faces(first, run)
    people, person_of, faces = np.unique(first.people, return_inverse=True, return_counts=True)
    seeds = {entry: [seed_of(run) for run in entry.runs] for entry in rows}
    tables = {e: np.array([np.bincount(person_of, run.errors_deg) / faces for run in e.runs]) for e in rows}

    def described(entry: Entry) -> dict[str, Any]:
        same_seeds = seeds[entry] == seeds[base] and None not in seeds[base]
        mean, margin = paired_difference(tables[entry], tables[base], faces, same_seeds)
        interval = None if margin is None else [mean - margin, mean + margin]
        return {
            "name": entry.name,
            "runs": [str(run.path) for run in entry.runs],
            "error_deg": _over_seeds([run.results[ERROR] for run in entry.runs]),
            "val_error_deg": _over_seeds([_validation_error(run) for run in entry.runs]),
            "subsets": {
                name: _over_seeds([run.results["subsets"].get(name, {}).get(ERROR) for run in entry.runs])
                for name in first.results["subsets"]
            },
            "people": {
                name: _over_seeds(x) for name, x in zip(people.tolist(), tables[entry].T, strict=True)
            },
            "difference_deg": None if entry is base else mean,
            "interval_deg": None if entry is base else interval,
            "paper_deg": entry.paper,
        }

    return {
        "format_version": 1,
        "title": entries.title,
        "baseline": base.name,
        "split": first.results["split"],
        "count": len(first.rows),
        "people": dict(zip(people.tolist(), faces.tolist(), strict=True)),
        "rows": [described(entry) for entry in rows],
        "notes": [*entries.notes, *_notes(rows, len(people))],
    }


def histories_of(run: Finished) -> list[list[dict[str, Any]]]:
    """One for each fold; none for an evaluation, or where the logs are gone."""
    try:
        return [read_history(place) for place in run.folds]
    except InputError:
        return []


def _rename(rows: list[Entry], names: Sequence[str]) -> None:
    now = "; ".join(entry.name for entry in rows)
    if names and len(names) != len(rows):
        raise InputError(f"give --name once for each of the {len(rows)} rows, in their order: {now}")
    for entry, name in zip(rows, names, strict=False):
        entry.name = name
    if len({entry.name for entry in rows}) < len(rows):
        raise InputError(f"two rows have one name; give --name once for each, in their order: {now}")


def _refuse_other_faces(first: Finished, run: Finished) -> None:
    if len(run.rows) != len(first.rows):
        cause = f"{len(first.rows):,} and {len(run.rows):,} faces"
    elif len(at := np.flatnonzero(first.images != run.images)):
        cause = f"only one has {min(first.images[at[0]], run.images[at[0]]).item()!r}"
    elif len(at := np.flatnonzero(np.abs(first.labels_deg - run.labels_deg).max(1) > 1e-3)):
        cause = f"they have other labels for {first.images[at[0]].item()!r}"
    elif len(at := np.flatnonzero(first.people != run.people)):
        cause = f"they name another person for {first.images[at[0]].item()!r}"
    else:
        return
    raise InputError(
        f"{first.path} and {run.path} were tested on different rows ({cause}), so they do not compare. "
        "Score both on the same data with `gazeops eval --out`, and compare those folders"
    )


def _over_seeds(values: Any) -> dict[str, Any] | None:
    if any(value is None for value in values):
        return None
    return {"mean": float(np.mean(values)), "sd": float(np.std(values, ddof=1)) if len(values) > 1 else None}


def _validation_error(run: Finished) -> float | None:
    """Of the epoch that was kept; for several folds, their mean."""
    folds = run.results.get("folds", {"": run.results}).values()
    errors = [
        next((record["val_error_deg"] for record in history if record["epoch"] == fold["kept_epoch"]), None)
        for fold, history in zip(folds, histories_of(run), strict=False)
    ]
    return float(np.mean(errors)) if errors and None not in errors else None  # type: ignore[arg-type]


def _notes(rows: list[Entry], people: int) -> list[str]:
    notes = []
    single = [entry.name for entry in rows if len(entry.runs) == 1]
    if len(rows) > 1 and people == 1:
        notes.append(
            "The faces are not of several named people, so the intervals hold for these faces alone."
        )
    if len(rows) > 1 and single:
        who = "Each row has" if len(single) == len(rows) else f"{'; '.join(single)}: only"
        notes.append(
            f"{who} one seed, so the intervals leave out how much training varies, and are too narrow."
        )
    for entry in rows:
        if keys := _unlike_settings(entry):
            notes.append(f"The runs of {entry.name} differ in more than their seeds: {', '.join(keys)}.")
    runs = [run for entry in rows for run in entry.runs]
    if len({(t.labels_digest, t.crops_digest) for run in runs if (t := training_of(run))}) > 1:
        notes.append("The runs were trained on different data.")
    everyones = [
        note for note in runs[0].results["notes"] if all(note in run.results["notes"] for run in runs)
    ]
    own = (
        f"{e.name}: {note}"
        for e in rows
        for run in e.runs
        for note in run.results["notes"]
        if note not in everyones
    )
    return [*notes, *everyones, *dict.fromkeys(own)]


def _unlike_settings(entry: Entry) -> list[str]:
    """As when a release changed a default between two seeds."""
    each = [settings_of(training) for run in entry.runs if (training := training_of(run))]
    return sorted({key for one in each for key in one if any(one[key] != other.get(key) for other in each)})
