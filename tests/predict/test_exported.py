"""int8 export, and exported files and Hub addresses as checkpoints."""

import importlib.util
import json
import re

import huggingface_hub
import numpy as np
import onnx
import pytest
import safetensors.torch
import torch

from gazeops.errors import InputError
from gazeops.models import create_model, load_model, quantise, save_model
from gazeops.models.export import export_model, plain_copy, sample_inputs
from gazeops.models.exported import FRAMING_KEY, open_model
from gazeops.models.hub import WHERE_TO_GET
from gazeops.predict import Predictor, predict
from gazeops.train.calibration import int8_rows
from gazeops.train.evaluation import evaluate
from gazeops.train.run import train
from tests.data import layouts
from tests.models.l2cs_original import original_l2cs
from tests.predict.tiny import rows_in, scene, tiny_model
from tests.train.own_models import Net
from tests.train.tiny import gazeops

ERROR, SPEC = "mean_angular_error_deg", "tests.train.own_models:Net"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A run of a user's own small network, which is quick to export, with its data and its two files."""
    folder = tmp_path_factory.mktemp("exported")
    data, run = layouts.table(folder / "data"), folder / "run"
    train(run, model=Net, data=str(data), image_size=16, epochs=1, device="cpu", quiet=True)
    gazeops("export", run, folder / "float.onnx", "--model", SPEC)
    words = "--model", SPEC, "--int8", "--data", data, "--max-loss", 5
    (folder / "said").write_text(gazeops("export", run, folder / "int8.onnx", *words))
    return folder


def test_an_exported_file_predicts_as_its_checkpoint_does(folder, tmp_path):
    model = load_model(folder / "run", model=Net)
    exported = open_model(folder / "float.onnx")
    assert (exported.name, exported.framing, exported.origin) == (model.name, model.framing, model.origin)
    layouts.save(photo := tmp_path / "a.png", scene(2))
    gazeops("predict", folder / "run", photo, "--model", SPEC, "--out", tmp_path / "own")
    gazeops("predict", folder / "float.onnx", photo, "--out", tmp_path / "onnx")
    predict(folder / "run", photo, tmp_path / "python", model=Net)
    own, *others = (
        [float(row["yaw_deg"]) for row in rows_in(tmp_path / x)] for x in ("own", "onnx", "python")
    )
    assert len(set(own)) == 2
    np.testing.assert_allclose(others, [own, own], atol=0.01)
    with pytest.raises(InputError, match=r"Predictor\(run, model=module\)"):
        Predictor(Net())
    with pytest.raises(InputError, match="not in bfloat16"):
        Predictor(exported, precision="bfloat16")
    with pytest.raises(InputError, match="exported file already"):
        export_model(exported, tmp_path / "again.onnx")


def test_eval_of_an_exported_file_knows_the_training_rows(folder, tmp_path):
    expected = evaluate(folder / "run", folder / "data", model=Net)
    results = evaluate(folder / "float.onnx", folder / "data", out=tmp_path)
    assert (tmp_path / "predictions.csv").exists()
    assert results[ERROR] == pytest.approx(expected[ERROR], abs=1e-3)
    assert results["notes"] == expected["notes"]
    table = folder / "data/all-test.csv"
    table.write_text((folder / "data/labels.csv").read_text().replace(",train,", ",test,"))
    notes = evaluate(open_model(folder / "int8.onnx"), table)["notes"]
    assert any("of the model's training. They are left out" in note for note in notes)


def test_int8_is_calibrated_on_training_rows_and_reports_the_validation_error(folder):
    before, after = map(float, re.search(r"from (.*)° to (.*?)°", (folder / "said").read_text()).groups())
    for file, said in (("float.onnx", before), ("int8.onnx", after)):
        assert evaluate(folder / file, folder / "data", "val")[ERROR] == pytest.approx(said, abs=0.006)
    assert onnx.TensorProto.INT8 in {x.data_type for x in onnx.load(folder / "int8.onnx").graph.initializer}

    rows = [line.split(",") for line in (folder / "data/labels.csv").read_text().splitlines()]
    batches = int8_rows(load_model(folder / "run", model=Net), folder / "data")
    for split, part in zip(("train", "val"), batches, strict=True):
        yaws = torch.cat([labels[:, 0] for _, labels in part]).rad2deg()
        np.testing.assert_allclose(yaws, [float(row[3]) for row in rows if row[2] == split], atol=1e-3)


def labelled_by(model, count):
    images = tuple(x.permute(0, 3, 1, 2) for x in sample_inputs(model, count).values())
    return [(images, model(*images).angles.detach())]


def test_a_file_that_loses_too_much_is_not_written(folder, tmp_path):
    model, file = load_model(folder / "run", model=Net), tmp_path / "model.onnx"
    file.write_text("earlier")
    grey = [((torch.full((1, 3, 16, 16), 120, dtype=torch.uint8),), torch.zeros(1, 2))]
    with pytest.raises(InputError, match=r"not written: it loses more than 0\.3°\. On 8 held-out rows"):
        quantise.export_int8(model, file, grey, labelled_by(model, 8))
    assert file.read_text() == "earlier"


