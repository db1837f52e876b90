"""Settings as the words of a command."""

import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gazeops.errors import InputError
from gazeops.models.own import name_of
from gazeops.train.settings import parse_value

FLAGS = ("model", "data", "seed")


def as_word(value: Any) -> str:
    """What `--set` reads back as `value`. A module or a factory gives its name."""
    if callable(value):
        return str(name_of(value))
    if isinstance(value, Path):
        value = str(value)
    is_bare = isinstance(value, str) and value.isprintable() and value == parse_value(value.strip())
    return value if is_bare and value else json.dumps(value, ensure_ascii=False, default=_plain)


def _plain(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else str(value)  # NumPy's numbers


def train_command(out: Path, given: Mapping[str, Any], device: str | None) -> str:
    """One line for a shell. It resumes, so a job that is run again loses nothing."""
    if callable(given.get("model")):
        raise InputError("a command cannot hold a Python object; give the model as 'package.module:factory'")
    words = [
        "gazeops",
        "train",
        "--out",
        str(out.absolute()),
        "--resume",
        *(["--device", device] if device else []),
    ]
    for key, value in given.items():
        if value is not None:
            words += [f"--{key}", str(value)] if key in FLAGS else ["--set", f"{key}={as_word(value)}"]
    if any("\n" in word for word in words):
        raise InputError("a path holds a line break, so its command would not be one line")
    return shlex.join(words)
