"""A run's folder: the names in it, and the rules that keep an earlier run from being overwritten."""

import csv
import dataclasses
import io
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from filelock import BaseFileLock, FileLock, Timeout

from gazeops.errors import InputError
from gazeops.models.checkpoint import MODEL_FILE
from gazeops.models.files import write_atomically
from gazeops.models.options import OwnOptions, options_of
from gazeops.models.own import HOW_TO_GIVE, is_network, name_of
from gazeops.train.recipes import read_recipe
from gazeops.train.settings import Config

SETTINGS = "settings.toml"
STATE = "state.safetensors"
METRICS = "metrics.jsonl"
TENSORBOARD = "tensorboard"
PREDICTIONS = "predictions.csv"
RESULTS = "results.json"
REPORT = "report.html"
FOLD = "fold-{:02d}"
OUTPUTS = (MODEL_FILE, STATE, METRICS, TENSORBOARD, PREDICTIONS, RESULTS, REPORT, "fold-*/*")
# The data may have moved: its digests say whether it is the same.
MAY_CHANGE = (
    *("epochs", "data", "init", "accumulate", "precision", "compile", "checkpoint_minutes"),
    *("allow_shared_people", "keep_state"),
)
VERSION = 4
# Settings that came with a format, and the values with which earlier runs go on as they began.
ADDED: dict[int, dict[str, Any]] = {
    2: {"compile": "auto"},
    3: {"keep_state": True, "head_lr_factor": 1.0, "jitter_zoom": 0.15, "measure_norms": False},
    4: {"person_offsets": False},
}
HEADER = re.compile(r"# gazeops run, format (\d+)(?:, labels (\w{16})(?:, crops (\w{16}))?)?")


class Earlier(NamedTuple):
    """A run to resume."""

    settings: dict[str, Any]
    labels_digest: str
    crops_digest: str | None  # format 1 has none


class Changes:
    """Leaves a resumed run's folder as it was until there are new weights to put there."""

    def __init__(self, out: Path, config: Config, digests: tuple[str, str]) -> None:
        self.out, self.config, self.digests = out, config, digests
        self.has_settings = False

    def write_settings(self) -> None:
        header = "# gazeops run, format {}, labels {}, crops {}".format(VERSION, *self.digests)
        text = f"{header}\n# --resume reads this file. A copy works as a recipe.\n{self.config.toml()}"
        write_atomically(self.out / SETTINGS, text.encode())
        self.has_settings = True

    def before_saving(self, fold: Path) -> None:
        if not self.has_settings:
            self.write_settings()
        fold.mkdir(exist_ok=True)
        for place in (fold, self.out):  # their results describe a model that is about to be replaced
            (place / RESULTS).unlink(missing_ok=True)


def find_earlier(out: Path, resume: bool, given: Mapping[str, Any]) -> Earlier | None:
    """The run to resume in `out`, or None where a new run may start."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file; --out needs a folder")
    path = out / SETTINGS
    header = HEADER.match(path.read_text("utf-8-sig", "replace")) if path.exists() else None
    found = [file for pattern in OUTPUTS for file in out.glob(pattern)]
    if header is None:
        if resume and any(file.name in (STATE, METRICS) for file in found):
            raise damaged_settings(out)
        if found or path.exists():
            raise InputError(f"{found[0] if found else path} would be overwritten; choose another --out")
        if resume and "data" not in given:
            raise InputError(f"{out} holds no run to resume")
        return None
    if found and not resume:
        raise InputError(f"{out} already holds a run; continue it with --resume, or choose another --out")
    # A run that failed before its first save has nothing to lose, so a whole new command replaces it.
    if not resume or (not found and {"model", "data"} <= given.keys()):
        return None
    if int(header[1]) > VERSION:
        raise InputError(
            f"{path} has format {header[1]}, and this release reads up to {VERSION}; upgrade gazeops"
        )
    earlier = Earlier(added_since(int(header[1])) | read_recipe(path), header[2], header[3])
    # A setting that is cut off must not quietly take its default.
    if not {"model", "data"} <= earlier.settings.keys() or (int(header[1]) > 1 and not header[3]):
        raise damaged_settings(out)
    if Config.of(earlier.settings).flat().keys() - earlier.settings.keys():
        raise damaged_settings(out)
    return earlier


def added_since(version: int) -> dict[str, Any]:
    return {key: value for n, added in ADDED.items() if n > version for key, value in added.items()}


def damaged_settings(out: Path) -> InputError:
    return InputError(
        f"{out / SETTINGS} is missing or damaged, so the run cannot resume. "
        "To go on from its weights, start a new run with --init"
    )


def read_predictions(out: Path) -> list[dict[str, str]]:
    """The lines of a run's table; none if it is missing or damaged."""
    try:
        text = (out / PREDICTIONS).read_text("utf-8")
        lines = list(csv.DictReader(io.StringIO(text)))
        for line in lines:
            (
                int(line["row"]),
                line["image"],
                [float(line[f"{name}_deg"]) for name in ("yaw", "pitch", "error")],
            )
    except (FileNotFoundError, ValueError, KeyError, TypeError, csv.Error):
        return []
    return lines if text.endswith("\n") else []


def resumed_config(earlier: Mapping[str, Any], given: Mapping[str, Any]) -> Config:
    name, asked = earlier["model"], name_of(given.get("model", earlier["model"]))
    is_own = options_of(name) is OwnOptions
    if asked != name and not (is_own and options_of(asked) is OwnOptions):
        raise InputError(f"this run trains {name}, so it cannot resume as {asked}")
    if is_own and not is_network(given.get("model")):
        raise InputError(f"this run trains {name}, whose code it does not hold; {HOW_TO_GIVE}")
    # The user's model may come under another name this time: as a module, and earlier from its factory.
    config, before = Config.of({**earlier, **given, "model": name}), Config.of(earlier).flat()
    config = dataclasses.replace(config, network=given["model"] if is_own else None)
    for key, value in config.flat().items():
        if key not in MAY_CHANGE and value != before.get(key):
            raise InputError(
                f"this run has {key}={before.get(key)}, so it cannot resume with {key}={value}. "
                "To go on from its weights with other settings, start a new run with --init"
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
