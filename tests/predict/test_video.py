"""`gazeops predict` on video."""

import os
import threading
import weakref

import cv2
import numpy as np
import pytest

from gazeops.predict import Predictor, predict, sources
from tests.predict.tiny import rows_in, scene, tiny_model

FACES = [1, 1, 0, 1, 0, 0, 1, 1, 1, 0]


@pytest.fixture
def predictor():
    return Predictor(tiny_model("l2cs"), batch_size=3)


def write_video(path, faces):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 20, (192, 192))
    pictures = [scene(count)[..., ::-1] for count in (0, 1)]
    for count in faces:
        writer.write(pictures[count])
    writer.release()
    return path


def read_video(path):
    capture = cv2.VideoCapture(str(path))
    frames = []
    while (frame := capture.read()[1]) is not None:
        frames.append(frame[..., ::-1])
    return frames, capture.get(cv2.CAP_PROP_FPS)


def test_every_frame_is_in_the_copy_and_every_face_in_the_table(tmp_path, predictor):
    summary = predict(predictor, write_video(tmp_path / "a:b %d.avi", FACES), tmp_path / "out")
    assert (summary.frames, summary.faces, summary.frames_without_faces) == (10, 6, 4)
    rows = rows_in(tmp_path / "out")
    assert [int(row["frame"]) for row in rows] == np.flatnonzero(FACES).tolist()
    np.testing.assert_allclose([float(row["time_s"]) for row in rows], np.flatnonzero(FACES) / 20)
    frames, fps = read_video(tmp_path / "out/a:b %d.gaze.mp4")
    assert fps == 20
    for frame, faces in zip(frames, FACES, strict=True):
        change = np.abs(frame.astype(int) - scene(faces)).max(axis=-1)
        assert np.median(change) < 8
        assert ((change > 60).sum() > 100) == bool(faces)


def test_a_phones_sideways_video_is_turned_upright(tmp_path, predictor):
    video, upright = tmp_path / "a.mp4", scene(2)
    writer = cv2.VideoWriter(str(video), cv2.VideoWriter.fourcc(*"mp4v"), 20, upright.shape[:2])
    writer.write(np.rot90(upright)[..., ::-1].copy())
    writer.release()
    content = bytearray(video.read_bytes())
    matrix = content.index(b"tkhd") + 44
    content[matrix : matrix + 20] = np.array([0, 1 << 16, 0, -1 << 16, 0], ">i4").tobytes()
    video.write_bytes(content)
    assert predict(predictor, video, tmp_path).faces == 2
    assert read_video(tmp_path / "a.gaze.mp4")[0][0].shape == upright.shape


def test_frames_do_not_pile_up_and_leaving_early_stops_the_threads(tmp_path, predictor, monkeypatch):
    threads, alive = threading.active_count(), weakref.WeakSet()

    def watched(*arguments, frames_of=sources.video_frames):
        for frame in frames_of(*arguments):
            alive.add(frame)
            yield frame

    monkeypatch.setattr(sources, "video_frames", watched)
    for frame in predictor.stream(write_video(tmp_path / "a.avi", FACES * 10)):
        assert len(alive) <= 20
        if frame.index == 80:
            break
    assert threading.active_count() == threads


def test_the_next_frames_are_searched_while_the_model_runs(tmp_path, predictor):
    ahead, locate = threading.Event(), predictor._cut_frame

    def watch(found):
        if found[0].index > predictor.batch_size:
            ahead.set()
        return locate(found)

    predictor._cut_frame = watch
    overlapped = []
    predictor.model.register_forward_pre_hook(lambda *_: overlapped.append(ahead.wait(120)))
    predict(predictor, write_video(tmp_path / "a.avi", FACES), tmp_path / "out", draw=False)
    assert overlapped[0]
    assert [file.name for file in (tmp_path / "out").iterdir()] == ["gaze.csv"]


def test_a_video_that_was_cut_short_is_reported(tmp_path, predictor):
    video = write_video(tmp_path / "a.avi", FACES * 3)
    os.truncate(video, video.stat().st_size // 2)
    summary = predict(predictor, video, tmp_path / "out")
    assert "a.avi is damaged: it is cut short, after about 0.7 s" in summary.problems[0]
    assert len(read_video(tmp_path / "out/a.gaze.mp4")[0]) == summary.frames > 10
