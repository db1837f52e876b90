"""`predict` on a video, and its model on one face: `python -m gazeops.benchmarks.video CHECKPOINT...`."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import typer

from gazeops.models.resize import resize
from gazeops.predict import Predictor, predict
from gazeops.predict.video_copy import VideoCopy
from gazeops.timing import time_in_turns
from gazeops.train.data import open_dataset

FPS = 30
CPU = torch.device("cpu")  # for the timer: every call here ends with its results on the CPU


def write_video(path: Path, frames: int, height: int, pan: bool) -> np.ndarray:
    """One generated face, half as high as the 16:9 picture, that sways. Returns the last frame.

    With `pan` the background moves too, so that all of the picture has to be searched for new faces.
    """
    side, width = height // 2, height * 16 // 9
    face = open_dataset("generated:10").cut(0, side).face
    background = resize(np.random.default_rng(0).integers(60, 200, (9, 16, 3), np.uint8), width, height)
    video = VideoCopy(path, background, FPS)
    for index in range(frames):
        image = np.roll(background, pan * index * height // 90, axis=1)
        left = round((width - side) / 2 + side / 4 * np.sin(2 * index / FPS))
        image[side // 2 : side // 2 + side, left : left + side] = face
        video.write(image, index / FPS, 1 / FPS)
    video.close()
    return image


def main(
    checkpoints: list[Path],
    frames: int = 150,
    height: int = 720,
    pan: bool = False,
    rounds: int = 3,
    device: str = "auto",
) -> None:
    """Time checkpoints and exported files, in turns, on a generated video with one face."""
    predictors = {path: Predictor(path, device) for path in checkpoints}
    with tempfile.TemporaryDirectory() as folder:
        image = write_video(video := Path(folder, "video.mp4"), frames, height, pan)
        one_face: dict[Path, Callable[[], object]] = {}
        ways: dict[tuple[Path, str], Callable[[], object]] = {}
        for path, predictor in predictors.items():
            one_face[path] = partial(predictor.estimate, predictor.locate(image)[:1])
            assert len(one_face[path]()) == 1  # type: ignore[arg-type]
            run = partial(predict, predictor, video, folder, overwrite=True)
            ways[path, "table only"], ways[path, "with the copy"] = partial(run, draw=False), run
        for path, timing in time_in_turns(one_face, CPU, rounds=15, turn_ms=100).items():
            print(f"{path}, the model on one face: {timing.median_ms:.1f} ms")
        for (path, way), timing in time_in_turns(ways, CPU, rounds).items():
            print(f"{path}, {way}: {1000 * frames / timing.median_ms:.1f} frames a second")


if __name__ == "__main__":
    typer.run(main)
