"""Which of its candidate launch settings a kernel starts with."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

from torch import Tensor

from gazeops.select.machine import machine_of

type Chooser = Callable[[str, Sequence[str]], str]

_GRID_SCALES = {"usual tiles": 1.0, "larger tiles": 0.5, "smaller tiles": 2.0}

# Not per thread, because backward runs on autograd's threads.
_chooser: Chooser | None = None


def pick[Setting](x: Tensor, launch: str, candidates: Mapping[str, Setting]) -> Setting:
    """The candidate that `gazeops tune` kept for x's device, or else the first.

    `launch` names the kernel and all that its best setting depends on, as in "attention backward bfloat16
    64/64". Calls with the same name must offer the same candidates.
    """
    if _chooser:
        return candidates[_chooser(launch, list(candidates))]
    name = machine_of(x.device).launches.get(launch, "")
    return candidates[name] if name in candidates else next(iter(candidates.values()))


def grid_scale(x: Tensor, kernel: str) -> float:
    """The one setting of the CUDA C++ kernels. Its best value depends on the size, taken in steps of 4."""
    size = f"{x.dtype} to 2^{(x.numel().bit_length() + 1) // 2 * 2} elements".removeprefix("torch.")
    return pick(x, f"{kernel} {size}{' channels_last' * (x.stride(1) == 1)}", _GRID_SCALES)


@contextlib.contextmanager
def choosing(chooser: Chooser) -> Iterator[None]:
    """Inside, `chooser(launch, names of its candidates)` names the candidate for every launch."""
    global _chooser
    before, _chooser = _chooser, chooser
    try:
        yield
    finally:
        _chooser = before
