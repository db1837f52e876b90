"""Geometry, bins and losses, against values worked out another way."""

import math

import pytest
import torch
import torch.nn.functional as F

from gazeops.models import GazeOutput
from gazeops.models.geometry import angles_to_vectors, angular_error_deg, vectors_to_angles
from gazeops.models.losses import bin_of, decode_bins
from tests.models.small import small_model

ANGLES = (torch.rand(200, 2, generator=torch.Generator().manual_seed(0)) - 0.5) * torch.tensor([6.2, 3.1])


def test_signs():
    into_camera, left, up = angles_to_vectors(torch.tensor([[0, 0], [math.pi / 2, 0], [0, math.pi / 2]]))
    torch.testing.assert_close(torch.stack([left, up, into_camera]), -torch.eye(3))


def test_vectors_of_any_length_give_their_angles_back():
    torch.testing.assert_close(vectors_to_angles(7 * angles_to_vectors(ANGLES)), ANGLES)


def test_equal_and_opposite_gazes_are_0_and_180_degrees_apart():
    opposite = vectors_to_angles(-angles_to_vectors(ANGLES))
    assert angular_error_deg(ANGLES, ANGLES).tolist() == [0] * 200
    torch.testing.assert_close(angular_error_deg(ANGLES, opposite), torch.full((200,), 180.0))


def test_the_error_is_the_arccos_of_the_dot_product():
    a, b = ANGLES.double(), ANGLES.double().roll(1, 0)
    expected = (angles_to_vectors(a) * angles_to_vectors(b)).sum(1).acos().rad2deg()
    torch.testing.assert_close(angular_error_deg(a, b), expected)


@pytest.mark.parametrize(("bins", "width"), [(90, 4), (60, 3), (28, 3)])
def test_labels_on_edges_keep_their_bin_and_decode_with_no_offset(bins, width):
    edges = (torch.arange(bins + 1) - bins // 2) * float(width)
    classes = bin_of(edges.deg2rad().rad2deg(), bins, width)
    assert classes.tolist() == [*range(bins), bins - 1]
    assert bin_of(edges[1:] - 0.01, bins, width).tolist() == list(range(bins))
    torch.testing.assert_close(decode_bins(100 * torch.eye(bins), width), edges[:-1].deg2rad())


@pytest.mark.parametrize(
    ("name", "regression", "beta"), [("spmcca", F.smooth_l1_loss, 2), ("l2cs", F.mse_loss, 1)]
)
def test_binned_loss_is_summed_over_the_angles(name, regression, beta):
    torch.manual_seed(0)
    logits, degrees = torch.randn(2, 2, 90), torch.tensor([[1.0, -1.0], [50.0, 10.0]])
    classes = torch.tensor([[45, 44], [57, 47]])
    decoded = 4 * (logits.softmax(2) @ torch.arange(90.0)) - 180
    expected = sum(
        F.cross_entropy(logits[:, i], classes[:, i]) + beta * regression(decoded[:, i], degrees[:, i])
        for i in range(2)
    )
    loss = small_model(name).loss(GazeOutput(decode_bins(logits, 4), logits), degrees.deg2rad())
    torch.testing.assert_close(loss, expected, rtol=1e-5, atol=0)


def test_deep_supervision_weighs_face_eyes_and_both():
    heads = torch.tensor([1.0, -10.0, 100.0]).view(1, 3, 1).expand(4, 3, 2)
    loss = small_model("cta").loss(GazeOutput(heads[:, 2], heads), torch.zeros(4, 2))
    assert loss.item() == pytest.approx(0.3 + 2 + 50)
