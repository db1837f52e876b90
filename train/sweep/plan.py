"""Which runs a sweep has. Every row is checked here, before the first one trains."""

import functools
import hashlib
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, Field

from gazeops.errors import InputError
from gazeops.train import folder
from gazeops.train.data import open_dataset
from gazeops.train.recipes import read_recipe
from gazeops.train.seen import labels_digest
from gazeops.train.settings import Config, with_absolute_paths
from gazeops.train.sweep.tables import SweepTable, TableRow
from gazeops.train.sweep.words import as_word

MAX_RUNS = 10_000
SEEDS = 3


class Row(BaseModel):
    name: str
    folder: str
    settings: dict[str, Any]  # only those that set it apart
    seeds: list[int] = Field(min_length=1)
    paper: dict[str, float]

    def place(self, out: Path, seed: int) -> Path:
        return out / self.folder / f"seed-{seed}"


class Job(NamedTuple):
    row: str
    seed: int
    out: Path
    given: dict[str, Any]


class Plan(BaseModel):
    title: str
    common: dict[str, Any]
    rows: list[Row] = Field(min_length=1)
    labels: dict[str, str]  # a digest for each data path
    run_format: int = 3  # of its first run, whose defaults all must share; 3 where a record does not say

    def jobs(self, out: Path) -> Iterator[Job]:
        """Seed by seed, so that a sweep that is cut short has begun every row."""
        defaults = {"keep_state": False} | folder.added_since(self.run_format)
        for seed in sorted({seed for row in self.rows for seed in row.seeds}):
            for row in self.rows:
                if seed in row.seeds:
                    given = defaults | self.common | row.settings | {"seed": seed}
                    yield Job(row.name, seed, row.place(out, seed), given)


def make_plan(
    table: SweepTable,
    vary: Mapping[str, Sequence[Any]],
    seeds: int | None,
    recipe: str | Path | None,
    flags: Mapping[str, Any],
) -> Plan:
    """Each source overrides the one before: the recipe, the table's settings, the flags, a row's own."""
    count = SEEDS if seeds is None else seeds
    in_rows = {key for row in table.rows for key in row.settings}
    _check_keys(vary, in_rows, flags)
    if any("model" not in row.settings for row in table.rows):
        in_rows.discard("model")  # --model is for those rows, since a file cannot name a user's own
    kept = _rows_with({key: value for key, value in flags.items() if key in in_rows}, table.rows)
    runs = len(kept) * math.prod(map(len, vary.values())) * count
    if not 1 <= runs <= MAX_RUNS:
        raise InputError(f"a sweep has from 1 to {MAX_RUNS:,} runs, and this one would have {runs:,}")

    opened = functools.cache(open_dataset)
    given = table.settings | {key: value for key, value in flags.items() if key not in in_rows}
    data = opened(str(given["data"])) if "data" in given else None
    family = data.family if data and data.public else ""
    recipe = recipe or table.recipes.get(family)
    common = with_absolute_paths((read_recipe(recipe) if recipe else {}) | given)
    first = common.pop("seed", 0)
    rows, labels = [], {}
    for row, values in itertools.product(kept, itertools.product(*vary.values())):
        varied = dict(zip(vary, values, strict=True))
        name = ", ".join(filter(None, [row.name or _spelt(row.settings), _spelt(varied)])) or "defaults"
        own = with_absolute_paths(row.settings | varied)
        whole = common | own | {"seed": first}
        _check_row(name, whole)
        if whole["data"] not in labels:
            shared = data if data and "data" not in own else opened(whole["data"])
            labels[whole["data"]] = labels_digest(shared)
        paper = {family: row.paper[family]} if family in row.paper else row.paper
        all_seeds = list(range(int(first), int(first) + count))
        rows.append(Row(name=name, folder=_folder_for(name), settings=own, seeds=all_seeds, paper=paper))
    _refuse_twins(rows)
    return Plan(title=table.title, common=common, rows=rows, labels=labels, run_format=folder.VERSION)


def _check_keys(vary: Mapping[str, Sequence[Any]], in_rows: set[str], flags: Mapping[str, Any]) -> None:
    if "seed" in vary or "seed" in in_rows:
        raise InputError(
            "every row runs on the same seeds: give their number with --seeds, the first with --seed"
        )
    for key, values in vary.items():
        if isinstance(values, str) or not isinstance(values, Sequence):
            raise InputError(f"vary needs a list of values for {key}; got {values!r}")
        if key in in_rows:
            raise InputError(f"the sweep's rows set {key}, so --vary cannot")
        if key in flags:
            raise InputError(f"{key} is both varied and given one value; keep one of the two")


def _rows_with(wanted: Mapping[str, Any], rows: list[TableRow]) -> list[TableRow]:
    """A flag for a key that the rows set chooses among them. Overriding it would make their names wrong."""
    for key, value in wanted.items():
        offered = [row.settings[key] for row in rows if key in row.settings]
        rows = [row for row in rows if key in row.settings and row.settings[key] == value]
        if not rows:
            choices = ", ".join(dict.fromkeys(map(as_word, offered)))
            raise InputError(
                f"no row of the sweep has {key}={as_word(value)}; its rows have {choices or 'none'}"
            )
    return rows


def _check_row(name: str, given: Mapping[str, Any]) -> None:
    if "data" not in given:
        raise InputError("say what to train on, with --data PATH or --data generated")
    try:
        if "model" in given or "init" not in given:  # or else the checkpoint says which model it is
            Config.of(given)
    except InputError as error:
        raise InputError(f"row {name!r}: {error}") from None


def _spelt(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={as_word(value)}" for key, value in settings.items())


def _folder_for(name: str) -> str:
    safe = re.sub(r"[^\w.=+-]+", "_", name.replace(" + ", "+")).strip("._-")
    if safe and len(safe.encode()) <= 100:
        return safe
    return f"{safe[:24]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def _refuse_twins(rows: Iterable[Row]) -> None:
    names: dict[str, str] = {}
    for row in rows:
        key = row.folder.casefold()  # as some file systems do
        if key in names:
            raise InputError(
                f"the rows {names[key]!r} and {row.name!r} would share a folder; drop one, or name them apart"
            )
        names[key] = row.name
