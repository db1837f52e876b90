"""Everything that can be chosen about a network. A checkpoint stores these, so never rename one."""

from dataclasses import dataclass
from typing import Literal

from gazeops.errors import InputError
from gazeops.models.checked import Checked, positive, within

Trunk = Literal["resnet10", "resnet18", "resnet34", "resnet50", "resnet101", "resnet152"]
StripPlaces = Literal["none", "A", "B", "C", "A+B"]


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Checked):
    image_size: int = within(448, 16, 2048)
    trunk: Trunk = "resnet50"
    trunk_width: int = within(64, 4, 128)


@dataclass(frozen=True, kw_only=True)
class L2CSOptions(ModelOptions):
    bins: int = within(90, 2, 3600)
    bin_width_deg: float = positive(4.0, 180)
    regression: Literal["smooth_l1", "mse"] = "mse"
    beta: float = within(1.0, 0)

    @property
    def range_deg(self) -> float:
        return self.bins * self.bin_width_deg / 2


@dataclass(frozen=True, kw_only=True)
class SPMCCAOptions(L2CSOptions):
    regression: Literal["smooth_l1", "mse"] = "smooth_l1"
    beta: float = within(2.0, 0)
    strip_places: StripPlaces = "A+B"
    strip_relu: bool = False
    mcca_after: Literal["none", "layer1", "layer2", "layer3", "layer4"] = "layer1"


@dataclass(frozen=True, kw_only=True)
class CTAOptions(ModelOptions):
    image_size: int = within(224, 16, 2048)
    trunk_layers: int = within(2, 1, 4)
    vit_width: Literal[16, 32, 64, 192, 384, 768] = 384
    vit_depth: int = within(12, 1, 12)
    eye_resize: Literal["bicubic", "bilinear"] = "bicubic"
    structure: Literal["parallel", "serial"] = "parallel"
    eye_fusion: Literal["acfusion", "no_attention", "reversed", "concat", "single"] = "acfusion"
    aggregation: Literal["dfa", "no_hadamard", "concat"] = "dfa"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.structure == "serial" and (self.eye_fusion, self.aggregation) != ("acfusion", "dfa"):
            raise InputError("structure=serial has one branch, so it takes no eye_fusion or aggregation")


OPTIONS: dict[str, type[ModelOptions]] = {"spmcca": SPMCCAOptions, "cta": CTAOptions, "l2cs": L2CSOptions}


def options_of(model: str) -> type[ModelOptions]:
    if not isinstance(model, str) or model not in OPTIONS:
        raise InputError(f"unknown model {model!r}; choose from {', '.join(OPTIONS)}")
    return OPTIONS[model]
