"""Finds faces of any size in an image, with their eyes."""

from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from gazeops.errors import InputError
from gazeops.predict.yunet import Network, open_yunet
from gazeops.train.data.cutting import resize

PHOTO_SIZE, VIDEO_SIZE = 1280, 640
SIZES = range(64, 4097)
LARGE_FACE = 280  # pixels; YuNet learnt on faces of 10 to 300, and cuts larger ones short
COARSE_SIDE = 224  # the image's shorter side when looking for those


class Detection(NamedTuple):
    box: tuple[int, int, int, int]  # x, y, width, height; it may reach past the image's edge
    eye_centres: np.ndarray  # [2, 2], the image's left eye first
    confidence: float


class Detector:
    """YuNet, on a copy of the image whose longer side is at most `size` (default: 1280, or 640 for video)."""

    def __init__(
        self, model_file: str | Path | None = None, min_confidence: float = 0.6, size: int | None = None
    ) -> None:
        if not 0.2 <= min_confidence <= 1:
            raise InputError(f"the least confidence must be from 0.2 to 1; got {min_confidence}")
        if size is not None and size not in SIZES:
            raise InputError(f"the detection size must be from {SIZES[0]} to {SIZES[-1]} pixels; got {size}")
        self.model_file, self.min_confidence, self.size = model_file, min_confidence, size

    @cached_property
    def network(self) -> Network:
        """Opened on first use, since ready crops need none."""
        return open_yunet(self.model_file)

    def __call__(self, image: np.ndarray, video: bool = False) -> list[Detection]:
        """The faces in an RGB image, from left to right."""
        size = self.size or (VIDEO_SIZE if video else PHOTO_SIZE)
        small = scaled(image, size / max(image.shape[:2]))
        rows = self._scan(small, image)
        # A second, coarser look takes over the faces that are too large for the first.
        if min(small.shape[:2]) > 1.5 * LARGE_FACE:
            coarse = self._scan(scaled(small, COARSE_SIDE / min(small.shape[:2])), image)
            large = coarse[coarse[:, 2:4].max(axis=1) > LARGE_FACE * len(image) / len(small)]
            centres = (rows[:, :2] + rows[:, 2:4] / 2)[:, None]
            covered = ((centres > large[:, :2]) & (centres < large[:, :2] + large[:, 2:4])).all(-1).any(-1)
            rows = np.concatenate([rows[~covered], large])
        found = []
        for row in sorted(rows, key=lambda row: row[0] + row[2] / 2):
            x, y, width, height = (round(value) for value in row[:4])
            found.append(Detection((x, y, width, height), row[4:8].reshape(2, 2).round(), float(row[8])))
        return found

    def _scan(self, small: np.ndarray, image: np.ndarray) -> np.ndarray:
        """The confident faces of `small`, in the pixels of `image`."""
        rows = self.network(cv2.cvtColor(small, cv2.COLOR_RGB2BGR))
        rows[:, :8] *= np.tile(np.divide(image.shape[1::-1], small.shape[1::-1]), 4)
        centres = rows[:, :2] + rows[:, 2:4] / 2
        inside = ((centres >= 0) & (centres < image.shape[1::-1])).all(axis=1)
        return rows[(rows[:, 8] >= self.min_confidence) & inside]


def scaled(image: np.ndarray, scale: float) -> np.ndarray:
    """Smaller, or as it is."""
    return image if scale >= 1 else resize(image, *(max(1, round(n * scale)) for n in image.shape[1::-1]))
