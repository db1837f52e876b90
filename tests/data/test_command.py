"""`gazeops data`, and the arrows that it draws."""

import json

import cv2
import numpy as np
import pytest
from typer.testing import CliRunner

from gazeops.cli.main import app
from gazeops.errors import InputError
from gazeops.report.arrows import PREDICTED, draw_gaze
from tests.data import layouts


@pytest.fixture
def gazeops_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *words: CliRunner().invoke(app, ["data", *map(str, words)], catch_exceptions=False).output


def test_counts_and_sheet(tmp_path, gazeops_data):
    root = layouts.raw_gaze360(tmp_path / "set", rows=2, gaze=(0.6, 0))
    (tmp_path / "gazeops-samples.png").write_text("mine")
    output = gazeops_data(root, "--json", "out/counts.json")
    assert "Gaze360 (raw): 8 faces" in output
    assert "within ±20°" in output
    summary = json.loads((tmp_path / "out/counts.json").read_text())
    assert summary["splits"] == {"train": 4, "val": 2, "test": 2}
    assert list(summary["people"].values()) == [2] * 4
    assert [(s["count"], s["test"]) for s in summary["subsets"].values()] == [(8, 2), (0, 0)]
    assert cv2.imread("gazeops-samples-2.png").std() > 20
    assert (tmp_path / "gazeops-samples.png").read_text() == "mine"


def test_every_bad_image_is_listed_and_names_stay_text(tmp_path, gazeops_data):
    labels = layouts.table(tmp_path / "set", rows=2) / "labels.csv"
    labels.write_text(labels.read_text().replace(",p0,", ",[/red],").replace(",p3,", ",[/red],"))
    output = gazeops_data(labels)
    assert "[/red] (4)" in output
    assert "both train and test" in output
    (tmp_path / "set/p1/0.png").unlink()
    (tmp_path / "set/p2/1.png").write_text("not a picture")
    with pytest.raises(InputError, match=r"(?s)2 of 8 rows.*line 4: cannot open.*line 7: .*damaged"):
        gazeops_data(labels)


@pytest.mark.parametrize(
    ("angles", "down", "right"), [((0.8, 0), 0, -1), ((-0.8, 0), 0, 1), ((0, 0.8), -1, 0), ((0, -0.8), 1, 0)]
)
def test_positive_yaw_points_to_the_images_left_and_positive_pitch_up(angles, down, right):
    image = np.zeros((200, 200, 3), np.uint8)
    draw_gaze(image, angles)
    offset = np.argwhere((image == PREDICTED).all(axis=-1)).mean(axis=0) - 100
    np.testing.assert_allclose(offset, (40 * down, 40 * right), atol=8)
