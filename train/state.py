"""All that `--resume` needs, in one file: weights, Adam's moments and the place in the run."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from gazeops.errors import InputError
from gazeops.models.checkpoint import read_tensors, write_checked


@dataclass
class Position:
    """`epoch` epochs are complete, and `step` steps of the next; the sums are over those steps."""

    epoch: int = 0
    step: int = 0
    loss_sum: float = 0.0
    seconds: float = 0.0
    waited_seconds: float = 0.0
    history: list[dict[str, Any]] = field(default_factory=list)
    start_errors: dict[str, float] = field(default_factory=dict)  # of the `--init` checkpoint, by split

    def as_origin(self) -> dict[str, Any]:
        """What a model file says of this place. It outlasts the state."""
        return {"epoch": self.epoch} | ({"start_errors_deg": self.start_errors} if self.start_errors else {})

    def kept_epoch(self, keep: str) -> int | None:
        """The epoch that the model file holds, 0 being the start. None if that is just the latest."""
        errors = {record["epoch"]: record["val_error_deg"] for record in self.history}
        if "val" in self.start_errors:
            errors = {0: self.start_errors["val"]} | errors
        if keep == "last" or not errors or None in errors.values():
            return None
        if keep == "best":
            return int(min(errors, key=errors.__getitem__))
        return int(max(n for n in errors if errors[n] <= errors[0])) if 0 in errors else None


class State(NamedTuple):
    position: Position
    weights: dict[str, Tensor]
    optimiser: dict[str, Tensor]
    offsets: Tensor | None = None  # with `person_offsets`


def save_state(path: Path, state: State) -> None:
    tensors = {f"weights/{key}": value for key, value in state.weights.items()}
    tensors |= {f"optimiser/{key}": value for key, value in state.optimiser.items()}
    if state.offsets is not None:
        tensors["offsets"] = state.offsets
    write_checked(path, {"position": dataclasses.asdict(state.position)}, tensors)


def load_state(path: Path) -> State | None:
    if not path.exists():
        return None
    description, tensors = read_tensors(path)
    if description is None or "position" not in description:
        raise InputError(f"{path} does not hold the state of a run")
    weights, optimiser = (
        {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}
        for prefix in ("weights/", "optimiser/")
    )
    return State(Position(**description["position"]), weights, optimiser, tensors.get("offsets"))
