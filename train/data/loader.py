"""Batches of uint8 crops from the cache. The caller, or a DataLoader, chooses the rows and their order."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gazeops.errors import InputError
from gazeops.models.workers import map_ahead
from gazeops.train.data.cache import RowFile, open_cache
from gazeops.train.data.dataset import Dataset

type Rows = np.ndarray | Tensor | Sequence[int]


class Batch(NamedTuple):
    rows: Tensor  # [B] int64
    face: Tensor  # [B, 3, S, S] uint8 RGB
    left_eye: Tensor | None  # [B, 1, 56, 56] uint8
    right_eye: Tensor | None
    angles: Tensor  # [B, 2] float32: yaw and pitch in radians

    def to(self, device: torch.device | str) -> "Batch":
        return Batch._make(_moved(self, device))


class Faces(NamedTuple):
    """A `Batch` with no eyes, for a DataLoader, which cannot stack None."""

    rows: Tensor
    face: Tensor
    angles: Tensor

    @property
    def left_eye(self) -> None:
        return None

    @property
    def right_eye(self) -> None:
        return None

    def to(self, device: torch.device | str) -> "Faces":
        return Faces._make(_moved(self, device))


def _moved(tensors: Iterable[Tensor | None], device: torch.device | str) -> Iterator[Tensor | None]:
    # Only a copy to a CUDA device is safe to leave running: torch keeps its pinned source alive.
    non_blocking = torch.device(device).type == "cuda"
    return (x if x is None else x.to(device, non_blocking=non_blocking) for x in tensors)


class Crops(torch.utils.data.Dataset[Batch | Faces]):
    """The cached crops of some rows of a data set. Made by `load_crops`.

    As a torch Dataset, item i is the i-th of those rows. `read` and `batches` take the data's row numbers.
    """

    def __init__(self, data: Dataset, files: list[RowFile], rows: np.ndarray) -> None:
        self.data, self.files, self.rows = data, files, rows
        self.loaded = np.zeros(len(data), np.bool_)
        self.loaded[rows] = True

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Batch | Faces:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Batch | Faces]:
        """A DataLoader calls this with a whole batch, which is then read at once."""
        batch = self.read(self.rows[[int(index) for index in indices]])
        kind = Faces if batch.left_eye is None else Batch
        return [kind._make(item) for item in zip(*(x.unbind() for x in batch if x is not None), strict=True)]

    def __reduce__(self) -> tuple[Any, ...]:
        # No pixels travel: the other process opens the cache, and fills it again if it has been deleted.
        return load_crops, (self.data, self.files[0].rows.shape[1], len(self.files) > 1, self.rows)

    def read(self, rows: Rows, pin: bool = False) -> Batch:
        index = np.asarray(rows).astype(np.int64)
        if (index < 0).any() or not self.loaded[index].all():
            raise IndexError("some of these rows were not among those given to load_crops")

        def gather(file: RowFile) -> Tensor:
            out = torch.empty(len(index), *file.rows.shape[1:], dtype=torch.uint8, pin_memory=pin)
            file.read(index, out.numpy())
            return out

        def small(x: Tensor) -> Tensor:
            return x.contiguous().pin_memory() if pin else x.contiguous()

        face, *eyes = map(gather, self.files)
        left, right = map(small, eyes[0].split(1, dim=1)) if eyes else (None, None)
        angles = small(torch.from_numpy(self.data.angles[index]))
        return Batch(small(torch.from_numpy(index)), face.permute(0, 3, 1, 2), left, right, angles)

    def batches(self, order: Iterable[Rows], pin: bool = False) -> Iterator[Batch]:
        """One batch for each array of rows, read ahead on another thread."""
        device = torch.cuda.current_device() if pin else -1

        def read(rows: Rows) -> Batch:
            # A new thread starts on GPU 0, where pinning would open a context for every rank.
            with torch.cuda.device(device):
                return self.read(rows, pin)

        return map_ahead(read, order, ahead=3)


def load_crops(data: Dataset, size: int, eyes: bool = False, rows: Rows | None = None) -> Crops:
    """Opens the crops of `rows` (default: all), after decoding any that are not cached yet."""
    if eyes and not data.has_eyes:
        advice = (
            "Add the eye centres, in pixels, as columns left_eye_x, left_eye_y, right_eye_x and right_eye_y"
            if data.family == "table"
            else "Use a release of the data set that has eye crops or landmarks"
        )
        raise InputError(f"this model needs the eyes, and {data.path} does not locate them. {advice}.")
    wanted = np.arange(len(data)) if rows is None else np.asarray(rows)
    if wanted.dtype == np.bool_ and wanted.shape == (len(data),):  # a mask, such as data.split == "train"
        wanted = np.flatnonzero(wanted)
    if wanted.ndim != 1 or wanted.dtype == np.bool_ or ((wanted < 0) | (wanted >= len(data))).any():
        raise InputError(f"rows must be a list of numbers from 0 to {len(data) - 1}, or a mask of every row")
    wanted = wanted.astype(np.int64)
    return Crops(data, open_cache(data, size, eyes, wanted), wanted)
