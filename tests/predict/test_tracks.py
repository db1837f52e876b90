"""People keep their numbers in video, new ones are found, and angles are steadied."""

import numpy as np
import pytest

from gazeops.errors import InputError
from gazeops.models.resize import resize
from gazeops.predict import Detector, Face, Predictor, Smoothing, predict
from gazeops.predict.smoothing import Smoother
from gazeops.predict.tracks import Tracks
from gazeops.report.arrows import PREDICTED, draw_gaze
from gazeops.train.data import portrait
from tests.predict.clips import write_clip
from tests.predict.tiny import rows_in, scene, tiny_model

SIDE = 80
HEADS = [resize(portrait.draw(person, 0, np.zeros(2))[0], SIDE, SIDE) for person in range(2)]


def stage(*lefts, width=416):
    """Head n has its left edge at lefts[n], or is absent. Later heads are in front."""
    image = np.full((128, width + 2 * SIDE, 3), HEADS[0][0, 0])
    for head, left in zip(HEADS, lefts, strict=False):
        if left is not None:
            image[24 : 24 + SIDE, left + SIDE : left + 2 * SIDE] = head
    return image[:, SIDE:-SIDE].copy()


def numbers(frames):
    return [[face.track for face in frame.faces] for frame in frames]


@pytest.fixture(scope="module")
def predictor():
    return Predictor(tiny_model("l2cs"))


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("turn_back", [False, True])
def test_two_people_keep_their_numbers_when_they_cross_or_meet_and_turn_back(predictor, live, turn_back):
    way = [*range(0, 120, 8), *range(120, -1, -8)] if turn_back else range(0, 241, 8)
    images = [stage(40 + step, 280 - step) for step in way]
    seen = numbers(predictor.stream(iter(images) if live else images))
    assert [1] in seen  # the first was hidden
    assert seen[:8] == [[0, 1]] * 8
    assert seen[-8:] == [[0, 1] if turn_back else [1, 0]] * 8
    assert max(map(max, seen)) == 1


def test_twins_are_told_apart_by_their_motion():
    tracks, image = Tracks(), np.zeros((100, 400, 3), np.uint8)
    for step in range(31):
        boxes = [(300 - 10 * step, 20, 50, 60), (10 * step, 20, 50, 60)]
        hidden = abs(step - 15) < 4
        assert tracks.number(image, boxes[: 2 - hidden], step / 30) == [0, 1][: 2 - hidden]


@pytest.mark.parametrize("enters_at", [3, 4, 5])
def test_a_face_that_enters_is_found_within_three_frames_and_in_a_file_at_once(predictor, enters_at):
    images = [stage(20, 300 if index >= enters_at else None) for index in range(8)]
    assert numbers(predictor.stream(images)) == [[0]] * enters_at + [[0, 1]] * (8 - enters_at)
    assert numbers(predictor.stream(iter(images)))[enters_at + 2 :] == [[0, 1]] * (6 - enters_at)


def test_no_face_is_lost_in_a_videos_last_frame_or_in_a_time_lapse(predictor):
    assert numbers(predictor.stream([stage(), stage(20)])) == [[], [0]]
    lapse = [stage(), stage(20), stage(), stage(None, 300), stage()]
    assert numbers(predictor.stream(iter(lapse), fps=5)) == [[], [0], [], [1], []]


def test_a_number_outlasts_a_short_gap_but_not_a_long_one(predictor):
    times = [0, 0.1, 0.5, 0.9, 1.5, 2.0]
    images = [stage(100 if there else None) for there in (1, 1, 0, 1, 0, 1)]
    assert numbers(predictor.stream(zip(times, images, strict=True))) == [[0], [0], [], [0], [], [1]]


def test_tracks_spare_the_detector_most_pixels_and_agree_with_its_boxes():
    images = [np.pad(stage(100 + step), ((100, 132), (100, 124), (0, 0)), "edge") for step in range(0, 24, 2)]
    pixels, boxes = {}, {}
    for every in (1, 3):
        detector, seen = Detector(), []
        network = detector.network
        detector.network = lambda image, seen=seen, run=network: seen.append(image.size) or run(image)
        frames = Predictor(tiny_model("l2cs"), detector=detector, search_every=every).stream(images)
        boxes[every] = [face.box for frame in frames for face in frame.faces]
        pixels[every] = sum(seen)
    assert boxes[1] == [Detector()(image, video=True)[0].box for image in images]
    assert np.abs(np.subtract(boxes[3], boxes[1])).max() <= SIDE / 10
    assert pixels[3] < pixels[1] / 3


