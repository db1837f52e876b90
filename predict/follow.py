"""Finds a video's known faces again in each frame, by a close look at where each should be.

The detector's time goes with the pixels that it sees, and it needs few for a face whose size is known.
"""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from gazeops.models.detector import Detection, Detector, parts_of
from gazeops.models.framing import Box
from gazeops.predict.sweeps import Sweep
from gazeops.predict.tracks import Tracks

# In the pixels that the detector sees. It works in steps of 32.
WINDOW, FACE = 128, 72
# In sides of the face.
SLACK = 0.15  # a window stays put while the face is this near, so that a still face gets the same box
REACH = 0.6


class Window(NamedTuple):
    """A square about the place of a face."""

    x: float
    y: float
    side: float  # the face's

    @classmethod
    def about(cls, box: Box) -> Self:
        return cls(box[0] + box[2] / 2, box[1] + box[3] / 2, max(box[2:]))

    def distance(self, box: Box) -> float:
        x, y, side = self.about(box)
        return max(math.hypot(x - self.x, y - self.y) / self.side, abs(math.log(side / self.side)))

    def face_in(self, image: np.ndarray, detector: Detector, scale: float | None = None) -> Detection | None:
        span = round(self.side * WINDOW / FACE)
        region = round(self.x - span / 2), round(self.y - span / 2), span, span
        near = detector.within(image, region, scale or WINDOW / span)
        face = min(near, key=lambda face: self.distance(face.box), default=None)
        return face if face and self.distance(face.box) <= REACH else None


type Sighting = tuple[Detection, Window]
type Place = tuple[Window, bool]  # and whether a face is likely there


class Follower:
    """Call with one video's frames in order, for their faces from left to right and their track numbers.

    Without `close_looks`, the faces are those of each frame's sweep.
    """

    def __init__(self, detector: Detector, pool: Executor, close_looks: bool) -> None:
        self.detector, self.pool, self.close_looks = detector, pool, close_looks
        self.tracks = Tracks()
        self.windows: dict[int, Window] = {}
        self.last_s = -math.inf

    def __call__(self, image: np.ndarray, time_s: float, sweep: Sweep) -> tuple[list[Detection], list[int]]:
        seen = [(face, Window.about(face.box)) for face in sweep.faces]
        if self.close_looks:
            found = self._look(image, list(self._places_at(time_s)), [])
            new = [(Window.about(box), True) for box in sweep.hints if _is_new(box, found)]
            found = self._look(image, new, found)
            seen = found + [sighting for sighting in seen if _is_new(sighting[0].box, found)]
            seen.sort(key=lambda sighting: Window.about(sighting[0].box).x)
        numbers = self.tracks.number(image, [face.box for face, _ in seen], time_s)
        windows = self.windows | {number: window for number, (_, window) in zip(numbers, seen, strict=True)}
        self.windows = {track.number: windows[track.number] for track in self.tracks.at(time_s)}
        self.last_s = time_s
        return [face for face, _ in seen], numbers

    def _places_at(self, time_s: float) -> Iterator[Place]:
        for track in self.tracks.at(time_s):
            window, box = self.windows[track.number], track.expected(time_s)
            yield window if window.distance(box) <= SLACK else Window.about(box), track.seen_s == self.last_s

    def _look(self, image: np.ndarray, places: list[Place], known: list[Sighting]) -> list[Sighting]:
        """The known faces, and those at the places that are not among them."""
        found, look = list(known), partial(self._look_closely, image)
        for sighting in self.pool.map(look, places) if len(places) > 1 else map(look, places):
            if sighting and _is_new(sighting[0].box, found):
                found.append(sighting)
        return found

    def _look_closely(self, image: np.ndarray, place: Place) -> Sighting | None:
        window, likely = place
        face = window.face_in(image, self.detector)
        if face is None and likely:  # a hard face may show only at the scale of the sweeps
            face = window.face_in(image, self.detector, self.detector.scale_for(image, video=True))
        if face and window.distance(face.box) > 2 * SLACK:  # the window may have cut it
            window = Window.about(face.box)
            face = window.face_in(image, self.detector) or face
        return (face, window) if face else None


def _is_new(box: Box, found: Sequence[Sighting]) -> bool:
    return not parts_of(np.array([face.box for face, _ in found]).reshape(-1, 4), np.array([box]))[0]
