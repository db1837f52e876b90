"""Pictures that a program hands over, one at a time or as the frames of a video."""

import math
from collections.abc import Generator, Iterable
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from gazeops.errors import InputError
from gazeops.predict.sources import Frame, Source

type Picture = np.ndarray | Image.Image
type Pictures = Iterable[Picture | tuple[float, Picture]]  # each may come after its time in seconds
GIVEN = Source("video", "frames", Path("frames"))


def as_rgb(image: Picture) -> np.ndarray:
    if isinstance(image, Image.Image) and not image.mode.startswith(("I", "F")):  # those have over 8 bits
        image = image.convert("RGB")
    given = np.asarray(image)
    array = np.atleast_3d(given)
    if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] not in (1, 3, 4) or not array.size:
        raise InputError(f"an image must be uint8 [H, W, 3] in RGB, or grey; got {array.dtype} {given.shape}")
    return np.ascontiguousarray(array.repeat(3, axis=2) if array.shape[2] == 1 else array[..., :3])


def is_one_picture(given: Any) -> bool:
    """Such an array is iterable too, and its rows would pass for grey frames."""
    shape: tuple[int, ...] = getattr(given, "shape", ())
    return isinstance(given, Image.Image) or len(shape) == 2 or (len(shape) == 3 and shape[2] in (1, 3, 4))


def given_frames(pictures: Pictures, fps: float) -> Generator[Frame, None, None]:
    if not 0 < fps < math.inf:
        raise InputError(f"fps must be above 0; got {fps}")
    last_s = -math.inf
    for index, item in enumerate(pictures):
        time_s, picture = item if isinstance(item, tuple) and len(item) == 2 else (index / fps, item)
        # OpenCV's read() gives (True, picture), and a bool is a number.
        if isinstance(time_s, bool) or not isinstance(time_s, Real) or not last_s < time_s < math.inf:
            raise InputError(
                f"frame {index:,} must be a picture or (seconds, picture), with times that rise; "
                f"its time is {time_s!r:.40}"
            )
        last_s = float(time_s)
        yield Frame(GIVEN, index, last_s, fps, as_rgb(picture), duration_s=1 / fps)  # type: ignore[arg-type]
