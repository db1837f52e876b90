"""Draws a cartoon portrait that looks in a given direction."""

import math
from typing import NamedTuple

import cv2
import numpy as np

SIDE = 256
SUBPIXEL_BITS = 4

SKINS = [(255, 226, 200), (243, 200, 164), (220, 168, 124), (178, 122, 82), (126, 84, 58), (96, 64, 48)]
HAIRS = [(34, 28, 28), (74, 48, 34), (122, 76, 42), (176, 86, 42), (222, 184, 108), (188, 188, 194)]
IRISES = [(84, 52, 30), (122, 84, 40), (56, 108, 164), (62, 122, 86), (92, 108, 122)]
WHITE, INK = (250, 250, 248), (28, 22, 24)

type Colour = tuple[float, ...] | np.ndarray


class Looks(NamedTuple):
    """What stays the same in every picture of one person."""

    skin: np.ndarray
    hair: np.ndarray
    iris: np.ndarray
    shirt: np.ndarray
    width: float
    eye_gap: float
    eye_size: float
    hair_length: float
    parting: float
    brow: float
    glasses: bool


def looks_of(person: int) -> Looks:
    random = np.random.default_rng([1, person])

    def pick(palette: list[tuple[int, int, int]]) -> np.ndarray:
        return np.array(palette[random.integers(len(palette))]) * random.uniform(0.93, 1.0)

    return Looks(
        skin=pick(SKINS),
        hair=pick(HAIRS),
        iris=pick(IRISES),
        shirt=random.uniform(50, 190, 3),
        width=random.uniform(0.33, 0.37),
        eye_gap=random.uniform(0.145, 0.16),
        eye_size=random.uniform(0.95, 1.05),
        hair_length=random.choice([0.0, 0.0, 0.3, 0.45]),
        parting=random.uniform(-0.2, 0.2),
        brow=random.uniform(0.012, 0.024),
        glasses=random.random() < 0.2,
    )


class Canvas:
    """Smooth shapes, in units of the picture's side and measured from the head's centre."""

    def __init__(self, image: np.ndarray, centre: np.ndarray, zoom: float) -> None:
        self.image, self.centre, self.zoom = image, centre, zoom

    def pixels(self, x: float, y: float) -> tuple[float, float]:
        return (self.centre[0] + x * self.zoom) * SIDE, (self.centre[1] + y * self.zoom) * SIDE

    def oval(
        self,
        at: tuple[float, float],
        radii: tuple[float, float],
        colour: Colour,
        arc: tuple[int, int] = (0, 360),
        line: float = 0,
        tilt: float = 0,
    ) -> None:
        """A filled ellipse, or its outline if `line` gives a width. Arcs run clockwise from the right."""
        centre = [round(value * 2**SUBPIXEL_BITS) for value in self.pixels(*at)]
        axes = [round(radius * self.zoom * SIDE * 2**SUBPIXEL_BITS) for radius in radii]
        width = max(1, round(line * SIDE)) if line else cv2.FILLED
        paint = [float(channel) for channel in colour]
        cv2.ellipse(self.image, centre, axes, tilt, *arc, paint, width, cv2.LINE_AA, SUBPIXEL_BITS)


def draw(person: int, picture: int, gaze: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An RGB portrait and its two eye centres. The same arguments give the same picture."""
    looks, random = looks_of(person), np.random.default_rng([2, picture])
    image = np.tile(random.integers(175, 240, 3, np.uint8), (SIDE, SIDE)).reshape(SIDE, SIDE, 3)
    canvas = Canvas(
        image, np.array([0.5, 0.52]) + random.uniform(-0.015, 0.015, 2), random.uniform(0.98, 1.04)
    )
    # As in life, the head follows the gaze only in part, so the eyes have to be read.
    x, y = -np.sin(0.5 * gaze + random.normal(0, 0.09, 2)) * (0.13, 0.11)
    draw_head(canvas, looks, x, y, smile=random.uniform(0.012, 0.05))
    eyes = [(x + side * looks.eye_gap, y - 0.02) for side in (-1, 1)]
    draw_eyes(canvas, looks, eyes, gaze)
    return cv2.convertScaleAbs(image, alpha=random.uniform(0.88, 1.03)), np.array(
        [canvas.pixels(*e) for e in eyes]
    )


def draw_head(canvas: Canvas, looks: Looks, x: float, y: float, smile: float) -> None:
    """Everything but the eyes, with the features moved by (x, y) as the head turns."""
    shade = looks.skin * (0.88, 0.82, 0.8)
    canvas.oval((-0.2 * x, -0.1), (looks.width + 0.045, 0.38), looks.hair)
    if looks.hair_length:
        canvas.oval((-0.2 * x, 0.08), (looks.width + 0.085, looks.hair_length + 0.06), looks.hair * 0.9)
    canvas.oval((0, 0.66), (0.46, 0.24), looks.shirt)
    canvas.oval((0, 0.38), (0.14, 0.14), shade)
    if not looks.hair_length:
        for side in (-1, 1):
            canvas.oval((side * looks.width - 0.3 * x, 0.04), (0.05, 0.075), shade)
    canvas.oval((0, 0), (looks.width, 0.41), looks.skin)
    for side in (-1, 1):
        canvas.oval((0.7 * x + side * 0.19, 0.14 + y), (0.055, 0.035), looks.skin * (1, 0.92, 0.92))
    for side in (-1, 1):
        at = (side * 0.16 + 0.3 * looks.parting, -0.31 + 0.3 * y)
        canvas.oval(at, (0.22 - side * 0.2 * looks.parting, 0.105), looks.hair, tilt=side * 32)
    canvas.oval((1.35 * x, 0.11 + 1.2 * y), (0.04, 0.026), shade * 0.9, arc=(10, 170), line=0.012)
    canvas.oval(
        (x, 0.235 + 0.7 * y), (0.085, smile), looks.skin * (0.7, 0.42, 0.45), arc=(10, 170), line=0.018
    )


def draw_eyes(canvas: Canvas, looks: Looks, eyes: list[tuple[float, float]], gaze: np.ndarray) -> None:
    yaw, pitch = gaze
    radii = (0.102 * looks.eye_size, 0.076 * looks.eye_size)
    balls = Canvas(np.full_like(canvas.image, WHITE[0]), canvas.centre, canvas.zoom)
    opening = Canvas(np.zeros((SIDE, SIDE), np.uint8), canvas.centre, canvas.zoom)
    for x, y in eyes:
        at = (x - 0.088 * math.cos(pitch) * math.sin(yaw), y - 0.08 * math.sin(pitch))
        balls.oval(at, (0.047, 0.047), looks.iris)
        balls.oval(at, (0.026, 0.026), INK)
        balls.oval((at[0] + 0.015, at[1] - 0.016), (0.009, 0.009), WHITE)
        opening.oval((x, y), radii, (255,))
    cv2.copyTo(balls.image, opening.image, canvas.image)
    for x, y in eyes:
        canvas.oval((x, y), radii, looks.skin * 0.6, line=0.008)
        canvas.oval((x, y), radii, INK, arc=(185, 355), line=0.012)
        canvas.oval((x, y - 0.085 - 0.03 * pitch), (0.09, 0.045), looks.hair * 0.75, (215, 325), looks.brow)
        if looks.glasses:
            canvas.oval((x, y), (0.132, 0.112), looks.shirt * 0.5, line=0.01)
    if looks.glasses:
        bridge = ((eyes[0][0] + eyes[1][0]) / 2, eyes[0][1])
        canvas.oval(bridge, (looks.eye_gap - 0.128, 0.015), looks.shirt * 0.5, (180, 360), 0.01)
