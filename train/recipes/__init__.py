"""Recipes: TOML files of settings and model options. The papers' lie beside this file."""

import tomllib
from pathlib import Path
from typing import Any

from gazeops.errors import InputError
from gazeops.models.own import is_network

BUILT_IN = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}


def read_recipe(recipe: str | Path) -> dict[str, Any]:
    """A built-in recipe by name, or the user's by path."""
    path = BUILT_IN.get(str(recipe), Path(recipe))
    if not path.is_file():
        raise InputError(f"{recipe} is neither a file nor a built-in recipe ({', '.join(BUILT_IN)})")
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    if is_network(values.get("model")):  # recipes are passed around, and opening one must run nothing
        raise InputError(f"{path} names code, which is never imported from a file; pass it as --model")
    return values
