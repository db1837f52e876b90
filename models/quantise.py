"""A model as an ONNX file with 8-bit weights and maps, which ONNX Runtime runs about twice as fast."""

import logging
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gazeops.errors import InputError
from gazeops.models.base import GazeModel
from gazeops.models.export import Inputs, check_onnx_packages, onnx_graph, plain_copy, traced, write_export
from gazeops.models.exported import ExportedModel, metadata_of, sealed
from gazeops.models.fusion import DFA
from gazeops.models.geometry import angular_error_deg
from gazeops.models.inference import Inference
from gazeops.models.preprocess import EYE_SIZE, EyeInput

MAX_LOSS_DEG = 0.3
LEAST_MATRIX_SIDE = 128  # smaller products gain nothing from 8 bits
LEAST_PATCH = 8  # a ViT's patch embedding takes no time, and in 8 bits it alone moves the angles by a degree

type Labelled = tuple[tuple[Tensor, ...], Tensor]  # a model's [B, C, H, W] uint8 inputs, and [B, 2] labels


class Int8Check(NamedTuple):
    rows: int
    error_before_deg: float
    error_after_deg: float
    shift_deg: float  # the mean angle between the two models' answers

    def __str__(self) -> str:
        return (
            f"On {self.rows:,} held-out rows the mean error goes from {self.error_before_deg:.2f}° to "
            f"{self.error_after_deg:.2f}°, and the angles move by {self.shift_deg:.2f}° on average."
        )


def export_int8(
    model: GazeModel,
    path: str | os.PathLike[str],
    calibration: Iterable[Labelled],
    held_out: Iterable[Labelled],
    max_loss_deg: float = MAX_LOSS_DEG,
) -> Int8Check:
    """Writes `path` if the mean error on `held_out` grows by no more than `max_loss_deg`.

    The range of each map is measured on `calibration`. Inputs and output are those of `export_model`.
    """
    check_int8_request(path, max_loss_deg)
    module = plain_copy(model)
    _shorten(module)
    graph = onnx_graph(traced(module))
    names = [value.name for value in graph.graph.input]
    feeds = (
        {name: x.permute(0, 2, 3, 1) for name, x in zip(names, images, strict=True)}
        for images, _ in calibration
    )
    content = sealed(_quantised(graph, feeds), metadata_of(model))
    check = _compare(plain_copy(model).model, ExportedModel(content), held_out)
    if not check.error_after_deg - check.error_before_deg <= max_loss_deg:
        raise InputError(
            f"{path} was not written: it loses more than {max_loss_deg:g}°. {check} "
            "Export without --int8, or allow more with --max-loss."
        )
    write_export(Path(path), content)
    return check


def check_int8_request(path: str | os.PathLike[str], max_loss_deg: float) -> None:
    if Path(path).suffix.lower() != ".onnx":
        raise InputError(f"{path} must end in .onnx for int8")
    if not max_loss_deg >= 0:
        raise InputError(f"the loss to allow must be 0° or more; got {max_loss_deg}")
    check_onnx_packages()


def _compare(model: GazeModel, exported: GazeModel, held_out: Iterable[Labelled]) -> Int8Check:
    runs, errors = (Inference(model, "float32"), exported), []
    for images, labels in held_out:
        before, after = runs[0](*images), runs[1](*images).angles
        pairs = (before, labels), (after, labels), (before, after)
        errors.append(torch.stack([angular_error_deg(*pair) for pair in pairs], 1))
    rows = torch.cat(errors)
    return Int8Check(len(rows), *rows.mean(0).tolist())


def _quantised(graph: Any, feeds: Iterable[Inputs]) -> Any:
    import onnx
    from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

    arrays = ({name: x.contiguous().numpy() for name, x in feed.items()} for feed in feeds)

    class Reader(CalibrationDataReader):
        def get_next(self) -> Any:
            return next(arrays, None)

    with tempfile.TemporaryDirectory() as folder:
        onnx.save(graph, file := Path(folder, "model.onnx"))
        before = logging.root.manager.disable
        logging.disable(logging.WARNING)  # its advice to simplify the graph, which the exporter has done
        try:
            quantize_static(
                file,
                file,
                Reader(),
                op_types_to_quantize=["Conv", "Add", "Relu", "MaxPool", "MatMul"],
                nodes_to_quantize=_nodes_worth_it(graph.graph),
                activation_type=QuantType.QUInt8,
                per_channel=True,
                reduce_range=True,  # without VNNI, x86 sums pairs of products in 16 bits, which overflow
                extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul"]},
            )
        finally:
            logging.disable(before)
        return onnx.load(file)


def _nodes_worth_it(graph: Any) -> list[str]:
    """Convolutions with what joins them, and large linear layers. Attention, gates and heads stay float."""
    shapes = {weight.name: weight.dims for weight in graph.initializer}
    in_8_bits, chosen = set[str](), []
    for node in graph.node:
        joins = node.op_type in ("Add", "Relu", "MaxPool") and in_8_bits.issuperset(node.input)
        if joins or (node.op_type == "Conv" and shapes.get(node.input[1], [0])[-1] < LEAST_PATCH):
            in_8_bits.update(node.output)
            chosen.append(node.name)
        elif node.op_type == "MatMul" and min(shapes.get(node.input[1], [0])) >= LEAST_MATRIX_SIDE:
            chosen.append(node.name)
    if not chosen:  # the quantiser would take an empty list to mean every node
        raise InputError("this model has no convolution or large linear layer to put in 8 bits")
    return chosen


def _shorten(module: nn.Module) -> None:
    """Rewrites two of CTA-Net's steps, with the same results. As they are, each takes ONNX Runtime 5%."""
    for layer in list(module.modules()):
        if isinstance(layer, DFA):
            layer.conv = _MeanOfConv(layer.conv)  # type: ignore[assignment]
        elif isinstance(layer, EyeInput) and layer.size > EYE_SIZE:
            # Resizing is linear, so it is a product with one matrix on each side.
            identity = torch.eye(EYE_SIZE)[None, None]
            stretch = F.interpolate(identity, (layer.size, EYE_SIZE), mode=layer.mode)[0, 0]
            layer.size = EYE_SIZE
            layer.register_forward_hook(lambda _layer, _eyes, x, matrix=stretch: matrix @ x @ matrix.T)


class _MeanOfConv(nn.Module):
    """A padded 3×3 convolution's mean, as a 1×1 map: each tap meets the mean of the pixels it reaches."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(F.avg_pool2d(x, x.shape[2:], stride=1, padding=1), self.conv.weight, self.conv.bias)
