"""Folders -> the rows of a comparison, each with its seeds' runs."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors

from gazeops.errors import InputError
from gazeops.models.checkpoint import MODEL_FILE
from gazeops.models.options import OWN
from gazeops.train import folder
from gazeops.train.finished import Finished, read_finished
from gazeops.train.outputs import run_name
from gazeops.train.sweep.plan import Plan
from gazeops.train.sweep.record import OF_THE_MACHINE, read_record

type Folders = str | Path | Sequence[str | Path]
type Runs = Folders | Mapping[str, Folders]


@dataclass(eq=False)
class Entry:
    name: str
    runs: list[Finished]
    paper: dict[str, float] = field(default_factory=dict)
    model: str | None = None  # as a sweep was given it


@dataclass
class Entries:
    rows: list[Entry] = field(default_factory=list)
    title: str = ""
    notes: list[str] = field(default_factory=list)


def gather(runs: Runs) -> Entries:
    """A sweep gives its rows. Other runs that differ only in their seed become one row."""
    found = Entries()
    if isinstance(runs, Mapping):
        found.rows = [Entry(name, list(map(read_finished, _paths(own)))) for name, own in runs.items()]
    else:
        loose: list[tuple[Any, list[Any], Entry]] = []  # what the runs share, their seeds, their row
        paths = _paths(runs)
        for path in paths:
            if plan := read_record(path):
                _add_sweep(found, plan, path, f"{run_name(path)}: " * (sum(map(_is_sweep, paths)) > 1))
                found.title = plan.title if len(paths) == 1 else ""
                continue
            for run in map(read_finished, _runs_in(path)):
                kind, seed = _kind_and_seed(run)
                group = next((g for g in loose if g[0] == kind and seed not in g[1]), None)
                if group is None:
                    loose.append(group := (kind, [], Entry("", [])))
                    found.rows.append(group[2])
                group[1].append(seed)
                group[2].runs.append(run)
        _name([entry for _, _, entry in loose])
    _refuse_repeats(found)
    for entry in found.rows:
        entry.runs.sort(key=lambda run: seed_of(run) or 0)
    return found


def training_of(run: Finished) -> folder.Earlier | None:
    """How the run, or an evaluation's checkpoint, was trained, if that is on record."""
    place = checkpoint_of(run)
    if place is None:
        return None
    place = place if place.is_dir() else place.parent
    try:
        return folder.find_earlier(place.parent if place.name.startswith("fold-") else place, True, {})
    except InputError:
        return None


def settings_of(training: folder.Earlier) -> dict[str, Any]:
    """Those that the seeds of one row have in common."""
    left_out = ("seed", "data", *OF_THE_MACHINE)
    return {key: value for key, value in training.settings.items() if key not in left_out}


def seed_of(run: Finished) -> int | None:
    training = training_of(run)
    return training.settings["seed"] if training else None


def checkpoint_of(run: Finished) -> Path | None:
    """Of several folds, the first one's."""
    if "evaluated" in run.results:
        return Path(path) if (path := run.results["evaluated"]["checkpoint"]) else None
    return run.folds[0]


def _paths(folders: Folders) -> list[Path]:
    paths = [Path(folders)] if isinstance(folders, str | Path) else list(map(Path, folders))
    if not paths:
        raise InputError("there is nothing to compare; name the folders of runs or sweeps")
    return paths


def _is_sweep(path: Path) -> bool:
    return read_record(path) is not None


def _runs_in(path: Path) -> list[Path]:
    """A run, or the runs in the folder of one of a sweep's rows."""
    return sorted(path.glob("seed-*/")) or [path]


def _add_sweep(found: Entries, plan: Plan, out: Path, prefix: str) -> None:
    before = len(found.rows)
    for row in plan.rows:
        places = {seed: row.place(out, seed) for seed in row.seeds}
        lacking = [str(seed) for seed, place in places.items() if not (place / folder.RESULTS).exists()]
        runs = [read_finished(place) for seed, place in places.items() if str(seed) not in lacking]
        if runs:
            found.rows.append(
                Entry(prefix + row.name, runs, row.paper, (plan.common | row.settings).get("model"))
            )
        if lacking:
            seeds = f"seed{'s' * (len(lacking) > 1)} {', '.join(lacking)}"
            found.notes.append(f"{prefix}{row.name} lacks {seeds}: failed, or not finished yet.")
    if len(found.rows) == before:
        raise InputError(f"no run of the sweep in {out} is finished")


def _kind_and_seed(run: Finished) -> tuple[Any, Any]:
    training = training_of(run)
    if training is None:
        return run.path, None
    settings = settings_of(training)
    # A user's modules of one class have one name, whatever they were built with.
    shapes = _shapes_in(checkpoint_of(run)) if settings["model"].startswith(OWN) else None
    return (settings, training.labels_digest, training.crops_digest, shapes), training.settings["seed"]


def _shapes_in(place: Path | None) -> Any:
    assert place is not None
    try:
        with safetensors.safe_open(place / MODEL_FILE if place.is_dir() else place, "pt") as file:
            return {key: file.get_slice(key).get_shape() for key in list(file.keys())}
    except (OSError, safetensors.SafetensorError):
        return place


def _name(entries: list[Entry]) -> None:
    """After their folders: `wide` for wide-s0 and wide-s1. Whole paths if two would be alike."""
    for name_of in (run_name, str):
        for entry in entries:
            names = [name_of(run.path) for run in entry.runs]
            stem, *others = {re.sub(r"([-_./ ]+(seed|s)?[-_=]?)?\d+$", "", name) for name in names}
            entry.name = stem if stem and not others and len(names) > 1 else ", ".join(names)
        if len({entry.name for entry in entries}) == len(entries):
            return
    for entry in entries:
        entry.name = ", ".join(str(run.path) for run in entry.runs)


def _refuse_repeats(found: Entries) -> None:
    if not found.rows:
        raise InputError("there is nothing to compare; name the folders of runs or sweeps")
    seen = set()
    for run in (run for entry in found.rows for run in entry.runs):
        if run.path.resolve() in seen:
            raise InputError(f"{run.path} is given twice")
        seen.add(run.path.resolve())
