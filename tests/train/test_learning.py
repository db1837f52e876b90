"""What the loop does to the weights."""

import numpy as np
import pytest
import torch

import gazeops
from gazeops.errors import InputError
from gazeops.models import create_model, load_model, save_model
from gazeops.models.checkpoint import read_model
from gazeops.train.batches import JITTER_DRAWS, jitter, mirror
from gazeops.train.data import Batch, load_crops, open_dataset
from gazeops.train.demo import train_demo
from gazeops.train.initialise import initialise
from gazeops.train.logs import read_history
from gazeops.train.recipes import read_recipe
from gazeops.train.schedule import Schedule
from gazeops.train.settings import Config
from gazeops.train.step import StepSettings, TrainStep
from tests.models.small import SMALL, crops, small_model
from tests.train.tiny import tiny_run, tiny_settings

pytestmark = pytest.mark.usefixtures("no_plots")
CPU = torch.device("cpu")
LABELS = torch.tensor([[0.3, -0.2], [-1.0, 0.4], [0.1, 0.9], [0.5, 0.0]])


@pytest.fixture
def stored(tmp_path):
    def through_a_file(model):
        save_model(model, tmp_path / "start.safetensors")
        return read_model(tmp_path / "start.safetensors")

    return through_a_file


def test_the_demo_learns(tmp_path):
    demo = train_demo(
        tmp_path, "cpu", data="generated:600", image_size=48, trunk_width=8, batch_size=16, epochs=6
    )
    assert demo.results["mean_angular_error_deg"] < 15  # looking straight ahead gives 28°
    assert len(demo.history) == 6
    assert np.corrcoef(demo.predicted[:, 0], demo.labels[:, 0])[0, 1] > 0.7


def test_cta_learns(tmp_path):
    results = tiny_run(tmp_path, "cta", data="generated:300", epochs=6, lr=5e-3, trunk_width=8)
    assert results["mean_angular_error_deg"] < 15


@pytest.mark.parametrize("name", ["spmcca", "cta"])
def test_kernels_and_reference_follow_the_same_loss_curve(name):
    curves = []
    for backend in ("native", "reference"):
        with gazeops.use_backend(backend):
            step = TrainStep(small_model(name), StepSettings(precision="float32"), CPU)
            curves.append(torch.stack([step(crops(4), LABELS, 1e-4) for _ in range(12)]))
    assert curves[1][-1] < 0.97 * curves[1][0]
    torch.testing.assert_close(*curves, rtol=2e-3, atol=0)


def test_accumulation_equals_the_whole_batch():
    results = []
    for passes in (1, 2):
        step = TrainStep(small_model("l2cs"), StepSettings(precision="float32", accumulate=passes), CPU)
        step.model.eval()  # live norms see one pass at a time
        results.append([step(crops(4), LABELS, 1e-3), step.optimiser_state()["trunk.conv1.weight/exp_avg"]])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_the_l2cs_settings_freeze_and_speed_up_the_right_layers():
    model = small_model("spmcca")
    before = {key: value.clone() for key, value in model.state_dict().items()}
    settings = StepSettings(precision="float32", trunk_lr_factor=3, freeze_stem=True, freeze_norms=True)
    TrainStep(model, settings, CPU)(crops(4), LABELS, 1e-3)
    moved = {key: (value - before[key]).abs().max().item() for key, value in model.state_dict().items()}
    for key in ("conv1.weight", "bn1.bias", "layer2.0.bn1.running_mean"):
        assert moved[f"trunk.{key}"] == 0
    for norm in ("bn1", "layer2.0.downsample.1", "layer2.0.gate.bn1", "after.layer1.bn1"):
        assert moved[f"trunk.{norm}.running_mean"] > 0
    # Adam's first step moves each weight by the learning rate.
    assert moved["trunk.layer2.0.bn1.weight"] == pytest.approx(3e-3, rel=1e-3)
    assert moved["yaw_head.weight"] == pytest.approx(1e-3, rel=1e-3)


def test_random_layers_are_never_frozen(tmp_path):
    tiny_run(tmp_path, epochs=1, freeze_norms=True)
    assert load_model(tmp_path).state_dict()["trunk.layer1.0.bn1.running_mean"].any()


def test_the_kept_statistics_are_those_of_all_training_rows(tmp_path):
    tiny_run(tmp_path, epochs=1, mirror=False)
    model, data = load_model(tmp_path), open_dataset("generated:50")
    faces = load_crops(data, 32).read(np.flatnonzero(data.split == "train")).face
    expected = model.trunk.conv1(model.face_input(faces)).mean((0, 2, 3))
    torch.testing.assert_close(model.trunk.bn1.running_mean, expected)


