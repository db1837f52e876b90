"""MPIIFaceGaze's normalised release: one HDF5 file, `pNN.mat`, for each person."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gazeops.errors import InputError
from gazeops.train.data.cutting import Cut, cut_face
from gazeops.train.data.dataset import Dataset, Labels, Source
from gazeops.train.data.readers.mpii import ROTATED_NOTE


@contextmanager
def arrays_of(file: str) -> Iterator[tuple[Any, Any]]:
    """The faces, [N, 3, S, S] in BGR, and the labels, both still on disk."""
    import h5py

    try:
        with h5py.File(file, "r", locking=False) as content:  # locks fail on many network drives
            yield content["Data/data"], content["Data/label"]
    except (OSError, KeyError) as error:
        raise InputError(f"cannot read Data/data and Data/label from {file}: {error}") from None


@dataclass(eq=False)
class PackedFaces(Source):
    places: list[tuple[str, int]]  # each row's file, and its index there
    side: int

    camera_normalised = True

    @property
    def has_eyes(self) -> bool:
        return False

    def name(self, row: int) -> str:
        file, index = self.places[row]
        return f"{Path(file).name}#{index}"

    def files(self, eyes: bool) -> list[str]:
        return sorted({file for file, _ in self.places})

    def largest_side(self) -> int:
        return self.side

    def cut(self, row: int, size: int, eyes: bool) -> Cut:
        file, index = self.places[row]
        with arrays_of(file) as (faces, _):
            planes = faces[index]
        return Cut(
            cut_face(np.ascontiguousarray(planes[::-1].transpose(1, 2, 0), np.uint8), None, size), None
        )


def read(root: Path) -> Dataset:
    labels, source = Labels(), PackedFaces([], 0)
    for path in sorted(root.resolve().glob("p[0-9][0-9].mat")):
        file = str(path)
        with arrays_of(file) as (faces, values):
            if (
                faces.ndim != 4
                or values.ndim != 2
                or faces.shape[:2] != (len(values), 3)
                or values.shape[1] < 2
            ):
                raise InputError(
                    f"{file}: faces of shape {faces.shape} do not fit labels of shape {values.shape}"
                )
            source.side = max(source.side, faces.shape[-1])
            for index, (pitch, yaw) in enumerate(values[:, :2].tolist()):
                labels.add(file, index + 1, (yaw, pitch), path.stem)
                source.places.append((file, index))
    return labels.dataset(root, "MPIIFaceGaze (normalised release)", "mpiifacegaze", source, [ROTATED_NOTE])
