"""Where YuNet's file comes from: `--detector`, the environment, or the hub."""

import shutil

import huggingface_hub.constants
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from gazeops.errors import InputError
from gazeops.predict import Detector

EYES = [-1, -0.5, 1, -0.5]


@pytest.fixture
def model_file(tmp_path):
    """A network with YuNet's outputs, which sees a face of four cells' width in each cell that is red."""
    nodes, weights, outputs = [], [], []
    biases = {"cls": [0], "obj": [1], "bbox": [0, 0, np.log(4), np.log(4)], "kps": EYES + [0] * 6}
    for stride in (8, 16, 32):
        for part, bias in biases.items():
            name, kernel = f"{part}_{stride}", np.zeros((len(bias), 3, stride, stride))
            kernel[:, 2] = (name == "cls_16") / (255 * stride**2)
            arrays = np.float32(kernel), np.float32(bias), np.int64([1, -1, len(bias)])
            weights += map(numpy_helper.from_array, arrays, (f"{name}.w", f"{name}.b", f"{name}.shape"))
            sizes = {"strides": [stride] * 2, "kernel_shape": [stride] * 2}
            nodes += [
                helper.make_node("Conv", ["input", f"{name}.w", f"{name}.b"], [f"{name}.map"], **sizes),
                helper.make_node("Transpose", [f"{name}.map"], [f"{name}.last"], perm=[0, 2, 3, 1]),
                helper.make_node("Reshape", [f"{name}.last", f"{name}.shape"], [name]),
            ]
            shape = [1, (640 // stride) ** 2, len(bias)]
            outputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
    image = helper.make_tensor_value_info("input", TensorProto.FLOAT, [1, 3, 640, 640])
    graph = helper.make_graph(nodes, "yunet", [image], outputs, weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)]), tmp_path / "yunet.onnx")
    return tmp_path / "yunet.onnx"


def assert_finds_the_red_cell(detector):
    image = np.zeros((200, 300, 3), np.uint8)
    assert detector(image) == []
    image[80:96, 160:176, 0] = 255
    (face,) = detector(image)
    assert face.box == (128, 48, 64, 64)
    assert face.eye_centres.tolist() == [[144, 72], [176, 72]]
    assert face.confidence == pytest.approx(1, abs=1e-3)


def test_a_model_file_is_run(model_file):
    assert_finds_the_red_cell(Detector(model_file))
    model_file.write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(InputError, match="not a YuNet model"):
        assert_finds_the_red_cell(Detector(model_file))


def test_the_environment_names_the_default_file(model_file, monkeypatch):
    monkeypatch.setenv("GAZEOPS_DETECTOR", str(model_file))
    assert_finds_the_red_cell(Detector())
    model_file.unlink()
    with pytest.raises(InputError, match=r"cannot read .*yunet.onnx"):
        assert_finds_the_red_cell(Detector())


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """An empty one, and no way to the hub."""
    monkeypatch.delenv("GAZEOPS_DETECTOR", raising=False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "hub"


def test_the_file_comes_from_the_hub_once(model_file, hub_cache, monkeypatch):
    asked = []

    def download(repository, name):
        asked.append((repository, name))
        folder, commit = hub_cache / f"models--{repository.replace('/', '--')}", "0" * 40
        for part in ("refs", f"snapshots/{commit}"):
            (folder / part).mkdir(parents=True)
        (folder / "refs/main").write_text(commit)
        return shutil.copy(model_file, folder / "snapshots" / commit / name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    for _ in range(2):
        assert_finds_the_red_cell(Detector())
    assert asked == [("opencv/face_detection_yunet", "face_detection_yunet_2023mar.onnx")]


@pytest.mark.usefixtures("hub_cache")
def test_without_the_hub_the_error_names_the_ways_out():
    with pytest.raises(InputError, match=r"could not be downloaded.*GAZEOPS_DETECTOR.*--detector"):
        assert_finds_the_red_cell(Detector())
