"""No face is lost: in a crowd, small in a large photo, or beside a large one."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gazeops.models.resize import resize
from gazeops.predict import Detector
from gazeops.train.data import open_dataset
from tests.predict.tiny import scene


@pytest.fixture(scope="module")
def face():
    return open_dataset("generated:20").cut(1, 224).face


def assert_found(found, squares):
    """One face in each square (x, y, side), with its eyes inside its box, and no other."""
    assert len(found) == len(squares)
    boxes, squares = np.array([face.box for face in found]), np.array(squares)
    middles = boxes[:, :2] + boxes[:, 2:] / 2
    offsets = np.abs(middles[:, None] - squares[:, :2] - squares[:, 2:] / 2).max(axis=-1) / squares[:, 2]
    assert offsets.min(axis=0).max() < 0.2
    eyes = np.array([face.eye_centres for face in found])
    assert (np.abs(eyes - middles[:, None]) < boxes[:, None, 2:] / 2).all()


# OpenCV would keep 5,000 guesses by default, which is too few for the second crowd.
@pytest.mark.parametrize(("rows", "columns"), [(18, 16), (32, 32)])
def test_a_crowd(face, rows, columns):
    crowd = np.tile(resize(face, 48, 48), (rows, columns, 1))
    assert_found(Detector()(crowd), [(48 * x, 48 * y, 48) for x in range(columns) for y in range(rows)])


@pytest.mark.parametrize(("width", "height", "video"), [(6000, 1600, False), (2160, 3840, True)])
def test_small_faces_in_a_large_picture_on_its_cuts_and_beside_a_large_face(width, height, video):
    image, small = np.full((height, width, 3), 120, np.uint8), 256 if video else 128
    squares = [((width - small) // 2, (height - small) // 2, small), (width - small, height - small, small)]
    squares.append((0, 0, 1400))
    for x, y, side in squares:  # the head is half of each
        image[y : y + side, x : x + side] = resize(scene(1), side, side)
    assert_found(Detector()(image, video), squares)


def test_a_face_at_the_far_end_of_a_strip():
    strip = np.pad(scene(1)[50:144], ((0, 0), (33_000, 0), (0, 0)), mode="edge")
    (face,) = Detector()(strip)
    assert 33_040 < face.box[0] < 33_080


def test_threads_get_their_own_faces_in_silence(capfd):
    with ThreadPoolExecutor(2) as pool:
        assert [len(found) for found in pool.map(Detector(), map(scene, [0, 1, 2] * 3))] == [0, 1, 2] * 3
    assert not capfd.readouterr().err
