"""An ONNX file of `gazeops export`, opened as a model: ONNX Runtime runs it, and it brings its framing."""

import dataclasses
import hashlib
import importlib.util
import json
import os
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from gazeops.errors import InputError
from gazeops.models.base import GazeModel, GazeOutput
from gazeops.models.checkpoint import load_model
from gazeops.models.framing import Framing
from gazeops.models.hub import WHERE_TO_GET, locate
from gazeops.models.options import InputOptions
from gazeops.models.own import Network

OUTPUT = "yaw_pitch_rad"
FRAMING_KEY, RUN_KEY, CHECKSUM_KEY = "gazeops", "gazeops.run", "gazeops.sha256"


def open_model(
    path: str | os.PathLike[str], device: str | torch.device = "cpu", model: Network | None = None
) -> GazeModel:
    """`load_model`, for what only has to give angles: it also opens an exported .onnx file, on the CPU.

    Such a file holds its whole network, and needs no `model`.
    """
    if Path(path).suffix.lower() != ".onnx":
        return load_model(path, device, model)
    if not (file := locate(path)).is_file():
        raise InputError(f"there is no checkpoint at {file}. {WHERE_TO_GET}")
    return ExportedModel(file.read_bytes(), str(path))


def metadata_of(model: GazeModel) -> dict[str, str]:
    """What an exported file has to say of itself. `eval` needs the origin to leave out training rows."""
    return {
        FRAMING_KEY: json.dumps({"model": model.name, **dataclasses.asdict(model.framing)}),
        RUN_KEY: json.dumps({"image_size": model.options.image_size, "origin": model.origin}),
    }


def sealed(graph: Any, metadata: dict[str, str]) -> bytes:
    """An `onnx.ModelProto` as a file, which ends in the checksum of all that comes before."""
    import onnx

    onnx.helper.set_model_props(graph, metadata)
    content, seal = graph.SerializeToString(), onnx.ModelProto()
    onnx.helper.set_model_props(seal, {CHECKSUM_KEY: hashlib.sha256(content).hexdigest()})
    return content + seal.SerializeToString()  # protobuf reads two messages in a row as one


class ExportedModel(GazeModel):
    """Takes uint8 crops of the framing's size, and gives angles alone. It has no parameters to train."""

    def __init__(self, content: bytes, where: str = "the exported file") -> None:
        session = _open_session(content, where)
        metadata = session.get_modelmeta().custom_metadata_map
        if FRAMING_KEY not in metadata:
            raise InputError(f"{where} was not written by `gazeops export`, so its crops are not known")
        if CHECKSUM_KEY in metadata and not _is_sealed(content, metadata[CHECKSUM_KEY]):
            raise InputError(f"{where} is damaged or was edited: its content does not match its checksum")
        try:
            described, run = json.loads(metadata[FRAMING_KEY]), json.loads(metadata.get(RUN_KEY, "{}"))
            name, framing = described.pop("model"), Framing.of(described)
            super().__init__(name, InputOptions(image_size=run.get("image_size", framing.crop_size)))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{where} is damaged, or comes from a later gazeops: {error}") from error
        self.session, self.framing, self.origin = session, framing, run.get("origin", {})
        self.shapes = {value.name: value.shape[1:] for value in session.get_inputs()}
        self.needs_eyes = len(self.shapes) > 1
        self.eval()

    def forward(
        self, face: Tensor, left_eye: Tensor | None = None, right_eye: Tensor | None = None
    ) -> GazeOutput:
        feed = {}
        for (name, shape), x in zip(self.shapes.items(), (face, left_eye, right_eye), strict=False):
            if x is not None and x.ndim == 4 and list(x.shape[1:]) != shape:
                x = x.permute(0, 2, 3, 1)
            if x is None or x.dtype != torch.uint8 or list(x.shape[1:]) != shape:
                raise InputError(f"this exported model takes {name} as uint8 crops of shape {shape}")
            feed[name] = x.cpu().contiguous().numpy()
        angles = torch.from_numpy(self.session.run([OUTPUT], feed)[0])
        return GazeOutput(angles, angles[:, None])

    def __deepcopy__(self, _memo: object) -> Self:
        return self  # nothing in it can change, and a session cannot be copied

    def loss(self, output: GazeOutput, angles: Tensor) -> Tensor:
        raise InputError("an exported model cannot be trained; use the checkpoint that it was made from")


def _open_session(content: bytes, where: str) -> Any:
    if not importlib.util.find_spec("onnxruntime"):
        raise InputError(f"{where} needs ONNX Runtime: pip install onnxruntime")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Or its idle threads would spin for milliseconds, on cores that the detector and the decoder need.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "50")
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its errors have no common base
        raise InputError(f"{where} is damaged, or is not an ONNX file: {str(error)[:300]}") from error


def _is_sealed(content: bytes, checksum: str) -> bool:
    seal_length = 6 + len(CHECKSUM_KEY) + len(checksum)  # the entry, its key and its value have 2-byte heads
    return hashlib.sha256(memoryview(content)[:-seal_length]).hexdigest() == checksum
