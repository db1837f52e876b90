"""Sweep files: recipes with rows. The papers' ablations lie beside this file."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from gazeops.errors import InputError
from gazeops.models.own import is_network
from gazeops.train.recipes import read_recipe

BUILT_IN = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}


class WithSettings(BaseModel):
    """Every key that is not a field is a training setting or a model option."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    @property
    def settings(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class TableRow(WithSettings):
    name: str = ""
    paper: dict[str, float] = {}  # a published error in degrees, by data set


class SweepTable(WithSettings):
    title: str = ""
    recipes: dict[str, str] = {}  # by public data set
    rows: list[TableRow] = Field(default=[TableRow()], min_length=1)


def read_table(table: str | Path) -> SweepTable:
    """A built-in sweep by name, or the user's by path."""
    path = BUILT_IN.get(str(table), Path(table))
    if not path.is_file():
        raise InputError(f"{table} is neither a file nor a built-in sweep ({', '.join(BUILT_IN)})")
    try:
        found = SweepTable(**read_recipe(path))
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
