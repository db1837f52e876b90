"""Errors of predictions against labels, in degrees, and the papers' figures to set beside them."""

from typing import Any

import numpy as np
import torch

from gazeops.errors import InputError
from gazeops.models.geometry import angular_error_deg
from gazeops.models.options import InputOptions, options_of
from gazeops.train.data import Dataset
from gazeops.train.data.protocols import usual_protocol

ERROR = "mean_angular_error_deg"
# (model, data family) -> error by subset, "all" for the whole test set.
# L2CS-Net's are as SPMCCA-Net's paper has them.
PAPERS = {
    ("spmcca", "gaze360"): {"front_180": 10.13, "front_facing": 8.40},
    ("l2cs", "gaze360"): {"front_180": 10.41, "front_facing": 9.04},
    ("cta", "gaze360"): {"front_180": 10.44},
    ("spmcca", "rtgene"): {"all": 6.61},
    ("l2cs", "rtgene"): {"all": 6.68},
    ("cta", "mpiifacegaze"): {"all": 3.91},
}
# Options that the papers' headline rows set for each data set. All others are theirs by default.
PER_DATA_SET = {"bins", "bin_width_deg", "beta"}
RTGENE_NOTE = "The paper's figure appears to come from 13 people against 2, not from the usual three folds."


def errors_deg(predicted: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return angular_error_deg(torch.tensor(predicted).double(), torch.tensor(labels).double()).numpy()


def summarise(
    model: str,
    data: Dataset,
    split: str,
    rows: np.ndarray,
    predicted: np.ndarray,
    protocol: str | None = None,
    options: InputOptions | None = None,
) -> dict[str, Any]:
    """The results of a run or an evaluation, as `results.json` holds them."""
    if not np.isfinite(predicted).all():
        raise InputError("the model gives angles that are not finite: its training has diverged")
    errors = errors_deg(predicted, data.angles[rows])
    as_published = data.public and split == "test" and protocol in (None, usual_protocol(data))
    paper = PAPERS.get((model, data.family), {}) if as_published else {}
    people = data.person[rows]
    labels_deg, predicted_deg = (
        np.degrees(data.angles[rows].astype(float)),
        np.degrees(predicted.astype(float)),
    )
    return {
        "format_version": 1,
        "model": model,
        "data": data.layout,
        "split": split,
        **mean_of(errors),
        "paper_deg": paper.get("all"),
        "subsets": {
            name: {"rule": subset.rule, **mean_of(errors[subset.mask[rows]]), "paper_deg": paper.get(name)}
            for name, subset in data.subsets.items()
        },
        "people": {name: mean_of(group) for name, group in _groups(people, errors) if name},
        "yaw": _angle_errors(predicted_deg[:, 0], labels_deg[:, 0]),
        "pitch": _angle_errors(predicted_deg[:, 1], labels_deg[:, 1]),
        "notes": [*data.notes, *(_paper_notes(model, data, options) if paper else [])],
    }


def _paper_notes(model: str, data: Dataset, options: InputOptions | None) -> list[str]:
    """Why the paper's figure may not be for the same thing as ours."""
    notes = [RTGENE_NOTE] if data.family == "rtgene" else []
    ours, theirs = (
        options.model_dump(exclude=PER_DATA_SET) if options else {},
        options_of(model)().model_dump(),
    )
    if listed := ", ".join(f"{key}={value}" for key, value in ours.items() if value != theirs[key]):
        notes.append(f"The paper's figure is for its own network, and this one differs: {listed}.")
    return notes


def mean_of(errors: np.ndarray) -> dict[str, Any]:
    return {"count": len(errors), ERROR: float(errors.mean()) if len(errors) else None}


def _groups(names: np.ndarray, values: np.ndarray) -> list[tuple[str, np.ndarray]]:
    order = np.argsort(names, kind="stable")
    unique, starts = np.unique(names[order], return_index=True)
    return list(zip(unique.tolist(), np.split(values[order], starts[1:]), strict=True))


def _angle_errors(predicted: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
    difference = np.abs((predicted - labels + 180) % 360 - 180)  # 179° is 2° from -179°
    mse = float(np.mean(difference**2))
    nonzero = labels != 0  # a share of zero has no meaning
    mape = float(100 * np.mean(difference[nonzero] / np.abs(labels[nonzero]))) if nonzero.any() else None
    return {"mse_deg2": mse, "rmse_deg": mse**0.5, "mae_deg": float(difference.mean()), "mape_percent": mape}
