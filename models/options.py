"""Everything that can be chosen about a network. A checkpoint stores these, so never rename one."""

import difflib
import math
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from gazeops.errors import InputError
from gazeops.models.values import Values

OWN = "own/"  # begins the name of a user's model
RESNETS = ("resnet10", "resnet18", "resnet34", "resnet50", "resnet101", "resnet152")  # on the fused kernels
StripPlaces = Literal["none", "A", "B", "C", "A+B"]


class InputOptions(Values):
    image_size: int = Field(default=224, ge=16, le=2048)


class OwnOptions(InputOptions):
    """Every other key is an argument of the user's factory."""

    model_config = ConfigDict(extra="allow")

    @classmethod
    def keys_among(cls, values: Mapping[str, Any]) -> list[str]:
        return [*cls.model_fields, *values]

    @model_validator(mode="after")
    def _can_be_stored(self) -> Self:
        for key, value in (self.model_extra or {}).items():
            items = value if isinstance(value, list) else [value]
            if not all(
                isinstance(x, str | int) or (isinstance(x, float) and math.isfinite(x)) for x in items
            ):
                raise ValueError(
                    f"{key}={value!r}: it must be a number, a text, a boolean or a list of those"
                )
        return self


class ModelOptions(InputOptions):
    image_size: int = Field(default=448, ge=16, le=2048)
    trunk: str = "resnet50"
    trunk_width: int = Field(default=64, ge=4, le=128)

    @model_validator(mode="after")
    def _timm_has_the_trunk(self) -> Self:
        if self.trunk in RESNETS:
            return self
        import timm

        # Only listed names: timm would also follow an address or a path that a stranger's checkpoint gave.
        known = [*timm.list_models(), *timm.list_pretrained()]
        if self.trunk not in known:
            close = difflib.get_close_matches(self.trunk, known, n=3)
            hint = f"did you mean {', '.join(close)}?" if close else "timm.list_models() names them"
            raise ValueError(f"trunk={self.trunk!r} is not a backbone of timm; {hint}")
        if self.trunk_width != 64:
            raise ValueError(f"trunk_width is for {', '.join(RESNETS)}, and not for trunk={self.trunk}")
        return self


class L2CSOptions(ModelOptions):
    bins: int = Field(default=90, ge=2, le=3600)
    bin_width_deg: float = Field(default=4.0, gt=0, le=180)
    regression: Literal["smooth_l1", "mse"] = "mse"
    beta: float = Field(default=1.0, ge=0)

    @property
    def range_deg(self) -> float:
        return self.bins * self.bin_width_deg / 2


class SPMCCAOptions(L2CSOptions):
    regression: Literal["smooth_l1", "mse"] = "smooth_l1"
    beta: float = Field(default=2.0, ge=0)
    strip_places: StripPlaces = "A+B"
    strip_relu: bool = False
    mcca_after: Literal["none", "layer1", "layer2", "layer3", "layer4"] = "layer1"


class CTAOptions(ModelOptions):
    image_size: int = Field(default=224, ge=16, le=2048)
    trunk_layers: int = Field(default=2, ge=1, le=4)
    vit_width: Literal[16, 32, 64, 192, 384, 768] = 384
    vit_depth: int = Field(default=12, ge=1, le=12)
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


def options_of(model: str) -> type[InputOptions]:
    if isinstance(model, str) and model.startswith(OWN):
        return OwnOptions
    if not isinstance(model, str) or model not in OPTIONS:
        raise InputError(
            f"unknown model {model!r}; choose from {', '.join(OPTIONS)}, "
            "or name your own as package.module:factory"
        )
    return OPTIONS[model]
