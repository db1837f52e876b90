"""`person_offsets`: what is constant in one person's labels stays out of the network."""

import dataclasses
import signal

import numpy as np
import pytest
import torch

from gazeops.train.batches import mirror_angles
from gazeops.train.data import Faces, open_dataset
from gazeops.train.offsets import PersonOffsets
from gazeops.train.signals import Stopped
from gazeops.train.state import load_state
from gazeops.train.world import World
from tests.train.test_resume import after_step
from tests.train.tiny import assert_same_bits, tiny_run

pytestmark = pytest.mark.usefixtures("no_plots")
ROWS = np.arange(600)
PERSON = ROWS % 3
TRUE_OFFSETS = np.array([[0.08, -0.03], [-0.05, 0.09], [-0.03, -0.06]])  # their mean is 0


def labelled(angles, person=PERSON):
    data = open_dataset("generated:600")
    return dataclasses.replace(data, angles=angles.astype(np.float32), person=person.astype(str))


def gazes():
    return np.random.default_rng(0).uniform(-0.26, 0.26, (len(ROWS), 2))


def learnt(data, seen, batch_size=16):
    """The offsets beside a network that answers `seen`, and the labels that the network then gets."""
    offsets, random = PersonOffsets(data, ROWS, World(torch.device("cpu"))), np.random.default_rng(1)
    for _ in range(100):
        rows, mirrored = (torch.tensor(random.integers(n, size=batch_size)) for n in (len(ROWS), 2))
        labels, answers = (mirror_angles(torch.tensor(x)[rows], mirrored == 1) for x in (data.angles, seen))
        batch = Faces(rows, torch.empty(0), labels)
        offsets.learn(batch, mirrored == 1, offsets.labels(batch, mirrored == 1) - answers)
    batch = Faces(torch.tensor(ROWS), torch.empty(0), torch.tensor(data.angles))
    return offsets.values.numpy(), offsets.labels(batch, torch.zeros(len(ROWS), dtype=torch.bool)).numpy()


@pytest.mark.parametrize("batch_size", [2, 16, 512])
def test_each_persons_offset_is_found_and_taken_out_of_the_labels(batch_size):
    values, labels = learnt(labelled(gazes() + TRUE_OFFSETS[PERSON]), gazes(), batch_size)
    assert abs(values - TRUE_OFFSETS).max() < (0.02 if batch_size == 2 else 1e-4)
    np.testing.assert_allclose(labels, gazes() + (TRUE_OFFSETS - values)[PERSON], atol=1e-6)


def test_what_everyone_shares_stays_in_the_labels():
    _, labels = learnt(labelled(gazes() + TRUE_OFFSETS[PERSON] + [0, 0.05]), gazes())
    np.testing.assert_allclose(labels, gazes() + np.array([0, 0.05]), atol=1e-4)


def test_people_who_look_in_different_directions_have_no_offset_for_that():
    seen = gazes() + TRUE_OFFSETS[PERSON]
    assert abs(learnt(labelled(seen), seen)[0]).max() < 1e-6


@pytest.mark.parametrize(
    ("angles", "person"),
    [
        (gazes(), ROWS % 20),
        (gazes() * [1, 0.05] + TRUE_OFFSETS[PERSON], PERSON),
        (gazes() + 0.1, np.full(len(ROWS), "")),
    ],
    ids=["few rows each", "one pitch each", "no names"],
)
def test_labels_stay_where_an_offset_cannot_be_told_from_the_gaze(angles, person):
    data = labelled(angles, person)
    np.testing.assert_array_equal(learnt(data, np.zeros_like(angles))[1], data.angles)


def test_a_run_learns_them_from_its_second_epoch_and_resumes_with_them(tmp_path, monkeypatch):
    monkeypatch.setattr("gazeops.train.offsets.LEAST_ROWS", 5)
    for name, epochs in (("short", 1), ("unbroken", 2)):
        tiny_run(tmp_path / name, "cta", epochs=epochs, person_offsets=True)
    tiny_run(tmp_path / "plain", "cta", person_offsets=False)
    short, unbroken, plain = (
        load_state(tmp_path / x / "state.safetensors") for x in ("short", "unbroken", "plain")
    )
    assert not short.offsets.any()
    assert unbroken.offsets.any()
    losses = [[record["loss"] for record in state.position.history] for state in (unbroken, plain)]
    assert [a == b for a, b in zip(*losses, strict=True)] == [True, False]

    after_step(monkeypatch, 8, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(Stopped):
        tiny_run(tmp_path / "stopped", "cta", person_offsets=True)
    tiny_run(tmp_path / "stopped", "cta", resume=True)
    assert_same_bits(tmp_path / "stopped", tmp_path / "unbroken")
