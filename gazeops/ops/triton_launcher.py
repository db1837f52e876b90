"""Starts every Triton kernel: on the right device and stream, and cheaply after the first time."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

MAX_PROGRAMS = 2**31 - 1  # grids have one axis, because the other two end at 65,535
FULL_GPU = 2 * 132  # programs: two for each multiprocessor of an H100
_MAX_PLANS = 4096

_plans: dict[tuple[Any, ...], Any] = {}


class Strided(NamedTuple):
    """A tensor as a kernel sees it: [sample, line, position, channel]."""

    data: Tensor
    strides: tuple[int, ...]


def dot_precision(dtype: torch.dtype) -> str:
    """The `input_precision` of `tl.dot` that torch's own setting allows."""
    allowed = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if allowed else "ieee"


@functools.cache
def is_hopper(device: int) -> bool:
    return torch.cuda.get_device_capability(device)[0] == 9


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def launch(
    kernel: Any, programs: int, tensors: tuple[Any, ...], numbers: tuple[Any, ...], settings: Any
) -> None:
    """Run `kernel(*tensors, *numbers, settings)`.

    `tensors` are `Strided`, plain or None, the first one `Strided`. `settings` is the kernel's one
    constexpr: a named tuple that includes `warps`, `stages` and `registers` (a cap, or None).
    """
    if programs > MAX_PROGRAMS:
        raise ValueError(f"the input needs {programs} programs, and a GPU starts at most {MAX_PROGRAMS}")
    if programs == 0:
        return
    first = tensors[0].data
    device = first.get_device()
    # All that Triton specialises on. Its own look-up of the same costs several times the launch.
    key = (kernel.fn, device, programs, numbers, settings, *map(_layout, tensors))
    # Triton takes the current device, and torch's current stream on it.
    with torch.cuda.device(device):
        if plan := _plans.get(key):
            plan(*tensors, *numbers, settings)
            return
        grid = (programs, 1, 1)
        options = {"num_warps": settings.warps, "num_stages": settings.stages, "maxnreg": settings.registers}
        compiled = kernel[grid](*tensors, *numbers, settings, **options, enable_fp_fusion=True)
        if compiled is not None:  # the interpreter compiles nothing
            if len(_plans) >= _MAX_PLANS:
                _plans.clear()
            _plans[key] = compiled[grid]


def _layout(x: Strided | Tensor | None) -> Any:
    if isinstance(x, Strided):
        return x.data.data_ptr() % 16, x.data.dtype, x.strides
    return None if x is None else (x.data_ptr() % 16, x.dtype)
