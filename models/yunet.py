"""The YuNet face detector: where its file comes from, and how OpenCV runs it."""

import os
import threading
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from gazeops.errors import InputError

HUB_FILE = "opencv/face_detection_yunet", "face_detection_yunet_2023mar.onnx"
ERRORS_ONLY = 2  # a level of OpenCV's log
_log_level_lock = threading.Lock()


def default_file() -> Path:
    """The file that GAZEOPS_DETECTOR names, or else the makers' own, downloaded once."""
    if chosen := os.environ.get("GAZEOPS_DETECTOR"):
        return Path(chosen).expanduser()
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    # The file's name holds its version, so a copy at hand is never stale, and spares asking the hub.
    if isinstance(cached := try_to_load_from_cache(*HUB_FILE), str):
        return Path(cached)
    try:
        return Path(hf_hub_download(*HUB_FILE))
    except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
        raise InputError(
            f"the face detector, {'/'.join(HUB_FILE)}, could not be downloaded from Hugging Face. "
            "Name a copy of that file in GAZEOPS_DETECTOR or as --detector, or use --cropped."
        ) from error


class YuNet:
    """OpenCV's `FaceDetectorYN` on a model file. It may be called from many threads."""

    def __init__(self, file: Path) -> None:
        self.file = file
        try:
            self.model = np.fromfile(file, np.uint8)
        except OSError as error:
            raise InputError(f"cannot read the face detector's file {file}: {error.strerror}") from None
        self.per_thread = threading.local()
        self(np.zeros((64, 64, 3), np.uint8))

    def __call__(self, image: np.ndarray) -> np.ndarray:
        """A row for each face in a BGR image: x, y, width, height, the two eye centres, the confidence."""
        size = image.shape[1::-1]
        try:
            if not hasattr(self.per_thread, "network"):
                self.per_thread.network = self._new_network(size)
            self.per_thread.network.setInputSize(size)
            rows = self.per_thread.network.detect(image)[1]
        except cv2.error as error:
            raise InputError(f"{self.file} is not a YuNet model that OpenCV can run: {error.err}") from None
        return np.empty((0, 9)) if rows is None else rows[:, [*range(8), 14]].astype(np.float64)

    def _new_network(self, size: tuple[int, int]) -> cv2.FaceDetectorYN:
        # OpenCV 5 warns, for each thread's network, about a setting that its own detector makes.
        log: Any = getattr(cv2.utils, "logging", cv2)
        with _log_level_lock:
            level = log.setLogLevel(min(log.getLogLevel(), ERRORS_ONLY))
            try:
                # With any other top_k, the guesses past it would be dropped, and a crowd would lose faces.
                return cv2.FaceDetectorYN.create(
                    "onnx", self.model, np.empty(0, np.uint8), size, score_threshold=0.2, top_k=0
                )
            finally:
                log.setLogLevel(level)