def test_a_last_batch_of_one_is_topped_up(tmp_path):
    settings = tiny_settings(batch_size=13)
    rows, *_ = Schedule(Config.of(settings).settings, np.arange(40), 1).epoch(0, 0)
    assert rows.shape == (4, 13)
    assert set(rows.flat) == set(range(40))
    assert tiny_run(tmp_path, batch_size=13, epochs=1)["count"] == 5


def test_the_cta_recipe_warms_up_then_halves():
    settings = Config.of(read_recipe("cta-gaze360") | {"data": "x"}).settings
    schedule = Schedule(settings, np.arange(2560), 1)
    rates = [schedule.lr(epoch, 9) for epoch in (0, 4, 59, 60, 79)]
    assert rates == pytest.approx([1e-4, 5e-4, 5e-4, 2.5e-4, 2.5e-4])


def test_mirroring_swaps_the_eyes_and_the_sign_of_yaw():
    batch = Batch(torch.arange(2), *crops(2), LABELS[:2])
    flipped = mirror(batch, torch.tensor([False, True]))
    assert all(torch.equal(a[0], b[0]) for a, b in zip(batch, flipped, strict=True))
    for ours, source in zip(flipped[1:4], (batch.face, batch.right_eye, batch.left_eye), strict=True):
        assert torch.equal(ours[1], source[1].flip(2))
    assert torch.equal(flipped.angles[1], torch.tensor([1.0, 0.4]))


def test_jitter_changes_each_image_by_its_own_draws_and_no_label():
    batch = Batch(torch.arange(2), *crops(2), LABELS[:2])
    changed = jitter(batch, torch.tensor([[0.0], [0.7]]).expand(2, JITTER_DRAWS))
    for ours, source in zip(changed[1:4], batch[1:4], strict=True):
        assert (ours.shape, ours.dtype) == (source.shape, source.dtype)
        assert torch.equal(ours[0], source[0])
        assert not torch.equal(ours[1], source[1])
    assert torch.equal(changed.angles, batch.angles)


@pytest.mark.parametrize(("keep", "epoch"), [("best", 2), ("last", 3)])
def test_the_kept_epoch_is_chosen_by_validation_alone(tmp_path, monkeypatch, keep, epoch):
    errors = iter([9.0, 5.0, 7.0])
    monkeypatch.setattr("gazeops.train.loop.Loop._validate", lambda loop: next(errors))
    assert tiny_run(tmp_path, epochs=3, keep=keep)["kept_epoch"] == epoch
    assert load_model(tmp_path).origin["epoch"] == epoch


def test_a_non_finite_loss_stops_and_keeps_the_last_good_files(tmp_path):
    tiny_run(tmp_path, epochs=1)
    settings = tmp_path / "settings.toml"
    settings.write_text(settings.read_text().replace("lr = 0.001", "lr = 1e30"))
    good = {path: path.read_bytes() for path in tmp_path.glob("*.safetensors")}
    with pytest.raises(InputError, match=r"not finite at step \d of epoch 2"):
        tiny_run(tmp_path, epochs=2, lr=1e30, resume=True)
    assert good == {path: path.read_bytes() for path in tmp_path.glob("*.safetensors")}
    assert len(read_history(tmp_path)) == 1


@pytest.mark.parametrize("trunk", ["resnet10", "resnet50", "test_resnet"])
@torch.no_grad()
def test_spmcca_started_from_l2cs_gives_its_angles(trunk, stored):
    options = {"trunk": trunk, "trunk_width": 8 if trunk.startswith("resnet") else 64}
    start = small_model("l2cs", **options).eval()
    model = create_model("spmcca", pretrained_trunk=False, **SMALL["spmcca"] | options).eval()
    assert initialise(model, stored(start)) == ["strip gates", "MCCA"]
    torch.testing.assert_close(model(*crops()).angles, start(*crops()).angles, rtol=0, atol=1e-4)


def test_starting_from_other_bins_or_another_size(stored):
    assert initialise(small_model("l2cs", bin_width_deg=2), stored(small_model("l2cs"))) == [
        "yaw_head",
        "pitch_head",
    ]
    assert initialise(small_model("cta", image_size=80), stored(small_model("cta"))) == []
    with pytest.raises(InputError, match="has trunk=resnet18"):
        initialise(small_model("l2cs"), stored(small_model("l2cs", trunk="resnet18")))
    with pytest.raises(InputError, match="cannot start from"):
        initialise(small_model("cta"), stored(small_model("l2cs")))
