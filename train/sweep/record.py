"""A sweep's sweep.json, and the rules that keep unlike runs out of one sweep."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gazeops.errors import InputError
from gazeops.models.files import write_atomically
from gazeops.train import folder
from gazeops.train.sweep.plan import Plan, Row
from gazeops.train.sweep.words import as_word

RECORD = "sweep.json"
VERSION = 1
# They say how a machine gets through a run, and not what is trained.
OF_THE_MACHINE = ("accumulate", "precision", "compile", "checkpoint_minutes", "keep_state")


def read_record(out: Path) -> Plan | None:
    """None if `out` holds no sweep."""
    path = out / RECORD
    if not path.is_file():
        return None
    try:
        stored = json.loads(path.read_bytes())
        version = int(stored["format_version"])
        plan = Plan.model_validate(stored) if version <= VERSION else None
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged") from None
    if plan is None:
        raise InputError(
            f"{path} has format {version}, and this release reads up to {VERSION}; upgrade gazeops"
        )
    if any(Path(row.folder).parts != (row.folder,) or row.folder in ("..", "/") for row in plan.rows):
        raise InputError(f"{path} is damaged: it names a folder outside the sweep")
    return plan


def write_record(out: Path, plan: Plan) -> Plan:
    """Adds the plan to what `out` holds, and returns the whole; or refuses it and changes nothing."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file; --out needs a folder")
    earlier = read_record(out)
    if earlier is None:
        for place in (out, *(job.out for job in plan.jobs(out))):
            if (place / folder.SETTINGS).exists():
                raise InputError(f"{place} holds a run that is not a sweep's; choose another --out")
    # A user's module is stored by its name.
    plan = Plan.model_validate(json.loads(json.dumps(_fields(plan), default=as_word)))
    if earlier is not None:
        plan = _joined(earlier, plan, out)
    out.mkdir(parents=True, exist_ok=True)
    write_atomically(
        out / RECORD, json.dumps({"format_version": VERSION, **_fields(plan)}, indent=2).encode()
    )
    return plan


def _fields(plan: Plan) -> dict[str, Any]:
    return dict(plan) | {"rows": [dict(row) for row in plan.rows]}


def _joined(earlier: Plan, plan: Plan, out: Path) -> Plan:
    """Rows that have saved nothing yet may be replaced or dropped; the others stay, with their seeds."""
    begun = {row.folder: seeds for row in earlier.rows if (seeds := _begun_seeds(row, out))}
    if begun:
        _refuse_change(out, _essence(earlier.common, earlier), _essence(plan.common, plan))
        plan = plan.model_copy(update={"run_format": earlier.run_format})
    new = {row.folder: row for row in plan.rows}
    rows = []
    for old in earlier.rows:
        row = new.pop(old.folder, None)
        if row and old.folder in begun:
            _refuse_change(out / row.folder, _essence(old.settings, earlier), _essence(row.settings, plan))
        if row or old.folder in begun:
            seeds = sorted({*begun.get(old.folder, []), *(row.seeds if row else [])})
            rows.append((row or old).model_copy(update={"seeds": seeds}))
    return plan.model_copy(update={"rows": [*rows, *new.values()], "labels": earlier.labels | plan.labels})


def _begun_seeds(row: Row, out: Path) -> list[int]:
    return [s for s in row.seeds if any(any(row.place(out, s).glob(name)) for name in folder.OUTPUTS)]


def _essence(settings: Mapping[str, Any], plan: Plan) -> dict[str, Any]:
    """What decides the results. Data is known by its labels, so it may move."""
    essence = {key: value for key, value in settings.items() if key not in OF_THE_MACHINE}
    return essence | ({"data": plan.labels.get(settings["data"])} if "data" in settings else {})


def _refuse_change(place: Path, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    for key in (*before, *now):
        if before.get(key) != now.get(key):
            old, new = (f"{key}={as_word(s[key])}" if key in s else f"no {key} given" for s in (before, now))
            change = "other labels than these" if key == "data" else f"{old}, and this command has {new}"
            raise InputError(
                f"the runs in {place} have {change}. They would not compare; choose another --out"
            )