def test_cta_net_keeps_its_angles_in_int8_whatever_the_batch(tmp_path):
    torch.manual_seed(0)
    options = {"trunk": "resnet10", "trunk_width": 8, "image_size": 64, "vit_width": 192, "vit_depth": 1}
    model = create_model("cta", False, **options).eval()
    torch.nn.init.normal_(model.head.weight, std=0.1)
    ((images, angles),) = batches = labelled_by(model, 8)
    shortened = plain_copy(model)
    quantise._shorten(shortened)
    torch.testing.assert_close(shortened(*images), angles)

    quantise.export_int8(model, file := tmp_path / "model.onnx", batches, batches, max_loss_deg=5)
    exported = open_model(file)
    together = exported(*images).angles
    assert (together - angles).std(0).max() < 0.1 * angles.std(0).min()
    torch.testing.assert_close(exported(*(x[:1] for x in images)).angles, together[:1], atol=1e-4, rtol=0)
    assert file.stat().st_size < 1.5 * sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["a.onnx", "--int8"], "--int8 needs --data"),
        (["a.onnx", "--data", "generated"], "are for --int8"),
        (["a.pt2", "--int8", "--data", "generated"], r"must end in \.onnx for int8"),
        (["a.onnx", "--int8", "--data", "generated", "--max-loss", "nan"], "0° or more"),
    ],
)
def test_the_flags_of_export_are_checked(tmp_path, monkeypatch, words, cause):
    monkeypatch.chdir(tmp_path)
    save_model(tiny_model("l2cs"), "model.safetensors")
    with pytest.raises(InputError, match=cause):
        gazeops("export", ".", *words)


def test_other_and_damaged_onnx_files_are_refused(folder, tmp_path, monkeypatch):
    content, graph, file = (
        (folder / "float.onnx").read_bytes(),
        onnx.load(folder / "float.onnx"),
        tmp_path / "a.onnx",
    )
    weights = max((weight.raw_data for weight in graph.graph.initializer), key=len)
    onnx.helper.set_model_props(graph, {})
    for changed, cause in (
        (content.replace(weights, bytes(len(weights))), "does not match its checksum"),
        (content[: len(content) // 2], "is damaged, or is not an ONNX file"),
        (b"", "is damaged, or is not an ONNX file"),
        (graph.SerializeToString(), "was not written by `gazeops export`"),
    ):
        file.write_bytes(changed)
        with pytest.raises(InputError, match=cause):
            Predictor(file)

    # All that gazeops 0.2 wrote.
    onnx.helper.set_model_props(graph, {FRAMING_KEY: json.dumps({"model": "l2cs", "crop_size": 16})})
    onnx.save(graph, file)
    assert len(Predictor(file)(scene(1))) == 1
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(InputError, match="pip install onnxruntime"):
        Predictor(file)


def test_a_hub_address_is_read_from_the_hubs_cache(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    commit, repository = "a" * 40, tmp_path / "models--py-feat--l2cs"
    files = repository / "snapshots" / commit
    (files / "small").mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    original = original_l2cs(tmp_path / "l2cs.pkl")
    # As in the real cache, a file is a link to a blob with no suffix.
    safetensors.torch.save_file(torch.load(tmp_path / "l2cs.pkl"), repository / "blob")
    (files / "l2cs_gaze360_resnet50.safetensors").symlink_to(repository / "blob")
    (files / "small/int8.onnx").symlink_to(folder / "int8.onnx")

    model, face = load_model(re.search(r"hf://\S+", WHERE_TO_GET)[0]), torch.randn(1, 3, 448, 448)
    torch.testing.assert_close(model(face).angles.rad2deg(), original(face), atol=1e-3, rtol=0)
    layouts.save(photo := tmp_path / "a.png", scene(1))
    address = f"hf://py-feat/l2cs@{commit}/small/int8.onnx"
    assert "Faces: 1." in gazeops("predict", address, photo, "--out", tmp_path / "out")
    assert "°" in gazeops("eval", address, "--data", folder / "data")
    for wrong, cause in (
        ("hf://py-feat/l2cs", "names no file"),
        ("hf://py-feat/l2cs/absent.pt", "could not get hf://py-feat/l2cs/absent.pt"),
        (tmp_path / "absent.pt", "hf://py-feat/l2cs/.*bar commercial use"),
        (tmp_path / "absent.onnx", "hf://py-feat/l2cs/.*bar commercial use"),
    ):
        with pytest.raises(InputError, match=cause):
            Predictor(wrong)


def test_mobilegaze_files_give_their_angles(tmp_path):
    original, face = original_l2cs(file := tmp_path / "a.pt"), torch.randn(1, 3, 448, 448)
    state = {key.replace("_gaze", ""): x for key, x in torch.load(file).items() if "finetune" not in key}
    expected = original(face)
    for content in (state, {"epoch": 1, "model_state_dict": state, "loss": 1.0}):
        torch.save(content, file)
        torch.testing.assert_close(load_model(file)(face).angles.rad2deg(), expected, atol=1e-3, rtol=0)
    torch.save({key: x for key, x in state.items() if key.startswith("fc_")}, file)
    with pytest.raises(InputError, match="not on a ResNet"):
        load_model(file)
