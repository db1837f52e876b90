"""Gives each person in a video a number, by where a face is heading and by what it looks like."""

from collections import deque
from collections.abc import Sequence
from itertools import count

import numpy as np

from gazeops.models.cutting import cut_region
from gazeops.models.detector import centres, sides
from gazeops.models.framing import Box

LONGEST_GAP_S = 1.0
MOTION_S = 0.5  # the velocity is taken over this long, since a box wavers while another face covers it
LOOKS_SIZE = 6  # pixels along each side of the thumbnail: colours and shading, but little of the pose
LOOKS_MEMORY = 0.8
# Each of these costs 1 in a match.
SHIFT_SIDES = 0.5  # plus DRIFT_SIDES for each second out of sight
DRIFT_SIDES = 1.5
SIZE_RATIO = 1.5
LOOKS_LEVELS = 15
MOST_COST = 5


class Track:
    def __init__(self, number: int, box: np.ndarray, looks: np.ndarray, time_s: float) -> None:
        self.number, self.box, self.looks, self.seen_s = number, box, looks, time_s
        self.path = deque([(time_s, *centres(box[None])[0])])
        self.velocity = np.zeros(2)

    def expected(self, time_s: float) -> np.ndarray:
        return self.box + np.pad(self.velocity * (time_s - self.seen_s), (0, 2))

    def see(self, box: np.ndarray, looks: np.ndarray, time_s: float) -> None:
        self.box, self.seen_s = box, time_s
        self.looks = LOOKS_MEMORY * self.looks + (1 - LOOKS_MEMORY) * looks
        self.path.append((time_s, *centres(box[None])[0]))
        while len(self.path) > 2 and self.path[0][0] < time_s - MOTION_S:
            self.path.popleft()
        # The slope of the straight line that fits the path best.
        offsets = np.array(self.path) - np.mean(self.path, axis=0)
        self.velocity = offsets[:, 0] @ offsets[:, 1:] / (offsets[:, 0] @ offsets[:, 0])


class Tracks:
    """The people of one video. Times must rise from frame to frame."""

    def __init__(self) -> None:
        self.tracks: list[Track] = []
        self.numbers = count()

    def at(self, time_s: float) -> list[Track]:
        """Those that may still be there, the last seen first."""
        kept = (track for track in self.tracks if time_s - track.seen_s <= LONGEST_GAP_S)
        self.tracks = sorted(kept, key=lambda track: -track.seen_s)
        return self.tracks

    def number(self, image: np.ndarray, found: Sequence[Box], time_s: float) -> list[int]:
        """The number of each of a frame's faces."""
        boxes = np.array(found, float).reshape(-1, 4)
        looks = [_looks(image, box) for box in boxes]
        matches = _match(self.at(time_s), boxes, looks, time_s)
        for index, box in enumerate(boxes):
            if index in matches:
                matches[index].see(box, looks[index], time_s)
            else:
                matches[index] = Track(next(self.numbers), box, looks[index], time_s)
                self.tracks.append(matches[index])
        return [matches[index].number for index in range(len(boxes))]


def _looks(image: np.ndarray, box: np.ndarray) -> np.ndarray:
    """The middle of the face, without the background in the box's corners."""
    inner = cut_region(image, centres(box[None])[0], 0.8 * box[2:], LOOKS_SIZE)
    return np.zeros(3 * LOOKS_SIZE**2) if inner is None else inner.ravel().astype(float)


def _match(
    tracks: list[Track], boxes: np.ndarray, looks: list[np.ndarray], time_s: float
) -> dict[int, Track]:
    """The pairs that cost least together, by the face's index."""
    if not (tracks and len(boxes)):
        return {}
    from scipy.optimize import linear_sum_assignment
    from scipy.spatial.distance import cdist

    last = np.array([track.box for track in tracks])
    expected = np.array([track.expected(time_s) for track in tracks])
    gaps = np.array([time_s - track.seen_s for track in tracks])
    reach = sides(last) * (SHIFT_SIDES + DRIFT_SIDES * gaps)
    # Someone out of sight has most likely gone on, but may have stopped.
    went_on, stopped = (cdist(centres(boxes), centres(place)) / reach for place in (expected, last))
    cost = np.minimum(went_on, stopped + 0.5)
    cost += np.abs(np.log(sides(boxes)[:, None] / sides(last))) / np.log(SIZE_RATIO)
    cost += cdist(looks, [track.looks for track in tracks], "cityblock") / (len(looks[0]) * LOOKS_LEVELS)
    pairs = zip(*linear_sum_assignment(np.minimum(cost, MOST_COST)), strict=True)
    return {int(face): tracks[track] for face, track in pairs if cost[face, track] < MOST_COST}
