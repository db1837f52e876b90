"""Maps that show what a network looks at. They are taken by hooks, so they work on users' networks too."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gazeops.errors import InputError
from gazeops.models.base import GazeModel
from gazeops.models.cta import SerialCTANet
from gazeops.models.fusion import ACFusion
from gazeops.models.gates import SpatialAttention
from gazeops.models.preprocess import FaceInput
from gazeops.nn import CrissCrossAttention, SelfAttention, StripPoolGate
from gazeops.ops.criss_cross import reference as criss_cross

type Pixel = tuple[float, float]  # x and y, as shares of the crop's side
LEFT_EYE = (0.33, 0.38)  # roughly, in a face that looks ahead
SENSITIVITY_CELLS = 16


class Map(NamedTuple):
    """A map of one face."""

    values: np.ndarray  # [h, w]
    over: str = "face"  # or "eyes": both, side by side
    cell: tuple[int, int] | None = None  # for attention weights: the row and column whose they are
    brightest: float | None = None  # where the colours should end, if below the largest value


def attention_maps(
    model: GazeModel,
    *images: Tensor,
    pixel: Pixel = LEFT_EYE,
) -> list[dict[str, Map]]:
    """For each face of a batch, its maps by name. The model's weights, gradients and mode stay as they are.

    `images` are the model's arguments: the faces and, if it takes them, the left and right eyes.
    `pixel` is the place whose attention is shown, from (0, 0) at the top left to (1, 1).
    """
    check_pixel(pixel)
    device = next(model.parameters()).device
    with ExitStack() as undo, torch.inference_mode(False), torch.enable_grad():
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        model.eval()
        # One face at a time: the memory is then that of the smallest training step.
        faces = ([x[None].to(device).clone() for x in one] for one in zip(*images, strict=True))
        return [dict(_maps(model, one, pixel)) for one in faces]


def check_pixel(pixel: Pixel) -> None:
    if len(pixel) != 2 or not all(0 <= share <= 1 for share in pixel):
        raise InputError(f"the pixel is x and y as shares of the face's side, each from 0 to 1; got {pixel}")


class _Trace:
    """One forward pass, and what its layers saw, in the order of their calls."""

    def __init__(self, model: GazeModel, images: list[Tensor]) -> None:
        self.faces: list[Tensor] = []  # normalised, and tracking gradients
        self.gates: list[Tensor] = []  # [h, w]
        self.eye_gates: list[Tensor] = []  # [h, 2w]
        self.crosses: dict[nn.Module, list[tuple[Tensor, Tensor]]] = {}  # queries and keys of each pass
        self.tokens: list[tuple[Tensor, Tensor]] = []  # queries and keys, [1, heads, N, D]
        with ExitStack() as hooks:
            for module in model.modules():
                for layer, hook in self._hooks_for(module):
                    hooks.enter_context(layer.register_forward_hook(hook))
            self.angles: Tensor = model(*images).angles[0]

    def _hooks_for(self, module: Any) -> Iterator[tuple[nn.Module, Callable[..., Any]]]:
        from timm.models.vision_transformer import Attention

        if isinstance(module, FaceInput):
            yield module, self._face
        elif isinstance(module, StripPoolGate):
            yield module.conv3, lambda _, __, logits: self.gates.append(logits[0].sigmoid().mean(0))
        elif isinstance(module, CrissCrossAttention):
            yield module, self._cross
        elif isinstance(module, SelfAttention) or type(module) is Attention:
            yield module.qkv, lambda _, __, qkv: self._tokens(module, qkv)
        elif isinstance(module, ACFusion):
            for spatial in (child for child in module.children() if isinstance(child, SpatialAttention)):
                yield spatial.conv, lambda _, __, x: self.eye_gates.append(torch.hstack([*x[:, 0].sigmoid()]))

    def _face(self, module: nn.Module, inputs: Any, face: Tensor) -> Tensor:
        self.faces.append(face.detach().requires_grad_())
        return self.faces[-1].clone()  # the network may change its input in place

    def _cross(self, layer: Any, inputs: tuple[Tensor], _: Tensor) -> None:
        with torch.no_grad():
            x = inputs[0][:1]
            self.crosses.setdefault(layer, []).append((layer.query_conv(x), layer.key_conv(x)))

    def _tokens(self, layer: Any, qkv: Tensor) -> None:
        ours = isinstance(layer, SelfAttention)
        heads = layer.heads if ours else layer.num_heads
        q, k, _ = qkv.detach().unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        self.tokens.append((q, k) if ours else (layer.q_norm(q).detach(), layer.k_norm(k).detach()))


def _maps(model: GazeModel, images: list[Tensor], pixel: Pixel) -> Iterator[tuple[str, Map]]:
    trace = _Trace(model, images)
    if (sensitivity := _sensitivity(trace)) is not None:
        yield "Sensitivity", Map(_array(sensitivity))
    for height, width in dict.fromkeys(gate.shape for gate in trace.gates):
        alike = torch.stack([gate for gate in trace.gates if gate.shape == (height, width)])
        yield f"Strip gates, {height}×{width}", Map(_array(alike.mean(0)))
    for number, passes in enumerate(trace.crosses.values(), 1):
        name = f"Criss-cross {number}" if len(trace.crosses) > 1 else "Criss-cross"
        cell = _cell_at(pixel, *passes[-1][0].shape[2:])
        weights = [_array(x) for x in _cross_weights(passes, cell)]
        yield name, Map(weights[0], cell=cell)
        if len(passes) > 1:
            # The pixel's own row and column are reached by many paths, and would outshine all else.
            rest = np.delete(np.delete(weights[-1], cell[0], 0), cell[1], 1)
            brightest = float(rest.max()) if rest.size else None
            yield f"{name}, {len(passes)} passes", Map(weights[-1], cell=cell, brightest=brightest)
    # Layers that differ in their tokens, or see them in windows, have no one grid to draw on.
    if len({(len(q), q.shape[2]) for q, _ in trace.tokens}) == 1 and len(trace.tokens[0][0]) == 1:
        yield from _transformer_maps(trace.tokens, 3 if isinstance(model, SerialCTANet) else 1, pixel)
    if trace.eye_gates:
        yield "ACFusion", Map(_array(trace.eye_gates[0]), over="eyes")


def _sensitivity(trace: _Trace) -> Tensor | None:
    """Each cell's share of the gradient of the angles by the pixels; None if the network cuts that off."""
    if not trace.faces or not trace.angles.requires_grad:
        return None
    face = trace.faces[0]
    slopes = [torch.autograd.grad(a, face, retain_graph=True, allow_unused=True)[0] for a in trace.angles]
    if slopes[0] is None:
        return None
    strength = torch.cat(slopes, 1).float().norm(dim=1)
    cells = F.adaptive_avg_pool2d(strength.cpu(), SENSITIVITY_CELLS)[0]
    return cells / cells.sum().clamp(min=torch.finfo(cells.dtype).tiny)


