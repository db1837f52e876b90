"""Tries each kernel's launch settings on a device, keeps the fastest right ones, and runs the trials anew.

Kernels run in a second process, which is started again if one of them kills it.
"""

import json
import multiprocessing
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from gazeops.errors import InputError
from gazeops.select import choice, launches, machine, trial
from gazeops.select.calls import Call
from gazeops.select.records import Records, Verdict, digest, write_json

if TYPE_CHECKING:
    from gazeops.ops.base import Op

type Job = tuple["Op", Call]

_NOISE = 1.02  # a later candidate must win by this much


class Contest(NamedTuple):
    """The candidates of one launch. Their times are those of the whole call."""

    launch: str
    verdicts: dict[str, Verdict]

    @property
    def winner(self) -> str | None:
        best, best_ms = None, float("inf")
        for name, verdict in self.verdicts.items():
            if verdict.kernel_ms is not None and verdict.kernel_ms * _NOISE < best_ms:
                best, best_ms = name, verdict.kernel_ms
        return best

    def __str__(self) -> str:
        results = (
            f"{name} {f'{v.kernel_ms:.3g} ms' if v.kernel_ms else v.outcome}"
            for name, v in self.verdicts.items()
        )
        return f"{self.launch}: keeping {self.winner or 'none'} of {', '.join(results)}"


def tune(jobs: Sequence[Job], device: torch.device) -> Iterator[Contest | Verdict]:
    """Yields each launch's contest, then each call's verdict. The first call to use a launch decides it."""
    here, won = machine.machine_of(device), dict[str, str]()
    here.folder.mkdir(parents=True, exist_ok=True)  # fail before the work, not after it
    with tempfile.TemporaryDirectory(dir=here.folder.parent) as scratch, _Worker() as worker:
        attempts = Records(Path(scratch))
        for op, call in jobs:
            for contest in worker.run(attempts, _search, op, call, device, attempts, here.launches, won):
                if contest.winner:
                    won[contest.launch] = contest.winner
                yield contest
        here.start_afresh(here.launches | won)
        choice.forget()
        worker.run(attempts, choice.forget)
        for op, call in jobs:
            yield worker.run(here.records, _judge, op, call, device)


class _Worker:
    def __init__(self) -> None:
        self.pool: ProcessPoolExecutor | None = None

    def __enter__(self) -> "_Worker":
        return self

    def __exit__(self, *_: object) -> None:
        if self.pool:
            self.pool.shutdown(cancel_futures=True)
        self.pool = None

    def run(self, records: Records, function: Callable[..., Any], *arguments: Any) -> Any:
        """Each crash leaves a trace in `records`, by which the next try skips its cause."""
        while True:
            context, notes = multiprocessing.get_context("spawn"), records.count_notes()
            self.pool = self.pool or ProcessPoolExecutor(1, context, _start, (torch.get_num_threads(),))
            try:
                return self.pool.submit(function, *arguments).result()
            except trial.DeviceLost:
                self.__exit__()
            except BrokenProcessPool:
                self.__exit__()
                if records.count_notes() == notes:
                    raise InputError("the tuning process died outside a kernel; is memory short?") from None


def _start(threads: int) -> None:
    torch.set_num_threads(threads)
    warnings.filterwarnings("ignore", "gazeops")  # the verdicts say it all


def _allow_tf32(call: Call) -> None:
    torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = call.tf32


def _judge(op: "Op", call: Call, device: torch.device) -> Verdict | None:
    _allow_tf32(call)
    verdict = choice.decide(op, call, device, borrow=False)
    return verdict and verdict._replace(call=call)


def _search(
    op: "Op",
    call: Call,
    device: torch.device,
    attempts: Records,
    earlier: dict[str, str],
    won: dict[str, str],
) -> list[Contest]:
    """Vary one launch at a time, with the others at their best so far."""
    _allow_tf32(call)
    won = dict(won)

    # The launches that the call makes are kept on disk, because the attempt that shows them may crash.
    def listing(settings: dict[str, str]) -> Path:
        return attempts.folder / f"{digest((call, settings))}.launches"

    def offered(settings: dict[str, str]) -> dict[str, Sequence[str]]:
        return json.loads(listing(settings).read_bytes()) if listing(settings).exists() else {}

    def attempt(settings: dict[str, str]) -> Verdict:
        seen = offered(settings)

        def choose(launch: str, names: Sequence[str]) -> str:
            if launch not in seen:
                seen[launch] = names
                write_json(listing(settings), seen)
            wanted = settings.get(launch) or earlier.get(launch, "")
            return wanted if wanted in names else names[0]

        def check_and_time(note: trial.Note) -> Verdict:
            checked = trial.check(op, call, device, note)
            return trial.time_alone(op, call, device, note) if checked.allows_kernel else checked

        def run(note: trial.Note) -> Verdict:
            with launches.choosing(choose):
                return trial.apart(lambda: check_and_time(note), device)

        verdict = choice.remembered(attempts, (call, settings), call, device, run)
        assert verdict
        return verdict

    attempt(won)  # shows which launches the call makes
    contests: dict[str, Contest] = {}
    # One launch's wrong setting spoils every candidate of the others, so those get a second turn.
    for _ in range(2):
        tried: set[str] = set()
        # Which launches are made can depend on what has won so far.
        while untried := [
            x for x, names in offered(won).items() if len(names) > 1 and x not in {*won, *tried}
        ]:
            launch = untried[0]
            tried.add(launch)
            contests[launch] = Contest(launch, {x: attempt(won | {launch: x}) for x in offered(won)[launch]})
            if winner := contests[launch].winner:
                won[launch] = winner
    return list(contests.values())
