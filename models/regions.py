"""Finds the face in a ready crop, and cuts regions that are not square, for training and prediction alike."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gazeops.models.cutting import Cut, cut_photo, cut_region
from gazeops.models.framing import Box
from gazeops.models.resize import resize

# The detector: each face has a `box` and `eye_centres`.
type FindFaces = Callable[[np.ndarray], Sequence[Any]]


def face_in_crop(detector: FindFaces, crop: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """The box and eye centres of the face that fills a crop. The detector needs a margin to see it."""
    side, margin = 160, 48
    small = resize(crop, *(max(1, round(n * side / max(crop.shape[:2]))) for n in crop.shape[1::-1]))
    found = detector(np.pad(small, ((margin,) * 2, (margin,) * 2, (0, 0)), mode="edge"))
    if not found:
        return None
    face = max(found, key=lambda face: face.box[2] * face.box[3])
    scale = np.divide(crop.shape[1::-1], small.shape[1::-1])
    box = np.subtract(face.box, (margin, margin, 0, 0)) * np.tile(scale, 2)
    return box, (face.eye_centres - margin) * scale


def face_in_image(detector: FindFaces, image: np.ndarray, found: Sequence[Any]) -> Box | None:
    """The largest face of an image that may be a scene or a tight crop. `found` is `detector(image)`."""
    box = max((face.box for face in found), key=lambda box: box[2] * box[3], default=None)
    if box is None or max(box[2:]) > 0.6 * max(image.shape[:2]):
        closer = face_in_crop(detector, image)
        return box if closer is None else closer[0]
    return box


def whole(image: np.ndarray) -> tuple[int, int, int, int]:
    return 0, 0, image.shape[1], image.shape[0]


def cut_rectangle(
    image: np.ndarray, region: Box, eye_centres: np.ndarray | None, size: int, eye_aspect: float
) -> Cut:
    """The crops that a photo of just `region` would give."""
    square = cut_photo(image, region, eye_centres, size, eye_aspect)
    x, y, width, height = region
    face = cut_region(image, (x + width / 2, y + height / 2), (width, height), size)
    return square if face is None else square._replace(face=face)
