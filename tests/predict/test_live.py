"""Cameras, frames that a program hands over, and the preview window."""

import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from gazeops.errors import InputError
from gazeops.predict import Predictor, outputs, predict, sources
from gazeops.predict.camera import newest_pictures
from tests.predict.clips import read_clip
from tests.predict.test_video import FACES, write_video
from tests.predict.tiny import rows_in, scene, tiny_model

SCENES = [scene(0), scene(1)]


@pytest.fixture
def predictor():
    return Predictor(tiny_model("l2cs"), batch_size=3)


class Camera:
    """Stands in for cv2.VideoCapture, and marks each picture with its number.

    Whenever a frame is wanted, `burst` pictures have arrived since the last: no test depends on a clock.
    """

    def __init__(self, monkeypatch, faces, burst=1):
        self.faces, self.taken, self.released = faces, 0, False
        self.allowed, self.waiting = threading.Semaphore(1), threading.Semaphore(0)
        monkeypatch.setattr(cv2, "VideoCapture", lambda _number: self)

        def paced(number):
            pictures = newest_pictures(number)
            try:
                for picture in pictures:
                    yield picture
                    self.waiting.acquire()
                    for _ in range(burst):
                        self.allowed.release()
                        assert self.waiting.acquire(timeout=60)
                    self.waiting.release()
            finally:
                self.allowed.release(len(faces) + 1)
                pictures.close()

        monkeypatch.setattr(sources, "newest_pictures", paced)

    def get(self, _property):
        return 20

    def read(self):
        if self.taken:
            self.waiting.release()  # the last picture has been stored
        self.allowed.acquire()
        if self.taken == len(self.faces):
            return False, None
        image = SCENES[self.faces[self.taken]][..., ::-1].copy()
        image[0, 0], self.taken = self.taken, self.taken + 1
        return True, image

    def release(self):
        self.released = True
        self.waiting.release(100)


def test_a_camera_runs_until_its_limit_or_ctrl_c(tmp_path, predictor, monkeypatch):
    camera = Camera(monkeypatch, FACES)
    assert predict(predictor, "camera:2", tmp_path / "limit", max_frames=4).frames == 4
    assert camera.released
    Camera(monkeypatch, FACES)
    assert [frame.index for frame in predictor.stream(2, max_frames=2)] == [0, 1]
    Camera(monkeypatch, [])
    with pytest.raises(InputError, match="camera:0 is absent"):
        predict(predictor, "camera", tmp_path / "absent")

    Camera(monkeypatch, FACES)
    assert predict(predictor, "camera:2", tmp_path / "unplugged").problems == [
        "camera:2 stopped after 10 frames"
    ]
    with pytest.raises(InputError, match="no file or folder '2'; for a camera, write camera:2"):
        predict(predictor, "2", tmp_path / "mistyped")

    def interrupt(frame, rows_of=outputs.rows_of):
        if frame.index == 6:
            raise KeyboardInterrupt
        return rows_of(frame)

    monkeypatch.setattr(outputs, "rows_of", interrupt)
    camera = Camera(monkeypatch, FACES)
    assert predict(predictor, "camera:2", tmp_path / "out").frames == 6
    assert camera.released
    assert [(row["source"], row["frame"]) for row in rows_in(tmp_path / "out")] == [
        ("camera:2", n) for n in "013"
    ]
    assert len(read_clip(tmp_path / "out/camera2.gaze.mp4")[0]) == 7
    with pytest.raises(KeyboardInterrupt):
        predict(predictor, write_video(tmp_path / "a.avi", FACES), tmp_path / "file")


def test_a_slow_reader_gets_the_cameras_newest_picture(tmp_path, predictor, monkeypatch):
    camera, lags = Camera(monkeypatch, [1] * 40, burst=5), []
    numbers = [int(frame.image[0, 0, 0]) for frame in predictor.stream("camera", max_frames=4)]
    assert numbers == [0, 5, 10, 15]

    def note_lag(frame):
        lags.append(camera.taken - 1 - int(frame.image[0, 0, 0]))
        return []

    camera = Camera(monkeypatch, [1] * 40, burst=5)
    monkeypatch.setattr(outputs, "rows_of", note_lag)
    predict(predictor, "camera", tmp_path, max_frames=4)
    assert lags == [0] * 4


