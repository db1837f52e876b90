"""A camera's newest picture. Those that nobody asked for in time are dropped, so a slow reader never lags."""

import threading
import time
from collections.abc import Generator

import cv2
import numpy as np

from gazeops.errors import InputError

USUAL_FPS = 30  # for a camera that states none


def newest_pictures(number: int) -> Generator[tuple[np.ndarray, float, float], None, None]:
    """RGB pictures, each with the seconds from the camera's opening to its arrival, and the stated rate."""
    capture = cv2.VideoCapture(number)
    stated, began = capture.get(cv2.CAP_PROP_FPS), time.monotonic()
    newest: list[tuple[np.ndarray, float]] = []  # one at most
    news, over = threading.Condition(), threading.Event()

    def keep_reading() -> None:
        # Left alone, the driver would queue pictures and hand out the oldest.
        try:
            while not over.is_set() and (image := capture.read()[1]) is not None:
                with news:
                    newest[:] = [(image, time.monotonic() - began)]
                    news.notify()
        finally:
            capture.release()
            with news:
                over.set()
                news.notify()

    reader, count = threading.Thread(target=keep_reading, daemon=True), 0
    reader.start()
    try:
        while True:
            with news:
                news.wait_for(lambda: newest or over.is_set())
                if not newest:
                    cause = f"stopped after {count:,} frames" if count else "is absent or in use"
                    raise InputError(f"camera:{number} {cause}")
                image, time_s = newest.pop()
            yield cv2.cvtColor(image, cv2.COLOR_BGR2RGB), time_s, stated if 0 < stated < 1000 else USUAL_FPS
            count += 1
    finally:
        over.set()
        reader.join()
