"""`accelerate`: puts the layers of a user's own model on our ops."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import nn

from gazeops.swap.check import difference, objection, parts
from gazeops.swap.fused_class import BOOKKEEPING, swap, swapped_as
from gazeops.swap.kinds import KINDS, Kind

Model = TypeVar("Model", bound=nn.Module)


@dataclass
class Report:
    """Layers by their names in `named_modules()`."""

    swapped: dict[str, str] = field(default_factory=dict)  # to their kinds
    left: dict[str, str] = field(default_factory=dict)  # look-alikes, to the reasons

    def __str__(self) -> str:
        if not self.swapped and not self.left:
            return "gazeops.accelerate found no layer that it knows"
        lines = [f"gazeops.accelerate swapped {len(self.swapped)} and left {len(self.left)}"]
        for verb, layers in (("swapped", self.swapped), ("left", self.left)):
            for text in dict.fromkeys(layers.values()):
                names = [name or "the model" for name in layers if layers[name] == text]
                more = f" and {len(names) - 3} more" if len(names) > 3 else ""
                lines.append(f"  {verb} {', '.join(names[:3])}{more}: {text}")
        return "\n".join(lines)


def _candidates(layer: nn.Module) -> list[Kind]:
    names = parts(layer)
    return [kind for kind in KINDS if names.issuperset(kind.required) and kind.resembles(layer)]


def _kind_or_reason(layer: nn.Module, kinds: list[Kind], verdicts: dict[Any, str | None]) -> Kind | str:
    if type(layer).forward.__module__.startswith("gazeops.nn."):
        return "it runs on gazeops' ops already"
    # Weights play no part in the check, so the identical blocks of a deep model share one.
    settings = {name: value for name, value in vars(layer).items() if name not in BOOKKEEPING}
    build = type(layer), repr(layer), repr(settings)
    reasons = []
    for kind in kinds:
        if not (reason := objection(kind, layer)):
            if (kind, build) not in verdicts:
                verdicts[kind, build] = difference(kind, layer)
            if not (reason := verdicts[kind, build]):
                return kind
        reasons.append(reason)
    return reasons[0]


def accelerate(model: Model, report: Callable[[Report], Any] | None = print) -> Model:
    """Run the model's criss-cross, strip, coordinate and ViT attention layers on our ops, in place.

    A layer is swapped only if running both shows the same outputs and gradients. `report` is given what was
    swapped, and what was left and why.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    found = Report()
    verdicts: dict[Any, str | None] = {}
    for name, layer in model.named_modules():
        if earlier := swapped_as(layer):
            found.swapped[name] = earlier.name
        elif kinds := _candidates(layer):
            verdict = _kind_or_reason(layer, kinds, verdicts)
            if isinstance(verdict, Kind):
                swap(verdict, layer)
                found.swapped[name] = verdict.name
            else:
                found.left[name] = verdict
    if report:
        report(found)
    return model
