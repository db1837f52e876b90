"""A model as one ONNX or `torch.export` file, with its preprocessing inside and any batch size."""

import copy
import importlib.util
import io
import logging
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gazeops.backend import use_backend
from gazeops.errors import InputError
from gazeops.models.base import GazeModel
from gazeops.models.exported import OUTPUT, ExportedModel, metadata_of, sealed
from gazeops.models.files import write_atomically
from gazeops.models.framing import Framing
from gazeops.models.preprocess import EYE_SIZE

TOLERANCE_DEG = 0.05

type Inputs = dict[str, Tensor]
type Exported = tuple[bytes, Callable[[Inputs], Tensor]]  # a file's content, and that content loaded to run


class AnglesOnly(nn.Module):
    """A plain tensor out, so that the file opens where gazeops is not installed."""

    def __init__(self, model: GazeModel) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, face: Tensor, left_eye: Tensor | None = None, right_eye: Tensor | None = None
    ) -> Tensor:
        return self.model(face, left_eye, right_eye).angles


def export_model(model: GazeModel, path: str | os.PathLike[str]) -> float:
    """Writes `path` (.onnx or .pt2) if it gives the model's angles, and returns the largest gap in degrees.

    The file takes `face` as uint8 RGB [batch, crop_size, crop_size, 3] and, for CTA-Net, `left_eye` and
    `right_eye` as uint8 [batch, 56, 56, 1]. It returns [batch, 2] yaw and pitch in radians.
    """
    file = Path(path)
    convert = {".onnx": _to_onnx, ".pt2": _to_pt2}.get(file.suffix.lower())
    if convert is None:
        raise InputError(f"{file} must end in .onnx, or in .pt2 for torch.export")
    if convert is _to_onnx:
        check_onnx_packages()
    module = plain_copy(model)
    content, run = convert(traced(module), metadata_of(model))
    checks = [sample_inputs(model, size) for size in (1, 3)]
    gap = torch.cat([run(inputs) - module(**inputs) for inputs in checks]).abs().max().rad2deg().item()
    if not gap <= TOLERANCE_DEG:
        raise InputError(f"{file} was not written: its angles differ from the model's by {gap:.3g}°")
    write_export(file, content)
    return gap


def check_onnx_packages() -> None:
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise InputError("ONNX export needs more packages: pip install onnx onnxruntime onnxscript")


def plain_copy(model: GazeModel) -> AnglesOnly:
    if isinstance(model, ExportedModel):
        raise InputError("this model is an exported file already; export the checkpoint that it came from")
    return AnglesOnly(copy.deepcopy(model)).to("cpu", torch.float32).eval().requires_grad_(False)


def traced(module: AnglesOnly) -> torch.export.ExportedProgram:
    # The example has two faces because torch.export takes a size of one to be fixed.
    example = sample_inputs(module.model, 2)
    batch = torch.export.Dim("batch")
    shapes = {name: {0: batch} for name in example}
    try:
        with use_backend("reference"), warnings.catch_warnings(action="ignore"):
            return torch.export.export(module, tuple(example.values()), dynamic_shapes=shapes)
    except Exception as error:  # a user's network can fail to trace in any way
        raise InputError(f"torch.export cannot trace this model: {str(error)[:600]}") from error


def write_export(file: Path, content: bytes) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(file, content)


def describe_crops(framing: Framing) -> str:
    """For whoever cuts the faces for an exported file."""
    how = {
        "box": "a square about the face's box",
        "image": "the whole image",
        "unknown": "the checkpoint does not say how",
    }[framing.cut]
    notes = ["camera-normalised" if framing.camera_normalised else how]
    if framing.placement:
        notes.append(f"in which {framing.placement.describe()}")
    drawn = (
        " They were generated drawings, so the angles of real faces mean nothing." if framing.drawn else ""
    )
    return f"{', '.join(notes)}.{drawn}"


def sample_inputs(model: GazeModel, batch: int) -> Inputs:
    """Smooth random pictures. Unlike white noise, they differ enough to move the angles."""
    generator = torch.Generator().manual_seed(batch)

    def pictures(channels: int, size: int) -> Tensor:
        coarse = torch.rand(batch, channels, 6, 6, generator=generator) * 255
        return F.interpolate(coarse, size, mode="bilinear").byte().permute(0, 2, 3, 1).contiguous()

    eyes = ("left_eye", "right_eye") if model.needs_eyes else ()
    return {"face": pictures(3, model.framing.crop_size)} | {name: pictures(1, EYE_SIZE) for name in eyes}


def onnx_graph(program: torch.export.ExportedProgram) -> Any:
    """An `onnx.ModelProto`."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        converted = torch.onnx.export(program, output_names=[OUTPUT], dynamo=True, verbose=False)
    assert converted is not None
    graph = converted.model.graph
    converted.rename_axes({str(value.shape[0]): "batch" for value in graph.inputs if value.shape})
    for node in graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    return converted.model_proto


def _to_onnx(program: torch.export.ExportedProgram, metadata: dict[str, str]) -> Exported:
    content = sealed(onnx_graph(program), metadata)
    loaded = ExportedModel(content)
    return content, lambda inputs: loaded(**inputs).angles


def _to_pt2(program: torch.export.ExportedProgram, metadata: dict[str, str]) -> Exported:
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    stream = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.export.save(program, stream, extra_files=metadata)
        loaded = torch.export.load(io.BytesIO(stream.getvalue())).module()
    return stream.getvalue(), lambda inputs: loaded(*inputs.values())
