"""Which pictures and people a run has used. A checkpoint keeps this as digests, with no name and no path."""

import base64
import hashlib
import re
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gazeops.errors import InputError
from gazeops.train.data import Dataset, Fold, make_folds
from gazeops.train.data.dataset import SPLITS
from gazeops.train.data.pictures import PICTURE, among, in_order

ROLES = (*SPLITS, "unused")
MAX_STORED_BYTES = 90_000_000  # safetensors allows 100 MB of metadata


def labels_digest(data: Dataset, version: int = 2) -> str:
    """Tells whether two data sets have the same labels in the same order, wherever their files lie."""
    people = data.person_v1 if version == 1 and data.person_v1 is not None else data.person
    digest = hashlib.sha256(data.angles.tobytes())
    digest.update("\n".join([*people.tolist(), *data.split.tolist()]).encode())
    return digest.hexdigest()[:16]


def crops_digest(data: Dataset, pictures: np.ndarray) -> str:
    """The same for the pictures, and the places in them at which the crops are cut."""
    digest = hashlib.sha256(pictures.tobytes())
    for positions in data.source.positions():
        digest.update(positions.round(3).astype("<f4").tobytes())
    return digest.hexdigest()[:16]


@dataclass(frozen=True, eq=False)
class Seen:
    """The pictures and people of one run, by their role in it."""

    pictures: dict[str, np.ndarray]
    people: dict[str, list[str]]  # digests of the names
    crops_digest: str  # it also salts the names, so that no ready table of digests gives them away
    public_set: str  # empty for a user's own data
    shares_people: bool  # it was meant to test on people whom it trained on
    shares_pictures: bool  # and that was asked for, so even on the same pictures

    @classmethod
    def of(cls, data: Dataset, pictures: np.ndarray, fold: Fold, allow_shared: bool = False) -> Self:
        rows = {role: getattr(fold, role) for role in SPLITS}
        rows["unused"] = np.setdiff1d(np.arange(len(data)), np.concatenate(list(rows.values())))
        salt = crops_digest(data, pictures)
        return cls(
            {role: in_order(pictures[at]) for role, at in rows.items()},
            {
                role: sorted(_digest(salt, name) for name in np.unique(data.identity[at]).tolist() if name)
                for role, at in rows.items()
            },
            salt,
            data.family if data.public else "",
            fold.shares_people or allow_shared,
            allow_shared,
        )

    def stored(self) -> dict[str, Any]:
        """As JSON can hold it."""
        packed = {role: zlib.compress(found.tobytes()) for role, found in self.pictures.items()}
        return vars(self) | {"pictures": {role: base64.b64encode(x).decode() for role, x in packed.items()}}

    @classmethod
    def restored(cls, stored: Mapping[str, Any]) -> Self:
        unpacked = {role: zlib.decompress(base64.b64decode(x)) for role, x in stored["pictures"].items()}
        return cls(**{**stored, "pictures": {r: np.frombuffer(x, PICTURE) for r, x in unpacked.items()}})

    def had(self, pictures: np.ndarray, *roles: str) -> np.ndarray:
        """Which of `pictures` had one of these roles."""
        return among(pictures, np.concatenate([self.pictures[role] for role in roles]))

    def named(self, data: Dataset, role: str) -> np.ndarray:
        """The rows whose person has the name of one who had this role."""
        names, known = np.unique(data.identity).tolist(), set(self.people[role])
        return np.isin(
            data.identity, [name for name in names if name and _digest(self.crops_digest, name) in known]
        )

    def rows_of(self, data: Dataset, pictures: np.ndarray, role: str, by_person: bool = True) -> np.ndarray:
        """The rows whose picture, or else whose person, had this role."""
        ours = self.had(pictures, role)
        if not by_person or data.names_tracks or (data.person == "").any():
            return ours
        others = self.had(pictures, *(other for other in ROLES if other != role)) & ~ours
        named = self.named(data, role)
        people, person_of = np.unique(data.identity, return_inverse=True)
        if not (ours.any() or others.any() or (data.public and data.family == self.public_set)):
            # In an unrelated set, p01 is someone else.
            named &= np.array([not re.search(r"\d", name) for name in people.tolist()])[person_of]
        # Pictures outlast a change of names, so they decide where the two disagree.
        here, elsewhere = (np.bincount(person_of, rows)[person_of] for rows in (ours, others))
        return ours | (here > elsewhere) | (named & ((here > 0) | (elsewhere == 0)))


# The runs that made a model's weights, in order; None for one that left no record.
type Runs = list[Seen | None]


def listed_runs(origin: Mapping[str, Any]) -> list[Any]:
    """As they are stored. A user's own loop comes first, since the last run decides the rows to score."""
    return [None] * ("changed_since" in origin) + origin["seen"]


def runs_behind(origin: Mapping[str, Any], data: Dataset, pictures: np.ndarray) -> Runs:
    """From a model's `origin`. Format 1 has no record, but its digest tells whether it trained on `data`."""
    if "seen" in origin:
        return [run and Seen.restored(run) for run in listed_runs(origin)]
    if origin.get("data_digest") != labels_digest(data, version=1):
        return [None]
    fold = make_folds(data, origin["protocol"], allow_shared_people=True)[origin["fold"]]
    # That format refused shared people unless they were asked for.
    asked = not fold.shares_people and np.isin(data.person[fold.test], data.person[fold.train]).any()
    return [Seen.of(data, pictures, fold, bool(asked and data.person[0]))]


def stored_runs(runs: Runs) -> list[dict[str, Any] | None]:
    stored = [run.stored() if run else None for run in runs]
    if sum(len(text) for run in stored if run for text in run["pictures"].values()) > MAX_STORED_BYTES:
        raise InputError("a model file can record about 5 million training pictures, and this run has more")
    return stored


def trained_rows(
    runs: Iterable[Seen | None], data: Dataset, pictures: np.ndarray, by_person: bool
) -> np.ndarray:
    """A mask of the rows whose picture or person one of the runs trained on."""
    masks = [run.rows_of(data, pictures, "train", by_person) for run in runs if run]
    return np.any([np.zeros(len(data), np.bool_), *masks], axis=0)


def _digest(salt: str, name: str) -> str:
    return hashlib.sha256(f"{salt} {name.casefold()}".encode()).hexdigest()[:16]
