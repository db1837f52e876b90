"""How a model's training crops were cut, so that evaluation and prediction can cut theirs alike."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

type Box = Sequence[float] | np.ndarray  # x, y, width and height, in pixels
# Distances between placements, in sides of the face.
SAME = 0.1  # the detector's own box wanders this much
ALIKE = 0.3  # a model bears this much; crops that differ by more among themselves show whole scenes


@dataclass(frozen=True)
class Placement:
    """Where the detector's box lies in a crop. The default is the square about that box."""

    x: float = 0.5  # the box's centre, as shares of the crop's width and height
    y: float = 0.5
    size: float = 1.0  # the box's longer side over the crop's
    aspect: float = 1.0  # the crop's width over its height, before it is resized to a square
    spread: float = 0.0  # for a set of crops: how far nine in ten of them lie from this, their median

    @classmethod
    def of(cls, face: Box, crop: Box) -> Self:
        x, y = ((face[i] + face[i + 2] / 2 - crop[i]) / crop[i + 2] for i in (0, 1))
        return cls(float(x), float(y), float(max(face[2:]) / max(crop[2:])), float(crop[2] / crop[3]))

    @classmethod
    def typical(cls, crops: Sequence["Placement"]) -> Self:
        x, y, size, aspect = np.median([(c.x, c.y, c.size, c.aspect) for c in crops], axis=0).tolist()
        spread = np.quantile([cls(x, y, size, aspect).distance(crop) for crop in crops], 0.9)
        return cls(*(round(value, 3) for value in (x, y, size, aspect, float(spread))))

    @property
    def steady(self) -> bool:
        """Whether the crops follow the face, as ready face crops do and photos of a scene do not."""
        return self.spread <= ALIKE and self.size >= 0.3

    def distance(self, other: "Placement") -> float:
        shift = max(abs(other.x - self.x), abs(other.y - self.y)) / self.size
        return max(shift, abs(math.log(other.size / self.size)), abs(math.log(other.aspect / self.aspect)))

    def admits(self, other: "Placement") -> bool:
        """Whether `other` could be one of the crops that this placement sums up."""
        if self.steady:
            return self.distance(other) <= max(self.spread, SAME) + SAME
        # In a scene the face may be anywhere, but its size and the picture's shape have to be familiar.
        centred = Placement(self.x, self.y, other.size, other.aspect)
        return self.distance(centred) <= min(self.spread, 2 * ALIKE) + SAME

    def describe(self) -> str:
        return (
            f"the face is {self.size:.0%} of a {self.aspect:.2f}:1 picture's longer side "
            f"(centre at {self.x:.0%}, {self.y:.0%})"
        )

    def face_in(self, crop: Box) -> np.ndarray:
        """The square about the face that has this placement in `crop`."""
        side = self.size * max(crop[2:])
        return np.array(
            [crop[0] + self.x * crop[2] - side / 2, crop[1] + self.y * crop[3] - side / 2, side, side]
        )

    def crop_about(self, face: Box) -> np.ndarray:
        """The region of a photo in which `face` has this placement."""
        extent = max(face[2:]) / self.size * np.minimum(1, (self.aspect, 1 / self.aspect))
        corner = np.add(face[:2], np.divide(face[2:], 2)) - extent * (self.x, self.y)
        return np.concatenate([corner, extent])


@dataclass(frozen=True)
class Framing:
    """What a checkpoint says of its training crops."""

    crop_size: int
    camera_normalised: bool = False
    eye_aspect: float = 1.0
    # A square about a face box, or the whole of an image that came with no box. Version-1 files do not say.
    cut: Literal["box", "image", "unknown"] = "box"
    placement: Placement | None = None  # None where the detector has not measured it
    drawn: bool = False  # the faces were generated drawings

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`."""
        placement = stored.get("placement")
        return cls(**{**stored, "placement": Placement(**placement) if placement else None})
