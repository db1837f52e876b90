"""The settings that the user left open, chosen for the model, the data and the checkpoint to start from."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gazeops.models.checkpoint import Stored
from gazeops.models.options import L2CSOptions
from gazeops.models.own import arguments_of
from gazeops.train.data import Dataset, make_folds
from gazeops.train.data.one_sided import one_sided_yaw
from gazeops.train.settings import Config

BINS_BY_DATA = {
    "rtgene": {"bins": 60, "bin_width_deg": 3.0},
    "mpiifacegaze": {"bins": 28, "bin_width_deg": 3.0},
}
# CTA-Net's heads start near zero, and at the trunks' rate they would still be growing when a short run ends.
BY_MODEL: dict[str, dict[str, Any]] = {
    "cta": {"lr": 1.5e-4, "head_lr_factor": 5.0, "jitter": True, "person_offsets": True}
}
# A few faces would replace the norms' statistics and the features with their own. What they can teach is a
# person's or a camera's bias, which mirroring would cancel.
FEW_ROWS = 500
GENTLE = {"lr": 1e-5, "head_lr_factor": 10.0, "freeze_norms": "all"} | dict.fromkeys(
    ("mirror", "jitter", "person_offsets"), False
)
LOSS_OPTIONS = ("regression", "beta")
BINS = ("bins", "bin_width_deg")


def with_defaults(given: Mapping[str, Any], data: Dataset, start: Stored | None) -> Config:
    asked = Config.of(given)
    options = _options(asked, data, start)
    settings = {"mirror": not one_sided_yaw(data)} | BY_MODEL.get(asked.settings.model, {})
    if start is not None:
        settings["keep"] = "no_worse"
        if _only_adjusts(Config.of(options | dict(given)), data, start):
            settings |= GENTLE
    if "lr" in given:  # the factor was chosen for our rate
        settings.pop("head_lr_factor", None)
    return Config.of(options | settings | dict(given))


def _options(asked: Config, data: Dataset, start: Stored | None) -> dict[str, Any]:
    """The model's options: the data set's bins, overridden by the checkpoint's options."""
    options: dict[str, Any] = dict(BINS_BY_DATA.get(data.family, {})) if data.public else {}
    if start is not None:
        left_out = () if start.name == asked.settings.model else LOSS_OPTIONS
        stored = start.options.model_dump()
        options |= {
            key: value
            for key, value in stored.items()
            if key not in left_out and (key not in BINS or _bins_fit(start, data))
        }
    known = [
        *type(asked.options).model_fields,
        *([] if asked.network is None else arguments_of(asked.network)),
    ]
    return {key: value for key, value in options.items() if key in known}


def _bins_fit(start: Stored, data: Dataset) -> bool:
    """Rows outside the bins cannot train. Trained heads are worth losing a few of them, but not many."""
    limit = start.options.range_deg if isinstance(start.options, L2CSOptions) else 180
    return bool((np.abs(data.angles) > np.radians(limit)).any(axis=1).mean() <= 0.1)


def _only_adjusts(config: Config, data: Dataset, start: Stored) -> bool:
    """Whether there are few rows, and the checkpoint can read them already: its heads stay, on like faces."""
    folds = make_folds(data, config.settings.protocol, allow_shared_people=True)
    same_heads = all(getattr(config.options, key, None) == getattr(start.options, key, None) for key in BINS)
    like_faces = start.framing.drawn == (data.family == "generated")
    return same_heads and like_faces and max(len(fold.train) for fold in folds) <= FEW_ROWS
