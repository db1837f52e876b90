"""A run's folder: the names in it, and the rules that keep an earlier run from being overwritten."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from gazeops.errors import InputError
from gazeops.models.checkpoint import MODEL_FILE
from gazeops.train.recipes import read_recipe
from gazeops.train.settings import HEADER, Config

SETTINGS = "settings.toml"
STATE = "state.safetensors"
METRICS = "metrics.jsonl"
TENSORBOARD = "tensorboard"
PREDICTIONS = "predictions.csv"
RESULTS = "results.json"
REPORT = "report.html"
FOLD = "fold-{:02d}"
OUTPUTS = (MODEL_FILE, STATE, METRICS, TENSORBOARD, PREDICTIONS, RESULTS, REPORT, "fold-*/*")
# The data may have moved: the state's digest of the labels says whether it is the same.
MAY_CHANGE = ("epochs", "data", "init", "accumulate", "precision", "checkpoint_minutes")


def earlier_settings(out: Path, resume: bool) -> dict[str, Any] | None:
    """The settings of the run to resume in `out`, or None where a new run may start."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file; --out needs a folder")
    path = out / SETTINGS
    ours = path.is_file() and path.read_bytes().startswith(HEADER.partition(",")[0].encode())
    if ours and resume:
        return read_recipe(path)
    # Settings alone are no run: one that failed before its first save may simply be started again.
    found = [
        *(p for pattern in OUTPUTS for p in out.glob(pattern)),
        *([path] if path.exists() and not ours else []),
    ]
    if found and ours:
        raise InputError(f"{out} already holds a run; continue it with --resume, or choose another --out")
    if found:
        raise InputError(f"{found[0]} would be overwritten; choose another --out")
    return None


def resumed_config(earlier: Mapping[str, Any], given: Mapping[str, Any]) -> Config:
    if given.get("model", earlier.get("model")) != earlier.get("model"):
        raise InputError(f"this run trains {earlier.get('model')}, so it cannot resume as {given['model']}")
    config, before = Config.of({**earlier, **given}), Config.of(earlier).flat()
    for key, value in config.flat().items():
        if key not in MAY_CHANGE and value != before.get(key):
            raise InputError(
                f"this run has {key}={before.get(key)}, so it cannot resume with {key}={value}. "
                f"To go on from its weights with other settings, start a new run with --init"
            )
    return config


def lock(out: Path) -> BaseFileLock:
    """Make the folder and hold it until the lock is released or the process dies."""
    out.mkdir(parents=True, exist_ok=True)
    held = FileLock(out / ".lock")
    try:
        held.acquire(blocking=False)
    except Timeout:
        raise InputError(f"another process is training in {out}") from None
    return held
