"""The switch between our kernels and plain PyTorch."""

import contextlib
import os
from collections.abc import Iterator

BACKENDS = ("auto", "native", "reference")


def _checked(name: str, source: str) -> str:
    if name not in BACKENDS:
        raise ValueError(f"{source} must be one of {', '.join(BACKENDS)}; got {name!r}")
    return name


# A plain global: torch.compile guards on it, and autograd's threads see it when they recompute a checkpoint.
_backend = _checked(os.environ.get("GAZEOPS_BACKEND", "").lower() or "auto", "GAZEOPS_BACKEND")


def current_backend() -> str:
    return _backend


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Choose how ops run inside the block, in all threads.

    "auto" takes the fastest right path, "native" runs our kernel or raises with the reason, and
    "reference" is plain PyTorch.
    """
    global _backend
    previous, _backend = _backend, _checked(name, "backend")
    try:
        yield
    finally:
        _backend = previous
