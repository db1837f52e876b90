"""Finds faces of any size and number in an image, with their eyes.

Faces travel as the rows that yunet.py describes.
"""

from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from gazeops.errors import InputError
from gazeops.models.resize import scaled
from gazeops.models.yunet import YuNet, default_file

VIDEO_SIZE, VIDEO_SCALE = 640, 0.5
SIZES = range(64, 65_537)
LARGE_FACE = 280  # pixels; YuNet learnt on faces of 10 to 300, and cuts larger ones short
COARSE_SIDE = 224  # the image's shorter side in the last look for those
COARSE_STEP = 1 / 5
MAX_TILE = 2048 * 1536  # pixels in one call, which takes about 80 bytes for each
SAME_FACE = 0.4  # the overlap (IoU) of two boxes

type Region = tuple[int, int, int, int]  # x, y, width, height


class Detection(NamedTuple):
    box: tuple[int, int, int, int]  # x, y, width, height; it may reach past the image's edge
    eye_centres: np.ndarray  # [2, 2], the image's left eye first
    confidence: float


class Detector:
    """YuNet, on a copy of the image whose longer side is at most `size`.

    By default a photo is searched as it is, and a video's frame at half its size, but at 640 or more.
    """

    def __init__(
        self, model_file: str | Path | None = None, min_confidence: float = 0.6, size: int | None = None
    ) -> None:
        if not 0.2 <= min_confidence <= 1:
            raise InputError(f"the least confidence must be from 0.2 to 1; got {min_confidence}")
        if size is not None and size not in SIZES:
            raise InputError(f"the detection size must be from {SIZES[0]} to {SIZES[-1]} pixels; got {size}")
        self.model_file, self.min_confidence, self.size = model_file, min_confidence, size

    @cached_property
    def network(self) -> YuNet:
        """Opened on first use, since ready crops need none."""
        return YuNet(default_file() if self.model_file is None else Path(self.model_file))

    def __call__(self, image: np.ndarray, video: bool = False) -> list[Detection]:
        """The faces in an RGB image, from left to right."""
        return self.within(image, (0, 0, image.shape[1], image.shape[0]), self.scale_for(image, video))

    def scale_for(self, image: np.ndarray, video: bool) -> float:
        longer = max(image.shape[:2])
        return min(1, (self.size or (max(VIDEO_SIZE, VIDEO_SCALE * longer) if video else longer)) / longer)

    def within(self, image: np.ndarray, region: Region, scale: float) -> list[Detection]:
        """The faces that a search of `region` at `scale` shows, in the pixels of the whole image."""
        left, top = max(region[0], 0), max(region[1], 0)
        part = image[top : max(region[1] + region[3], 0), left : max(region[0] + region[2], 0)]
        if not part.size:
            return []
        rows = self._search(part, scale) + (left, top, 0, 0, left, top, left, top, 0)  # noqa: RUF005
        found = []
        for row in sorted(rows, key=lambda row: row[0] + row[2] / 2):
            x, y, width, height = (round(value) for value in row[:4])
            found.append(Detection((x, y, width, height), row[4:8].reshape(2, 2).round(), float(row[8])))
        return found

    def _search(self, image: np.ndarray, scale: float) -> np.ndarray:
        """The confident faces at this scale and at coarser ones, in the pixels of `image`."""
        small = scaled(image, scale)
        rows = self._scan(small)
        inside = ((centres(rows) >= 0) & (centres(rows) < small.shape[1::-1])).all(axis=1)
        rows = rows[(rows[:, 8] >= self.min_confidence) & inside]
        if min(small.shape[:2]) > 1.5 * LARGE_FACE:
            coarse = self._search(small, max(COARSE_STEP, COARSE_SIDE / min(small.shape[:2])))
            large = coarse[sides(coarse) > LARGE_FACE]
            rows = distinct(large, rows[~parts_of(large, rows)])
        rows[:, :8] *= np.tile(np.divide(image.shape[1::-1], small.shape[1::-1]), 4)
        return rows

    def _scan(self, image: np.ndarray) -> np.ndarray:
        """Every guess at one scale. An image that is too large is searched in halves."""
        if image.shape[0] * image.shape[1] <= MAX_TILE:
            return self.network(cv2.cvtColor(image, cv2.COLOR_RGB2BGR))
        axis = int(image.shape[0] > image.shape[1])  # 0 for x
        length = image.shape[1 - axis]
        # The halves overlap, so that a face on the cut is whole in the half that has its centre.
        middle, margin = length // 2, min(length // 8, round(0.6 * LARGE_FACE))
        found = []
        for start, stop, direction in ((0, middle + margin, 1), (middle - margin, length, -1)):
            half = self._scan(image[start:stop] if axis else image[:, start:stop])
            half[:, [axis, 4 + axis, 6 + axis]] += start
            found.append(half[direction * (centres(half)[:, axis] - middle) < margin / 4])
        together = np.concatenate(found)
        return distinct(together[np.argsort(-together[:, 8], kind="stable")])


def centres(rows: np.ndarray) -> np.ndarray:
    return rows[:, :2] + rows[:, 2:4] / 2


def sides(rows: np.ndarray) -> np.ndarray:
    return rows[:, 2:4].max(axis=1)


def parts_of(large: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Which rows are pieces of a large face. A face behind it, in a corner of its box, is not."""
    offsets = (centres(rows)[:, None] - centres(large)) / (large[:, 2:4] / 2)
    return (np.linalg.norm(offsets, axis=-1) < 1).any(axis=1)


def distinct(*groups: np.ndarray) -> np.ndarray:
    """The rows of all groups, with only the first of those that show the same face."""
    rows = np.concatenate(groups)
    order = list(range(len(rows), 0, -1))
    return rows[np.array(cv2.dnn.NMSBoxes(rows[:, :4].tolist(), order, 0, SAME_FACE), int)]
