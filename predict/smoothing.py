"""Steadies each track's angles and box with the 1€ filter (Casiez, Roussel and Vogel, 2012)."""

import math
from dataclasses import dataclass

import numpy as np

from gazeops.errors import InputError
from gazeops.predict.faces import Face
from gazeops.predict.tracks import LONGEST_GAP_S

SPEED_CUTOFF_HZ = 1.0
# A box that moves by its own side counts as much as a turn of this many degrees.
SIDE_DEG = 150


@dataclass(frozen=True)
class Smoothing:
    """A low-pass filter whose cutoff is `min_cutoff_hz` + (speed / `speed_deg_s`)² Hz.

    The paper's cutoff grows in proportion to the speed. The square lets less noise through at the same lag.
    """

    min_cutoff_hz: float = 0.1
    speed_deg_s: float = 60

    def __post_init__(self) -> None:
        if not (0 < self.min_cutoff_hz < math.inf and self.speed_deg_s > 0):
            raise InputError(f"smoothing needs a cutoff above 0, and a speed too; got {self}")


class OneEuro:
    """Filters numbers that move together, so that all of them lag alike."""

    def __init__(self, smoothing: Smoothing, value: np.ndarray) -> None:
        self.smoothing, self.value = smoothing, value
        self.velocity = np.zeros_like(value)
        self.count = 1

    def step(self, change: np.ndarray, elapsed_s: float, degrees_per_unit: float = 1) -> np.ndarray:
        """`change` leads from the filter's value to the new measurement."""

        def weight(cutoff_hz: float) -> float:
            return 1 / (1 + 1 / (2 * math.pi * cutoff_hz * elapsed_s))

        self.velocity += weight(SPEED_CUTOFF_HZ) * (change / elapsed_s - self.velocity)
        speed = float(np.abs(self.velocity).max()) * degrees_per_unit
        cutoff_hz = self.smoothing.min_cutoff_hz + (speed / self.smoothing.speed_deg_s) ** 2
        # It starts as a plain mean, or the first measurement's noise would take seconds to fade.
        self.count += 1
        self.value = self.value + max(weight(cutoff_hz), 1 / self.count) * change
        return self.value


class Smoother:
    """Call with the faces of one video's frames, in order."""

    def __init__(self, smoothing: Smoothing) -> None:
        self.smoothing = smoothing
        self.filters: dict[int | None, tuple[float, OneEuro, OneEuro]] = {}  # last time, angles, places

    def __call__(self, faces: list[Face], time_s: float) -> list[Face]:
        self.filters = {key: kept for key, kept in self.filters.items() if time_s - kept[0] <= LONGEST_GAP_S}
        return [self._smooth(face, time_s) for face in faces]

    def _smooth(self, face: Face, time_s: float) -> Face:
        angles = np.array([face.yaw_deg, face.pitch_deg], float)
        places = np.array([*face.box, *np.ravel(face.eye_centres or ())], float)
        if face.track not in self.filters:
            self.filters[face.track] = (
                time_s,
                OneEuro(self.smoothing, angles),
                OneEuro(self.smoothing, places),
            )
            return face
        last_s, of_angles, of_places = self.filters[face.track]
        self.filters[face.track] = time_s, of_angles, of_places
        # From 179° to -179° is a short way.
        yaw, pitch = _wrapped(of_angles.step(_wrapped(angles - of_angles.value), time_s - last_s)).tolist()
        per_pixel = SIDE_DEG / max(face.box[2:])
        x, y, width, height, *eyes = of_places.step(
            places - of_places.value, time_s - last_s, per_pixel
        ).tolist()
        return face._replace(
            smooth_box=(x, y, width, height),
            smooth_yaw_deg=yaw,
            smooth_pitch_deg=pitch,
            smooth_eye_centres=((eyes[0], eyes[1]), (eyes[2], eyes[3])) if eyes else None,
        )


def _wrapped(degrees: np.ndarray) -> np.ndarray:
    return (degrees + 180) % 360 - 180