def smoothed(angles, boxes=None):
    smooth, faces = Smoother(Smoothing()), []
    for index, (yaw, pitch) in enumerate(angles):
        box = (0, 0, 100, 100) if boxes is None else tuple(boxes[index])
        faces += smooth([Face(box, yaw, pitch, 1, None, 0, box, yaw, pitch, None)], index / 30)
    assert [[face.yaw_deg, face.pitch_deg] for face in faces] == np.asarray(angles).tolist()
    return np.array([(face.smooth_yaw_deg, face.smooth_pitch_deg, *face.smooth_box) for face in faces])


@pytest.mark.parametrize("noise_deg", [0.3, 1, 1.5])
def test_a_still_face_keeps_a_third_of_its_jitter(noise_deg):
    random = np.random.default_rng(0)
    angles, boxes = random.normal(10, noise_deg, (600, 2)), random.normal(100, 1, (600, 4))
    ratios = smoothed(angles, boxes)[30:].std(axis=0) / np.hstack([angles, boxes])[30:].std(axis=0)
    assert ratios.max() < 1 / 3


@pytest.mark.parametrize(("start", "end"), [(0, 30), (165, -165)])
def test_a_step_of_30_degrees_is_followed_within_100_ms(start, end):
    yaws = smoothed([(start, 0)] * 10 + [(end, 0)] * 10)[:, 0]
    left = np.abs((yaws - end + 180) % 360 - 180)
    assert left.max() <= 30
    assert left[12:].max() < 3  # the third frame comes 67 ms after the first


def test_the_table_has_tracks_smooth_angles_and_eyes(tmp_path, predictor):
    video = write_clip(tmp_path / "a.mp4", [stage(40 + step, 280) for step in range(0, 15, 3)])
    predict(predictor, [video], tmp_path / "out")
    rows, faces = rows_in(tmp_path / "out"), [face for f in predictor.stream(video) for face in f.faces]
    assert [row["track"] for row in rows] == ["0", "1"] * 5
    for row, face in zip(rows, faces, strict=True):
        names = ["smooth_yaw_deg", "smooth_pitch_deg", "smooth_box_x", "left_eye_x", "right_eye_y"]
        expected = *face[7:9], face.smooth_box[0], face.eye_centres[0][0], face.eye_centres[1][1]
        np.testing.assert_allclose([float(row[name]) for name in names], expected, atol=1e-3)
    assert faces[0].smooth_box[0] < faces[-2].smooth_box[0] < faces[-2].box[0]


def test_a_photos_face_has_eyes_and_a_vector_but_no_track(predictor):
    (face,), (found,) = predictor(scene(1)), Detector()(scene(1))
    assert (face.track, face.smooth_box, face.smooth_yaw_deg) == (None, face.box, face.yaw_deg)
    np.testing.assert_array_equal(face.eye_centres, found.eye_centres)
    np.testing.assert_allclose(face._replace(yaw_deg=0, pitch_deg=0).vector, (0, 0, -1))
    np.testing.assert_allclose(
        face._replace(yaw_deg=90, pitch_deg=30).vector, (-(0.75**0.5), -0.5, 0), atol=1e-9
    )


def test_the_overlay_starts_between_the_eyes_and_carries_the_number(tmp_path, predictor, monkeypatch):
    calls = []
    monkeypatch.setattr("gazeops.predict.outputs.draw_gaze", lambda *given, **named: calls.append(named))
    predict(predictor, write_clip(tmp_path / "a.mp4", [stage(40, 280)]), tmp_path / "out")
    for call, row in zip(calls, rows_in(tmp_path / "out"), strict=True):
        middle = [(float(row[f"left_eye_{x}"]) + float(row[f"right_eye_{x}"])) / 2 for x in "xy"]
        assert (call["origin"].tolist(), call["label"]) == (middle, row["track"])

    plain, numbered = np.zeros((2, 200, 200, 3), np.uint8)
    for image, label in ((plain, ""), (numbered, "7")):
        draw_gaze(image, (np.pi / 2, 0), (60, 60, 100, 100), origin=(120, 90), label=label)
    assert plain[90, 40:120, 0].min() > 200
    assert not plain[110, 70:150].any()
    assert ((numbered == PREDICTED).all(axis=-1) & ~plain.any(axis=-1)).sum() > 30


def test_settings_are_checked():
    with pytest.raises(InputError, match="every 1 to 30 frames"):
        Predictor(tiny_model("l2cs"), search_every=0)
    with pytest.raises(InputError, match="cutoff above 0"):
        Smoothing(min_cutoff_hz=0)
