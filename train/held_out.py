"""Chooses the rows that may be scored: those whose picture and person the model has not trained on."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gazeops.errors import InputError
from gazeops.train import folder
from gazeops.train.data import Dataset, Fold, make_folds
from gazeops.train.data.dataset import SPLITS
from gazeops.train.seen import ROLES, Runs, Seen, runs_behind, trained_rows
from gazeops.train.settings import Settings

BY_PERSON = "leave-one-person-out"
NO_RECORD = "does not record what it was trained on, so its training rows cannot be told from others."


class Chosen(NamedTuple):
    split: str
    rows: np.ndarray
    notes: list[str]


def find_fold(folds: list[Fold], wanted: str) -> int:
    """A fold's place, from its number (the first is 0) or its name."""
    if wanted.isdecimal() and int(wanted) < len(folds):
        return int(wanted)
    names = [fold.name for fold in folds]
    if wanted in names:
        return names.index(wanted)
    raise InputError(
        f"there is no fold {wanted}; this data has 0 to {len(folds) - 1} ({', '.join(names[:20])})"
    )


def without_leaks(
    fold: Fold, data: Dataset, pictures: np.ndarray, earlier: Runs, settings: Settings
) -> tuple[Fold, list[str]]:
    """The fold without the validation and test rows that it, or the runs before it, train on; and notes."""
    run, by_person = Seen.of(data, pictures, fold), not fold.shares_people
    trained = trained_rows([*earlier, run], data, pictures, by_person)
    notes = [f"The starting checkpoint {NO_RECORD}"] * (None in earlier)
    parts = {}
    for split in ("val", "test"):
        rows = getattr(fold, split)
        leaks, cause = trained[rows], "show a picture or a person that training also has"
        if split == "val" and settings.keep != "last":
            leaks = leaks | run.rows_of(data, pictures, "test", by_person)[rows]
            cause = "show a picture or a person that training or the test also has"
        if leaks.any():
            cause += " (counting the starting checkpoint's)" * any(earlier)
            outcome = "They count, as asked." if settings.allow_shared_people else "They are left out."
            notes.append(f"{leaks.sum():,} of {len(rows):,} {split} rows {cause}. {outcome}")
        parts[split] = rows if settings.allow_shared_people else rows[~leaks]
        is_the_result = split == "test" or not len(fold.test)
        if is_the_result and len(rows) and not len(parts[split]):
            raise InputError(
                f"{data.where(rows[0])}: this and all other {split} rows {cause}, so their error would be "
                "too good. Hold out other rows, or pass --set allow_shared_people=true."
            )
    return replace(fold, val=parts["val"], test=parts["test"]), notes


def rows_to_score(
    origin: Mapping[str, Any],
    run_folder: Path | None,
    data: Dataset,
    pictures: np.ndarray,
    split: str,
    fold: str | int | None,
    include_trained: bool,
) -> Chosen:
    """The rows of `gazeops eval`."""
    runs = runs_behind(origin, data, pictures)
    own = runs[-1] if runs[-1] and runs[-1].had(pictures, *ROLES).any() else None
    asked = include_trained or split in ("train", "all")
    split, rows, notes = _candidates(origin, own, data, pictures, split, fold)
    run_chose = split == "all" or (split == "test" and fold is None and origin.get("protocol") == BY_PERSON)
    if run_chose and not asked and runs[-1] is None and "data_digest" in origin and not data.public:
        split, rows, notes = _held_out_by_format_1(origin, run_folder, data, Chosen(split, rows, notes))
    if "changed_since" in origin:
        notes.append(f"The model has changed since it was loaded, and {NO_RECORD}")
    elif None in runs:
        notes.append(f"The {'checkpoint that the model started from' if runs[-1] else 'model'} {NO_RECORD}")
    trained = trained_rows(runs, data, pictures, by_person=not (own and own.shares_people))[rows]
    if own and own.shares_people and not data.names_tracks:
        notes.append("The model's run did not keep people apart, so these rows may show its training people.")
    if own and own.shares_pictures and not asked:
        trained &= ~own.had(pictures[rows], "val", "test")
    if not (own or data.public) and any(
        run and run.named(data, "train")[rows[~trained]].any() for run in runs
    ):
        notes.append(
            "Some people here have the numbers of people that the model was trained on. The two sets share "
            "no picture, so they count as other people."
        )
    if trained.any():
        leak = f"{trained.sum():,} of {len(rows):,} rows show a picture or a person of the model's training"
        if trained.all() and not asked:
            raise InputError(
                f"{leak}, so their error would be too good. To count them, pass --include-trained."
            )
        notes.append(f"{leak}. {'They count, as asked.' if asked else 'They are left out.'}")
        split = "test" if split == "all" and not asked else split
    return Chosen(split, rows if asked else rows[~trained], notes)


def _candidates(
    origin: Mapping[str, Any],
    own: Seen | None,
    data: Dataset,
    pictures: np.ndarray,
    split: str,
    fold: str | int | None,
) -> Chosen:
    """`own` is the model's run, if that used pictures of this data."""
    scorable = ~data.train_only
    if split == "all":
        return Chosen(split, np.flatnonzero(scorable), [])
    protocol = origin.get("protocol") if own else None
    given = np.isin(data.split, SPLITS).all() and protocol in (None, "split")
    notes = []
    if fold is None and own and not given:
        # Splitting the data again would move people about once rows are added, so each keeps its role.
        wanted = own.had(pictures, split) & (scorable | (split == "train"))
        if split == "test":
            new = ~own.had(pictures, *ROLES) & ~own.rows_of(data, pictures, "val", not own.shares_people)
            wanted |= new & scorable
            notes += [f"{new.sum():,} rows are new since training."] * bool(new.any())
        rows = np.flatnonzero(wanted)
    elif fold is None and split == "test" and not given:
        return Chosen("all", np.flatnonzero(scorable), ["The data has no test split, so every row counts."])
    else:
        folds = make_folds(data, protocol, allow_shared_people=True)
        if fold is None and len(folds) > 1:
            raise InputError(f"this data has {len(folds)} folds; choose one with --fold, or pass --split all")
        index = find_fold(folds, str(fold or 0))
        rows = getattr(folds[index], split)
        notes += [f"Fold {index} ({folds[index].name})."] * (len(folds) > 1)
    if not len(rows):
        raise InputError(
            f"{data.path or data.layout} has no {split} rows"
            + " that the model was not trained on" * bool(own and not given and split != "train")
            + "; choose another --split, or all"
        )
    return Chosen(split, rows, notes)


def _held_out_by_format_1(
    origin: Mapping[str, Any], run_folder: Path | None, data: Dataset, everything: Chosen
) -> Chosen:
    """A model of format 1 knows its table only while no label changes. This may be that table, corrected."""
    if run_folder and (predictions := folder.read_predictions(run_folder)):
        tested = {line["image"] for line in predictions}
        rows = np.flatnonzero([data.name(row) in tested for row in range(len(data))])
        return (
            Chosen("test", rows, ["These are the images that the run tested."]) if len(rows) else everything
        )
    protocol = origin["protocol"] if origin["protocol"] == BY_PERSON else None
    folds = make_folds(data, protocol if len(np.unique(data.person)) > 1 else None, allow_shared_people=True)
    note = "These are the rows that training on this table holds out; --split all counts every row."
    rows = folds[min(origin["fold"], len(folds) - 1)].test
    return Chosen("test", rows, [note]) if len(rows) else everything
