"""What `predict` says of one face."""

import math
from typing import NamedTuple

import torch

from gazeops.models.geometry import angles_to_vectors

type Point = tuple[float, float]
type Vector = tuple[float, float, float]


class Face(NamedTuple):
    """Pixels are those of the upright image. In a photo the `smooth_` fields repeat the raw ones."""

    box: tuple[int, int, int, int]  # x, y, width, height
    yaw_deg: float
    pitch_deg: float
    confidence: float | None  # the detector's; None for a ready crop
    eye_centres: tuple[Point, Point] | None  # the image's left eye first; None if they were not sought
    track: int | None  # stays with the person through a video; None in a photo
    smooth_box: tuple[float, float, float, float]
    smooth_yaw_deg: float
    smooth_pitch_deg: float
    smooth_eye_centres: tuple[Point, Point] | None

    @property
    def vector(self) -> Vector:
        """The gaze as a unit vector: x to the image's right, y down, z away from the camera."""
        return _vector(self.yaw_deg, self.pitch_deg)

    @property
    def smooth_vector(self) -> Vector:
        return _vector(self.smooth_yaw_deg, self.smooth_pitch_deg)


def _vector(*degrees: float) -> Vector:
    x, y, z = angles_to_vectors(torch.tensor(list(map(math.radians, degrees)), dtype=torch.float64)).tolist()
    return x, y, z
