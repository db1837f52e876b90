"""A sweep's runs, one after another in this process."""

import gc
import os
import time
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gazeops.devices import choose_device
from gazeops.errors import InputError
from gazeops.models.options import OPTIONS
from gazeops.report.page import printable
from gazeops.report.results import headline
from gazeops.train import folder
from gazeops.train.finished import read_finished
from gazeops.train.run import train_with
from gazeops.train.sweep.plan import Job, Plan, make_plan
from gazeops.train.sweep.record import read_record, write_record
from gazeops.train.sweep.tables import SweepTable, TableRow, read_table
from gazeops.train.sweep.words import train_command
from gazeops.train.world import World

type Rows = str | Path | Mapping[str, Mapping[str, Any]] | None
type Vary = Mapping[str, Sequence[Any]] | None


class Outcome(NamedTuple):
    row: str
    seed: int
    out: Path
    results: dict[str, Any] | None  # as in results.json; None if the run failed
    error: str | None
    seconds: float  # 0 if it was finished already


def sweep(
    out: str | Path,
    rows: Rows = None,
    vary: Vary = None,
    seeds: int | None = None,
    recipe: str | Path | None = None,
    resume: bool = False,
    device: str | None = None,
    quiet: bool = False,
    **settings: Any,
) -> list[Outcome]:
    """What `gazeops sweep` does. A run that fails gives an outcome with its `error`, and the others go on.

    `rows` is a built-in sweep, a sweep file, or each row's settings by its name. Each row is crossed with all
    combinations of `vary`, such as `{"lr": [1e-4, 1e-3]}`, and runs on `seeds` seeds (default 3).
    The rest is as for `train`.
    """
    return run_jobs(settle(Path(out), rows, vary, seeds, recipe, resume, settings), device, quiet)


def sweep_commands(
    out: str | Path,
    rows: Rows = None,
    vary: Vary = None,
    seeds: int | None = None,
    recipe: str | Path | None = None,
    resume: bool = False,
    device: str | None = None,
    **settings: Any,
) -> list[str]:
    """What `gazeops sweep --list` prints: a `train` command for each run that is not finished.

    Nothing trains, but the sweep is recorded in `out`, so that `compare` knows its rows.
    """
    return commands_of(settle(Path(out), rows, vary, seeds, recipe, resume, settings), device)


def commands_of(jobs: list[Job], device: str | None) -> list[str]:
    return [train_command(job.out, job.given, device) for job in jobs if _results_of(job) is None]


def run_jobs(jobs: list[Job], device: str | None, quiet: bool) -> list[Outcome]:
    say = World(choose_device(device), quiet=quiet).say
    outcomes = []
    for number, job in enumerate(jobs, 1):
        say(f"[{number}/{len(jobs)}] {printable(job.row)}, seed {job.seed}")
        outcomes.append(outcome := _run(job, device, quiet))
        if outcome.results is None:
            say(f"Failed: {outcome.error}")
        else:
            took = (
                f"The run took {outcome.seconds:,.1f} s." if outcome.seconds else "It was finished already."
            )
            say(f"{headline(outcome.results)} {took}")
    return outcomes


def settle(
    out: Path,
    rows: Rows,
    vary: Vary,
    seeds: int | None,
    recipe: str | Path | None,
    resume: bool,
    settings: Mapping[str, Any],
) -> list[Job]:
    """Checks every row, and records the sweep in `out`."""
    if "LOCAL_RANK" in os.environ and os.environ["WORLD_SIZE"] != "1":
        raise InputError("a sweep runs in one process; put torchrun before each of the commands from --list")
    if resume and not (rows or vary or recipe) and (earlier := read_record(out)):
        plan = _plan_again(earlier, seeds, settings)
    elif isinstance(rows, Mapping):
        named = [TableRow(name=name, settings=dict(own)) for name, own in rows.items()]
        plan = make_plan(SweepTable(rows=named or [TableRow()]), vary or {}, seeds, recipe, settings)
    else:
        plan = make_plan(read_table(rows) if rows else SweepTable(), vary or {}, seeds, recipe, settings)
    plan.run_format = write_record(out, plan).run_format
    return list(plan.jobs(out))


def _plan_again(earlier: Plan, seeds: int | None, settings: Mapping[str, Any]) -> Plan:
    for stored in (earlier.common, *(row.settings for row in earlier.rows)):
        given_again = stored is earlier.common and "model" in settings
        if "model" in stored and stored["model"] not in OPTIONS and not given_again:
            raise InputError(
                f"this sweep trains {stored['model']}, and no code that a file names is imported; "
                "give the sweep's first command again"
            )
    used = sorted({seed for row in earlier.rows for seed in row.seeds})
    rows = [TableRow(name=row.name, paper=row.paper, settings=row.settings) for row in earlier.rows]
    table = SweepTable(title=earlier.title, rows=rows, settings=earlier.common | {"seed": used[0]})
    return make_plan(table, {}, seeds or used[-1] - used[0] + 1, None, settings)


def _results_of(job: Job) -> dict[str, Any] | None:
    try:
        results, earlier = read_finished(job.out).results, folder.find_earlier(job.out, True, job.given)
        if earlier is None:
            return None
        folder.resumed_config(earlier.settings, job.given)
    except InputError:  # resuming finishes the run, repairs it, or says that it is another run
        return None
    if not earlier.settings["keep_state"]:  # a kill may have come just before the run deleted it
        for state in job.out.rglob(folder.STATE):
            state.unlink()
    return results


def _run(job: Job, device: str | None, quiet: bool) -> Outcome:
    results, error, seconds = _results_of(job), None, 0.0
    if results is None:
        began = time.perf_counter()
        try:
            results = train_with(job.out, job.given, True, device, quiet)
        except (InputError, OSError) as failure:
            error = str(failure)
        except Exception as failure:  # a fault in a user's model, or in this package
            error = f"{type(failure).__name__}: {failure}"
            traceback.print_exc()
        seconds = time.perf_counter() - began
        gc.collect()  # the next run needs this one's memory
    return Outcome(job.row, job.seed, job.out, results, error, seconds)
