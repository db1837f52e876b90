"""A run's settings and its model's options, as they are typed, checked and stored."""

import json
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import Field

from gazeops.errors import InputError
from gazeops.models import GazeModel, create_model
from gazeops.models.options import InputOptions, options_of
from gazeops.models.own import Network, arguments_of, is_network, name_of
from gazeops.models.values import refuse_unknown
from gazeops.train.batches import JITTER_ZOOM
from gazeops.train.step import StepSettings


class Settings(StepSettings):
    model: str
    data: str
    protocol: str | None = None
    fold: str | None = None
    allow_shared_people: bool = False
    pretrained_trunk: bool = True
    init: str | None = None
    epochs: int = Field(default=20, ge=1)
    batch_size: int = Field(default=16, ge=1)
    lr: float = Field(default=2e-4, gt=0)
    schedule: Literal["cosine", "constant", "step"] = "cosine"
    warmup_epochs: float = Field(default=0.5, ge=0)
    decay_epoch: int = Field(default=60, ge=0)
    decay_factor: float = Field(default=0.5, gt=0)
    mirror: bool = True
    jitter: bool = False
    jitter_zoom: float = Field(default=JITTER_ZOOM, ge=0, le=0.5)
    person_offsets: bool = False
    measure_norms: bool = True
    keep: Literal["best", "last", "no_worse"] = "last"
    seed: int = Field(default=0, ge=0, le=2**63 - 1)
    keep_state: bool = True
    checkpoint_minutes: float = Field(default=10.0, ge=0)


@dataclass(frozen=True)
class Config:
    settings: Settings
    options: InputOptions
    network: Network | None = field(default=None, compare=False)  # the code of a user's own model

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Config":
        """Sort one flat mapping into training settings and model options, and check both."""
        if "model" not in values:
            raise InputError("say what to train, with --model or --recipe")
        network = values["model"] if is_network(values["model"]) else None
        values = {**values, "model": name_of(values["model"])}
        kind = options_of(values["model"])
        if isinstance(network, GazeModel):
            values = {"image_size": network.options.image_size} | values
        known = kind.keys_among(values) if network is None else [*kind.model_fields, *arguments_of(network)]
        refuse_unknown(values, [*Settings.model_fields, *known])
        if "data" not in values:
            raise InputError("say what to train on, with --data PATH or --data generated")
        return cls(
            Settings.of({key: value for key, value in values.items() if key in Settings.model_fields}),
            kind.of({key: value for key, value in values.items() if key not in Settings.model_fields}),
            network,
        )

    def create_model(self, download: bool) -> GazeModel:
        """The network with the first weights that the seed decides."""
        source = self.settings.model if self.network is None else self.network
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.settings.seed)
            model = create_model(source, download, **self.options.model_dump())
        model.name = self.settings.model
        return model

    def flat(self) -> dict[str, Any]:
        values = {key: value for key, value in self.settings.model_dump().items() if value is not None}
        values |= self.options.model_dump()
        return {"model": values["model"], "data": values["data"]} | values

    def toml(self) -> str:
        # JSON writes strings, numbers and booleans as TOML reads them.
        lines = (f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in self.flat().items())
        return "".join(lines)


def parse_value(text: str) -> Any:
    """A setting's value as it is typed on the command line: TOML, or a bare word."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text


def with_absolute_paths(given: Mapping[str, Any]) -> dict[str, Any]:
    """Paths are kept absolute, so that `--resume` works from any folder."""
    values = dict(given)
    for key in ("data", "init"):
        if isinstance(value := values.get(key), Path | str):
            is_local = str(value).partition(":")[0] not in ("generated", "hf")
            values[key] = str(Path(value).expanduser().absolute() if is_local else value)
    return values
