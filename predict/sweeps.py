"""Looks for faces that enter a video: on every few frames, and only where the picture has changed."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from gazeops.models.detector import Detection, Detector, Region
from gazeops.models.framing import Box
from gazeops.models.regions import whole
from gazeops.models.resize import scaled

FRAME_S = 0.03  # frames that lie further apart than this count for more than one
WHOLE_EVERY_S = 1.0
# In the pixels that the detector sees.
CELL = 8
MARGIN = 48
CHANGE = 8  # in the mean of a cell's red, green or blue; a camera's noise averages out far below it


class Sweep(NamedTuple):
    faces: Sequence[Detection] = ()  # seen whole in this frame
    hints: Sequence[Box] = ()  # places that deserve a close look


class Planner:
    """Call with one video's frames in order, for the region to search: None if no search is due."""

    def __init__(self, detector: Detector, every: int) -> None:
        self.detector, self.every = detector, every
        self.passed = 0
        self.last_s = self.whole_s = -math.inf
        self.cells = np.empty(0)  # each as it was when a search last had it

    def __call__(self, image: np.ndarray, time_s: float) -> Region | None:
        if self.every == 1:
            return whole(image)
        self.passed += 1
        if self.passed < self.every and time_s - self.last_s < self.every * FRAME_S:
            return None
        self.passed, self.last_s = 0, time_s
        scale = self.detector.scale_for(image, video=True)
        cells = scaled(scaled(image, scale), 1 / CELL)
        if cells.shape != self.cells.shape or time_s - self.whole_s >= WHOLE_EVERY_S:
            self.cells, self.whole_s = cells, time_s
            return whole(image)
        changed = cv2.absdiff(cells, self.cells).max(axis=2) > CHANGE
        x, y, width, height = cv2.boundingRect(changed.astype(np.uint8))
        if not width:
            return 0, 0, 0, 0
        self.cells[y : y + height, x : x + width] = cells[y : y + height, x : x + width]
        size = np.array(image.shape[1::-1])
        corners = np.array([[x, y], [x + width, y + height]]) * size / cells.shape[1::-1]
        start, stop = (corners + np.array([[-MARGIN], [MARGIN]]) / scale).clip(0, size).astype(int).tolist()
        return start[0], start[1], stop[0] - start[0], stop[1] - start[1]


def sweep(detector: Detector, image: np.ndarray, region: Region) -> Sweep:
    found = detector.within(image, region, detector.scale_for(image, video=True))
    uncut = [face for face in found if not _is_cut(face.box, region, image)]
    return Sweep(uncut, [face.box for face in found])


def _is_cut(box: Box, region: Region, image: np.ndarray) -> bool:
    """Whether the box comes near an edge of the region that is not the image's own."""
    for axis, length in enumerate(image.shape[1::-1]):
        start, stop, room = region[axis], region[axis] + region[axis + 2], 0.1 * box[axis + 2]
        if (start > 0 and box[axis] - room < start) or (
            stop < length and box[axis] + box[axis + 2] + room > stop
        ):
            return True
    return False
