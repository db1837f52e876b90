"""Gaze arrows on faces, and sheets of them. Images are uint8 RGB arrays of shape [H, W, 3]."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

PREDICTED = (255, 60, 40)
LABEL = (0, 200, 90)
TILE, GAP, CAPTION = 160, 4, 18
SUBPIXEL_BITS = 4

type Numbers = Sequence[float] | np.ndarray


def draw_gaze(
    image: np.ndarray,
    angles: Numbers,
    box: Numbers | None = None,
    colour: tuple[int, int, int] = PREDICTED,
    origin: Numbers | None = None,
    label: str = "",
) -> None:
    """Draws the gaze (yaw, pitch in radians) in place, from `origin` or else the centre of the box.

    The box is x, y, width, height; with none, the image is the face. A look into the camera is a dot.
    `label` is written at the arrow's tip.
    """
    x, y, width, height = (0, 0, image.shape[1], image.shape[0]) if box is None else box
    side = max(width, height)
    line = max(1, round(side / 70))
    yaw, pitch = angles
    if box is not None:
        corner = (round(x), round(y))
        cv2.rectangle(image, corner, (round(x + width), round(y + height)), colour, max(1, line // 2))
    if not (math.isfinite(yaw) and math.isfinite(pitch)):
        return
    start = np.array([x + width / 2, y + height / 2] if origin is None else origin)
    reach = side * (0.48 if box is None else 0.9)
    end = start - reach * np.array([math.cos(pitch) * math.sin(yaw), math.sin(pitch)])
    tail, tip = (np.round(point * 2**SUBPIXEL_BITS).astype(int).tolist() for point in (start, end))
    # The white rim keeps the arrow visible on any background.
    for paint, thickness in (((255, 255, 255), line + 2), (colour, line)):
        cv2.arrowedLine(image, tail, tip, paint, thickness, cv2.LINE_AA, SUBPIXEL_BITS, tipLength=0.25)
    if label:
        _write_beyond(image, label, start, end, max(0.4, side / 250), colour)


def _write_beyond(
    image: np.ndarray,
    text: str,
    tail: np.ndarray,
    tip: np.ndarray,
    scale: float,
    colour: tuple[int, int, int],
) -> None:
    """On a patch of colour past the arrow's tip, or above a dot. It is kept inside the image."""
    font, thickness, rim = cv2.FONT_HERSHEY_SIMPLEX, max(1, round(2 * scale)), round(4 * scale)
    size = np.add(cv2.getTextSize(text, font, scale, thickness)[0], 2 * rim)
    way = tip - tail - np.array([0, rim])
    centre = tip + way / max(np.abs(way).max(), 1e-6) * (size / 2 + 2 * rim)
    corner = np.minimum(centre - size / 2, image.shape[1::-1] - size)
    left, top = corner.clip(0).astype(int).tolist()
    right, bottom = left + int(size[0]), top + int(size[1])
    cv2.rectangle(image, (left, top), (right, bottom), colour, cv2.FILLED)
    cv2.putText(image, text, (left + rim, bottom - rim), font, scale, (255, 255, 255), thickness, cv2.LINE_AA)


def sample_sheet(
    faces: Sequence[np.ndarray] | np.ndarray,
    labels: np.ndarray | None = None,
    predictions: np.ndarray | None = None,
    captions: Sequence[str] | None = None,
    columns: int = 6,
) -> np.ndarray:
    """A grid of faces with the labelled gaze in green and the predicted one in red."""
    columns = max(1, min(columns, len(faces)))
    across, down = TILE + GAP, TILE + GAP + (0 if captions is None else CAPTION)
    sheet = np.full((math.ceil(len(faces) / columns) * down + GAP, columns * across + GAP, 3), 255, np.uint8)
    for index, face in enumerate(faces):
        tile = np.full((down - GAP, TILE, 3), 255, np.uint8)
        smoothing = cv2.INTER_AREA if len(face) > TILE else cv2.INTER_CUBIC
        tile[:TILE] = cv2.resize(np.ascontiguousarray(face), (TILE, TILE), interpolation=smoothing)
        for angles, colour in ((labels, LABEL), (predictions, PREDICTED)):
            if angles is not None:
                draw_gaze(tile[:TILE], angles[index], colour=colour)
        if captions is not None:
            at = (2, TILE + CAPTION - 5)
            cv2.putText(
                tile, captions[index], at, cv2.FONT_HERSHEY_SIMPLEX, 0.4, (40, 40, 40), 1, cv2.LINE_AA
            )
        top, left = GAP + index // columns * down, GAP + index % columns * across
        sheet[top : top + len(tile), left : left + TILE] = tile
    return sheet


def png_bytes(image: np.ndarray) -> bytes:
    return cv2.imencode(".png", cv2.cvtColor(image, cv2.COLOR_RGB2BGR))[1].tobytes()
