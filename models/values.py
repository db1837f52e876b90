"""Settings that users type: pydantic converts each to its field's type, and a refusal names the key."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from gazeops.errors import InputError


class Values(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @field_validator("*", mode="before")
    @classmethod
    def _as_typed(cls, value: Any, info: ValidationInfo) -> Any:
        """pydantic would take true for the number 1, and not take "192" for the choice 192."""
        kind = cls.model_fields[str(info.field_name)].annotation
        if get_origin(kind) is Literal:
            return next((c for c in get_args(kind) if str(c).lower() == str(value).lower()), value)
        return str(value) if isinstance(value, bool) and kind in (int, float) else value

    @classmethod
    def keys_among(cls, values: Mapping[str, Any]) -> list[str]:
        """The keys that `values` may have."""
        return list(cls.model_fields)

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        refuse_unknown(values, cls.keys_among(values))
        try:
            return cls(**values)
        except ValidationError as error:
            first = error.errors()[0]
            problem = first["msg"].replace("Input should", "it must").removeprefix("Value error, ")
            where = "".join(f"{key}={first['input']!r}: " for key in first["loc"])
            raise InputError(where + problem) from None


def refuse_unknown(keys: Iterable[str], known: list[str]) -> None:
    for key in keys:
        if key not in known:
            close = difflib.get_close_matches(key, known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known)}"
            raise InputError(f"unknown key {key!r}; {hint}")
