"""Cuts faces and eyes from images, for training and prediction alike."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from gazeops.errors import InputError
from gazeops.models.preprocess import EYE_SIZE
from gazeops.models.resize import resize

EYE_WIDTH = 0.3  # of the face crop's side
STRIP_ASPECT = 36 / 60  # height over width of the eye strips that the public data sets use

type Numbers = Sequence[float] | np.ndarray


class Cut(NamedTuple):
    face: np.ndarray  # [size, size, 3] RGB
    eyes: np.ndarray | None  # [2, 56, 56] grey; the image's left eye first


def cut_region(image: np.ndarray, centre: Numbers, extent: Numbers, size: int) -> np.ndarray | None:
    """The region about `centre` as a square, black past the image's edge; None if it misses the image."""
    inside, target = [], []
    for middle, span, limit in zip(centre, extent, image.shape[1::-1], strict=True):
        length = max(1, round(span))
        start = math.floor(middle - length / 2 + 0.5)
        low, high = max(start, 0), min(start + length, limit)
        inside.append(slice(low, high))
        target.append(slice(round((low - start) * size / length), round((high - start) * size / length)))
    width, height = (part.stop - part.start for part in target)
    if width <= 0 or height <= 0:
        return None
    crop = np.zeros((size, size, 3), np.uint8)
    crop[target[1], target[0]] = resize(image[inside[1], inside[0]], width, height)
    return crop


def cut_face(image: np.ndarray, box: Numbers | None, size: int) -> np.ndarray:
    """A square of the box's longer side about its centre. With no box, the image is the crop."""
    if box is None:
        return resize(image, size, size)
    x, y, width, height = box
    side = max(width, height)
    face = cut_region(image, (x + width / 2, y + height / 2), (side, side), size)
    if face is None:
        raise InputError(f"the face box lies outside the image of {image.shape[1]}×{image.shape[0]} pixels")
    return face


def finish_eye(region: np.ndarray | None) -> np.ndarray:
    """56×56 and grey; the model equalises it. An eye that cannot be seen is black."""
    if region is None:
        return np.zeros((EYE_SIZE, EYE_SIZE), np.uint8)
    return cv2.cvtColor(resize(region, EYE_SIZE, EYE_SIZE), cv2.COLOR_RGB2GRAY)


def cut_eye(image: np.ndarray, centre: Numbers, width: float, aspect: float) -> np.ndarray:
    seen = np.isfinite(centre).all()
    return finish_eye(cut_region(image, centre, (width, width * aspect), EYE_SIZE) if seen else None)


def cut_photo(
    image: np.ndarray, box: Numbers | None, eye_centres: np.ndarray | None, size: int, eye_aspect: float = 1.0
) -> Cut:
    """A face from its box (x, y, width, height) and its eyes from their [2, 2] centres, all in pixels."""
    face = cut_face(image, box, size)
    if eye_centres is None:
        return Cut(face, None)
    side = max(image.shape[:2] if box is None else box[2:])
    return Cut(face, np.stack([cut_eye(image, at, EYE_WIDTH * side, eye_aspect) for at in eye_centres]))