def test_each_frame_of_a_generator_is_answered_before_the_next_is_taken(predictor):
    buffer, taken = SCENES[0].copy(), []

    def frames():
        for count in [1, 1, 0, 1]:
            buffer[:] = SCENES[count]  # as camera libraries use their memory again
            taken.append(count)
            yield buffer

    seen = [(len(taken), f.time_s, [x.track for x in f.faces]) for f in predictor.stream(frames(), fps=20)]
    assert seen == [(1, 0, [0]), (2, 0.05, [0]), (3, 0.1, []), (4, 0.15, [0])]


def test_stream_takes_lists_arrays_pillows_images_and_times(predictor):
    images = [SCENES[count] for count in (0, 1, 1)]
    expected = [frame.faces for frame in predictor.stream(images)]
    assert list(map(len, expected)) == [0, 1, 1]
    for same in (np.stack(images), [Image.fromarray(image).convert("RGBA") for image in images]):
        assert [frame.faces for frame in predictor.stream(same)] == expected
    assert [frame.time_s for frame in predictor.stream(zip([5, 5.5, 7], images, strict=True))] == [5, 5.5, 7]
    assert len(list(predictor.stream(iter(images), max_frames=2))) == 2
    assert list(predictor.stream([])) == []


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        (SCENES[1], "call the predictor itself"),
        ([SCENES[0], None], "must be uint8"),
        ([SCENES[0] / 255], "must be uint8"),
        ([(True, SCENES[0])], "frame 0 must be a picture or"),
        ([(1, SCENES[0]), (1, SCENES[0])], "frame 1 .* times that rise"),
        ([__file__, SCENES[0]], "must be a path or a camera; got ndarray"),
    ],
)
def test_frames_are_checked(predictor, inputs, cause):
    with pytest.raises(InputError, match=cause):
        list(predictor.stream(inputs))


def test_without_a_display_or_a_folder_nothing_is_done(tmp_path, predictor, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    video = write_video(tmp_path / "a.avi", [1])
    with pytest.raises(InputError, match=r"--show (cannot open a window|needs Python's tkinter)"):
        predict(predictor, video, tmp_path / "out", show=True)
    with pytest.raises(InputError, match="give --out"):
        predict(predictor, video)
    assert list(tmp_path.iterdir()) == [video]


def test_the_window_shows_the_arrows_and_q_ends_the_run(tmp_path):
    pytest.importorskip("tkinter")
    if not shutil.which("Xvfb"):
        pytest.skip("Xvfb is not installed")
    write_video(tmp_path / "a.avi", [1] * 20)
    screen = ["Xvfb", "-displayfd", "1", "-nolisten", "tcp", "-screen", "0", "320x240x24"]
    with subprocess.Popen(screen, stdout=subprocess.PIPE, text=True) as server:
        try:
            # In a process of its own: Tk ends the one whose display goes away.
            environment = os.environ | {"DISPLAY": f":{server.stdout.readline().strip()}"}
            command = [sys.executable, "-m", "tests.predict.watch_window", tmp_path]
            subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], check=True, timeout=300)
        finally:
            server.terminate()
    assert [row["frame"] for row in rows_in(tmp_path / "out")] == ["0", "1", "2"]
    copy = read_clip(tmp_path / "out/a.gaze.mp4")[0]
    shown = np.asarray(Image.open(tmp_path / "screen.png"))[:192, :192].astype(int)
    assert len(copy) == 3
    assert np.abs(shown - copy[2]).mean() < 5
    assert (np.abs(shown - SCENES[1]).max(axis=-1) > 60).sum() > 100
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.avi", "model", "out", "screen.png"]