def _cross_weights(passes: list[tuple[Tensor, Tensor]], cell: tuple[int, int]) -> Iterator[Tensor]:
    """The pixel's weights in the last pass, then followed back through each earlier one."""
    weights = torch.zeros_like(passes[-1][0][:, :1])
    weights[0, 0][cell] = 1
    for q, k in reversed(passes):
        weights = _sources(functools.partial(criss_cross.attention, q, k, scale=1.0), weights)
        yield weights[0, 0]


def _transformer_maps(
    layers: list[tuple[Tensor, Tensor]], images: int, pixel: Pixel
) -> Iterator[tuple[str, Map]]:
    """The tokens are a few special ones, then a square grid for each image, the face's first."""
    count = layers[0][0].shape[2]
    side = math.isqrt(count // images)
    special = count - images * side * side
    if special > 8:  # a class token and registers are fewer, so the grid is not square
        return

    def attend(weights: Tensor, q: Tensor, k: Tensor) -> Tensor:
        # Values as wide as the keys keep SDPA on its kernel, which never holds the N×N weights.
        wide = weights[:, None].expand_as(q).contiguous()
        return _sources(functools.partial(F.scaled_dot_product_attention, q, k), wide)[0, :, :, 0].mean(0)

    def on_face(weights: Tensor) -> np.ndarray:
        return _array(weights[special : special + side * side].view(side, side))

    cell, chosen = _cell_at(pixel, side, side), layers[0][0].new_zeros(count)
    chosen[special + cell[0] * side + cell[1]] = 1
    each = [attend(chosen, q, k) for q, k in layers]
    yield "ViT attention", Map(on_face(torch.stack(each).mean(0)), cell=cell)
    # Abnar and Zuidema's rollout, from the mean of the outputs: half of each layer is its residual path.
    weights = torch.full_like(each[0], 1 / count)
    for q, k in reversed(layers):
        weights = (weights + attend(weights, q, k)) / 2
    yield "ViT rollout", Map(on_face(weights))


def _sources(attention: Callable[[Tensor], Tensor], weights: Tensor) -> Tensor:
    """Weights on an attention's outputs -> on its values. It is linear in them, so this is a gradient."""
    values = torch.zeros_like(weights, requires_grad=True)
    return torch.autograd.grad(attention(values), values, weights)[0]


def _cell_at(pixel: Pixel, height: int, width: int) -> tuple[int, int]:
    return min(int(pixel[1] * height), height - 1), min(int(pixel[0] * width), width - 1)


def _array(values: Tensor) -> np.ndarray:
    return values.detach().float().cpu().numpy()
