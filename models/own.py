"""A user's own network, behind the interface of ours. Its code comes from the caller, never from a file."""

import contextlib
import copy
import inspect
import os
import pkgutil
import sys
from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gazeops.errors import InputError
from gazeops.models.base import GazeModel, GazeOutput
from gazeops.models.options import OWN, OwnOptions
from gazeops.models.preprocess import EYE_SIZE, EyeInput, FaceInput

type Network = nn.Module | Callable[..., nn.Module] | str  # a module, a factory, or "package.module:factory"
HOW_TO_GIVE = "pass it again, as --model package.module:factory or from Python as model="


class OwnModel(GazeModel):
    """Normalises the crops and calls `network`, a copy of the user's module."""

    options: OwnOptions
    replayable = False  # a CUDA graph would silently fix whatever its Python code decides from the data

    def __init__(self, name: str, options: OwnOptions, network: Network) -> None:
        super().__init__(name, options)
        self.network: Any = _build(network, options)
        self.needs_eyes = _asks_for_eyes(self.network)
        self.face_input = FaceInput(options.image_size)
        self.eye_input = EyeInput(EYE_SIZE, "bilinear")

    def forward(
        self, face: Tensor, left_eye: Tensor | None = None, right_eye: Tensor | None = None
    ) -> GazeOutput:
        images = [self.face_input(face)]
        if self.needs_eyes:
            images += self.eye_input(left_eye, right_eye).unflatten(0, (2, face.shape[0])).unbind()
        if not isinstance(self.network, GazeModel):
            images = [x.clone(memory_format=torch.contiguous_format) for x in images]
        output = self.network(*images)
        return GazeOutput(_widened(_angles_in(output, face.shape[0])), output)

    def loss(self, output: GazeOutput, angles: Tensor) -> Tensor:
        if not callable(getattr(self.network, "loss", None)):
            return F.l1_loss(output.angles, angles)
        loss = self.network.loss(_widened(output.heads), angles)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise InputError(f"your model's loss must be a tensor of one number; got {_describe(loss)}")
        return loss.reshape(())

    def trunks(self) -> list[nn.Module]:
        children = self.network.named_children()
        return [module for name, module in children if name in ("trunk", "backbone", "vit")]

    def heads(self) -> list[nn.Module]:
        """The linear layers that give one or two numbers; without any, all that follows the trunks."""
        if isinstance(self.network, GazeModel):
            return self.network.heads()
        layers = self.network.modules()
        last: list[nn.Module] = [m for m in layers if isinstance(m, nn.Linear) and m.out_features <= 2]
        trunks = self.trunks()
        return last or [module for module in self.network.children() if trunks and module not in trunks]

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """The layout stays the user's choice: channels_last would break the common `x.view(len(x), -1)`."""
        if not isinstance(self.network, GazeModel):
            kwargs.pop("memory_format", None)
        return super().to(*args, **kwargs) if args or kwargs else self

    @torch.no_grad()
    def try_out(self, device: torch.device) -> None:
        """Runs two blank faces. That shows a wrong size at once, and gives lazy layers their weights."""
        size = self.options.image_size
        shapes = [(3, size, size), (1, EYE_SIZE, EYE_SIZE), (1, EYE_SIZE, EYE_SIZE)]
        self.to(device).eval()
        try:
            self(*(torch.zeros(2, *shape, device=device) for shape in shapes))
        except (RuntimeError, TypeError, AssertionError) as error:
            raise InputError(
                f"your model fails on faces of [2, 3, {size}, {size}] (--image-size sets their size): {error}"
            ) from error
        if not any(parameter.requires_grad for parameter in self.parameters()):
            raise InputError("your model has no parameter to train")


def is_network(model: Any) -> bool:
    """Whether `model` gives a user's code, and not just a name."""
    return callable(model) or (isinstance(model, str) and ":" in model)


def name_of(model: Any) -> Any:
    """What runs and files call `model`. For a user's it is a label, from which nothing can be imported."""
    if not is_network(model):
        return model
    if isinstance(model, OwnModel):
        return model.name
    label = model if isinstance(model, str) else getattr(model, "__name__", type(model).__name__)
    return OWN + label.rpartition(":")[2]


def arguments_of(network: Network) -> list[str]:
    """The names that a factory takes. Each can be set like an option of our models."""
    factory = _imported(network)
    if isinstance(factory, nn.Module):
        return []
    parameters = inspect.signature(factory).parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]


def _imported(network: Network) -> Any:
    if not isinstance(network, str):
        return network
    if os.getcwd() not in sys.path:  # as under `python -m`, but behind the installed packages
        sys.path.append(os.getcwd())
    try:
        found = pkgutil.resolve_name(network)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"cannot import the model {network!r}: {error}. For the function or class `make` in "
            "nets/mine.py, write nets.mine:make"
        ) from error
    if not callable(found):
        raise InputError(f"{network} must be a torch.nn.Module or make one; it is {_describe(found)}")
    return found


def _build(network: Network, options: OwnOptions) -> nn.Module:
    source = _imported(network)
    if isinstance(source, nn.Module):
        # Folds, seeds and loaded checkpoints must not share weights.
        try:
            return copy.deepcopy(source.network if isinstance(source, OwnModel) else source)
        except (RuntimeError, TypeError) as error:
            raise InputError(
                f"your model cannot be copied ({error}); pass a function that makes it"
            ) from error
    known = arguments_of(source)
    arguments = {
        key: value for key, value in options.model_dump().items() if key != "image_size" or key in known
    }
    try:
        inspect.signature(source).bind(**arguments)
    except TypeError as error:
        raise InputError(
            f"cannot call your model's factory with {arguments or 'no arguments'}: {error}"
        ) from None
    module = source(**arguments)
    if not isinstance(module, nn.Module):
        raise InputError(f"your model's factory must return a torch.nn.Module; got {_describe(module)}")
    # `lambda: Net(backbone)` gives the same backbone each time, and one fold would start from another's.
    with contextlib.suppress(RuntimeError, TypeError):
        module = copy.deepcopy(module)
    return module


def _asks_for_eyes(network: nn.Module) -> bool:
    if hasattr(network, "needs_eyes"):
        return bool(network.needs_eyes)
    parameters = inspect.signature(network.forward).parameters
    required = [p for p in parameters.values() if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
    return len(required) == 3 or "left_eye" in parameters


def _angles_in(output: Any, count: int) -> Tensor:
    angles = getattr(output, "angles", output)
    if isinstance(angles, dict):
        angles = angles.get("angles")
    elif isinstance(angles, tuple | list) and angles:
        angles = angles[0]
    if not (isinstance(angles, Tensor) and angles.is_floating_point() and angles.shape == (count, 2)):
        raise InputError(
            f"your model must return [{count}, 2] yaw and pitch in radians for {count} faces, alone, first "
            f"in a tuple or as `angles`; got {_describe(output if angles is None else angles)}"
        )
    return angles


def _widened(value: Any) -> Any:
    """Autocast's bfloat16 results as float32, which the labels are."""
    if isinstance(value, Tensor) and value.is_floating_point():
        return value.to(torch.promote_types(value.dtype, torch.float32))
    if type(value) is dict:
        return {key: _widened(item) for key, item in value.items()}
    if type(value) in (tuple, list) or hasattr(value, "_make"):
        return getattr(value, "_make", type(value))(map(_widened, value))
    return value


def _describe(value: Any) -> str:
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
