"""Everything that can be chosen about a network. A checkpoint stores these, so never rename one."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from gazeops.errors import InputError

Trunk = Literal["resnet10", "resnet18", "resnet34", "resnet50", "resnet101", "resnet152"]
StripPlaces = Literal["none", "A", "B", "C", "A+B"]


class Checked(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class ModelOptions(Checked):
    image_size: int = Field(448, ge=16, le=2048)
    trunk: Trunk = "resnet50"
    trunk_width: int = Field(64, ge=4, le=128)


class L2CSOptions(ModelOptions):
    bins: int = Field(90, ge=2, le=3600)
    bin_width_deg: float = Field(4.0, gt=0, le=180)
    regression: Literal["smooth_l1", "mse"] = "mse"
    beta: float = Field(1.0, ge=0)

    @property
    def range_deg(self) -> float:
        return self.bins * self.bin_width_deg / 2


class SPMCCAOptions(L2CSOptions):
    regression: Literal["smooth_l1", "mse"] = "smooth_l1"
    beta: float = Field(2.0, ge=0)
    strip_places: StripPlaces = "A+B"
    strip_relu: bool = False
    mcca_after: Literal["none", "layer1", "layer2", "layer3", "layer4"] = "layer1"


class CTAOptions(ModelOptions):
    image_size: int = Field(224, ge=16, le=2048)
    trunk_layers: int = Field(2, ge=1, le=4)
    vit_width: Literal[16, 32, 64, 192, 384, 768] = 384
    vit_depth: int = Field(12, ge=1, le=12)
    eye_resize: Literal["bicubic", "bilinear"] = "bicubic"
    structure: Literal["parallel", "serial"] = "parallel"
    eye_fusion: Literal["acfusion", "no_attention", "reversed", "concat", "single"] = "acfusion"
    aggregation: Literal["dfa", "no_hadamard", "concat"] = "dfa"

    @model_validator(mode="after")
    def _serial_has_no_fusion(self) -> Self:
        if self.structure == "serial" and (self.eye_fusion, self.aggregation) != ("acfusion", "dfa"):
            raise ValueError("structure=serial has one branch, so it takes no eye_fusion or aggregation")
        return self


OPTIONS: dict[str, type[ModelOptions]] = {"spmcca": SPMCCAOptions, "cta": CTAOptions, "l2cs": L2CSOptions}

C = TypeVar("C", bound=Checked)


def options_of(model: str) -> type[ModelOptions]:
    if not isinstance(model, str) or model not in OPTIONS:
        raise InputError(f"unknown model {model!r}; choose from {', '.join(OPTIONS)}")
    return OPTIONS[model]


def refuse_unknown(keys: Iterable[str], known: list[str]) -> None:
    for key in keys:
        if key not in known:
            close = difflib.get_close_matches(key, known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known)}"
            raise InputError(f"unknown key {key!r}; {hint}")


def checked(kind: type[C], values: Mapping[str, Any]) -> C:
    """`kind(**values)`, with mistakes as one `InputError` line."""
    refuse_unknown(values, list(kind.model_fields))
    try:
        return kind(**values)
    except ValidationError as error:
        problems = (
            f"{e['loc'][0]}={e['input']!r}: {e['msg']}"
            if e["loc"]
            else e["msg"].removeprefix("Value error, ")
            for e in error.errors()
        )
        raise InputError("; ".join(problems)) from None
