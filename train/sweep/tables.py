"""Sweep files: recipes with rows. The papers' ablations lie beside this file."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from gazeops.errors import InputError
from gazeops.models.own import is_network
from gazeops.train.recipes import read_recipe

BUILT_IN = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}


class TableRow(BaseModel):
    name: str = ""
    paper: dict[str, FiniteFloat] = {}  # a published error in degrees, by data set
    settings: dict[str, Any] = {}


class SweepTable(BaseModel):
    title: str = ""
    recipes: dict[str, str] = {}  # by public data set
    rows: list[TableRow] = Field(default=[TableRow()], min_length=1)
    settings: dict[str, Any] = {}


def read_table(table: str | Path) -> SweepTable:
    """A built-in sweep by name, or the user's by path."""
    path = BUILT_IN.get(str(table), Path(table))
    if not path.is_file():
        raise InputError(f"{table} is neither a file nor a built-in sweep ({', '.join(BUILT_IN)})")
    fields = _sorted_for(SweepTable, read_recipe(path))
    if isinstance(fields.get("rows"), list):
        fields["rows"] = [
            _sorted_for(TableRow, row) if isinstance(row, dict) else row for row in fields["rows"]
        ]
    try:
        found = SweepTable(**fields)
    except ValidationError as error:
        first = error.errors()[0]
        where = " ".join(str(part + 1 if isinstance(part, int) else part) for part in first["loc"])
        raise InputError(f"{path}, {where}: {first['msg']}") from None
    if any(is_network(row.settings.get("model")) for row in found.rows):
        raise InputError(
            f"{path} names code, which is never imported from a file; "
            "leave the model out of that row, and pass it as --model"
        )
    return found


def _sorted_for(kind: type[BaseModel], values: dict[str, Any]) -> dict[str, Any]:
    """In a file, every key that is not one of the class's own is a setting."""
    own = {key: value for key, value in values.items() if key in kind.model_fields and key != "settings"}
    return own | {"settings": {key: value for key, value in values.items() if key not in own}}
