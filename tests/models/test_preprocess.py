"""What a network accepts, and what it makes of it."""

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from gazeops.errors import InputError
from gazeops.models.preprocess import MEAN, STD, FaceInput, equalise
from tests.models.small import crops, small_model


@pytest.mark.parametrize("size", [24, 40, 80])
def test_faces_are_resized_and_normalised_as_with_pil(size):
    face = crops(1)[0]
    resized = Image.fromarray(face[0].permute(1, 2, 0).numpy()).resize(
        (size, size), Image.Resampling.BILINEAR
    )
    ours = FaceInput(size)(face)[0].permute(1, 2, 0).numpy()
    assert np.abs((ours * STD + MEAN) * 255 - np.asarray(resized)).max() < 1.1  # PIL rounds twice


def test_equalising_is_opencvs():
    eyes = torch.cat([crops()[1] // 5 + 30, crops()[2], torch.full((1, 1, 56, 56), 9, dtype=torch.uint8)])
    expected = np.stack([cv2.equalizeHist(eye) for eye in eyes[:, 0].numpy()])
    assert np.array_equal(equalise(eyes.float())[:, 0].numpy(), expected)


@torch.no_grad()
def test_every_form_of_input_gives_the_same_angles():
    model = small_model("cta").eval()
    face, left, right = crops()
    expected = model(face, left, right).angles
    for inputs in (
        [x.permute(0, 2, 3, 1) for x in (face, left, right)],
        [face, left.expand(-1, 3, -1, -1), right.expand(-1, 3, -1, -1)],
        [model.face_input(face), *model.eye_input(left, right).chunk(2)],
    ):
        torch.testing.assert_close(model(*inputs).angles, expected)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (crops()[:1], "needs eye crops"),
        ((crops()[0][0], *crops()[1:]), r"face must be .* got torch.uint8 \[3, 40, 40\]"),
        ((crops()[0].numpy(), *crops()[1:]), "face must be a tensor"),
        ((*crops()[:2], crops()[2].long()), "right_eye must be"),
    ],
)
def test_bad_input_is_named(inputs, message):
    with pytest.raises(InputError, match=message):
        small_model("cta")(*inputs)
