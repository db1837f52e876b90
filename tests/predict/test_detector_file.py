"""YuNet from an ONNX file: `--detector`, and the download on platforms without the built-in one."""

import huggingface_hub
import numpy as np
import onnx
import pytest
import torch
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


def test_without_the_built_in_detector_the_file_comes_from_the_hub(model_file, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_: model_file)
    assert_finds_the_red_cell(Detector())
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda *_: model_file.with_name("absent").read_text()
    )
    with pytest.raises(InputError, match=r"could not be downloaded.*--detector"):
        assert_finds_the_red_cell(Detector())
