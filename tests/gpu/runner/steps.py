"""Runs groups of commands against a deadline, and keeps one archive of their results up to date."""

import contextlib
import json
import os
import shlex
import subprocess
import time
import zipfile
from dataclasses import dataclass, field

from tests.gpu.runner import turns

GRACE_SECONDS = 10  # between the interrupt, on which pytest prints its failures, and the kill
LEAST_SECONDS = 1  # with less time left, a step is not started
SAVE_SECONDS = 2
LOG_BYTES = 1 << 20  # the archive keeps the two ends of a longer log
_UNAVAILABLE, _TIMED_OUT = 77, 124
GOOD = ("ok", "unavailable", "warmed up")


@dataclass
class Step:
    name: str
    command: list
    seconds: float
    environment: dict = field(default_factory=dict)
    requires: list | None = None  # if this command fails, the step is "unavailable", which is no failure
    warms_up: bool = False  # it only fills the compilers' caches, so how it ends does not matter


class Run:
    """Steps write into `results`. `archive` is replaced whole, so a kill at any time leaves a good one."""

    def __init__(self, groups, results, archive, environment):
        self.groups, self.results, self.archive, self.environment = groups, results, archive, environment
        self.summary = {step.name: {"verdict": "NOT RUN"} for group in groups for step in group}

    def run(self, deadline):
        """The steps of a group run side by side. Says whether all went well."""
        try:
            for group in self.groups:
                if (left := deadline - time.monotonic() - GRACE_SECONDS) >= LEAST_SECONDS:
                    self._run_group(group, left)
        finally:
            self.save()
        return all(entry["verdict"] in GOOD for entry in self.summary.values())

    def _run_group(self, group, left):
        began, running = time.monotonic(), []
        try:
            for step in group:
                running.append((step, self._start(step, min(step.seconds, left))))
            while running:
                self.save()
                turns.wake_if_abandoned(self.results)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    running[0][1].wait(SAVE_SECONDS)
                for step, process in [
                    (step, process) for step, process in running if process.poll() is not None
                ]:
                    running.remove((step, process))
                    seconds = time.monotonic() - began
                    self._finish(step, process.returncode, seconds, seconds >= min(step.seconds, left))
        finally:
            for _, process in running:
                process.terminate()

    def _start(self, step, seconds):
        script = f"exec {shlex.join(map(str, step.command))}"
        if step.requires:
            script = f"{shlex.join(map(str, step.requires))} || exit {_UNAVAILABLE}; {script}"
        # `timeout` signals the step's children too, and goes on doing its job if this process is killed.
        command = [
            "timeout",
            "--signal=INT",
            f"--kill-after={GRACE_SECONDS}",
            str(seconds),
            "sh",
            "-c",
            script,
        ]
        self.summary[step.name] = {"verdict": "CUT SHORT", "command": script}
        with (self.results / f"{step.name}.log").open("wb") as log:
            own = step.environment | {turns.FOLDER: self.results}
            environment = self.environment | {key: str(value) for key, value in own.items()}
            return subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment
            )

    def _finish(self, step, code, seconds, late):
        if step.warms_up:
            verdict = "warmed up"
        elif code == _TIMED_OUT or (code and late):
            verdict = "OUT OF TIME"
        else:
            verdict = {0: "ok", _UNAVAILABLE: "unavailable"}.get(code, "FAILED")
        self.summary[step.name] |= {"verdict": verdict, "exit code": code, "seconds": round(seconds)}
        if verdict not in GOOD:
            print(
                *(self.results / f"{step.name}.log").read_text(errors="replace").splitlines()[-12:], sep="\n"
            )
        print(f"{step.name}: {verdict} after {seconds:.0f} s", flush=True)

    def save(self):
        partial = self.archive.with_suffix(".partial")
        with zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("summary.json", json.dumps(self.summary, indent=1))
            for path in sorted(self.results.glob("*.json")):  # their writers replace them whole too
                archive.writestr(path.name, path.read_bytes())
            for path in sorted(self.results.glob("*.log")):
                archive.writestr(path.name, _ends_of(path))
        partial.replace(self.archive)


def _ends_of(path):
    with path.open("rb") as file:
        start = file.read(LOG_BYTES // 2)
        if path.stat().st_size > LOG_BYTES:
            file.seek(-LOG_BYTES // 2, os.SEEK_END)
            start += b"\n[...]\n"
        return start + file.read(LOG_BYTES // 2)
