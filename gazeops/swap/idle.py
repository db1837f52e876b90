"""Remembers the calls in which none of our ops ran, so that the next such call costs no checks.

On a small input, or one in a format that the kernels do not take, those checks would slow the layer down.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gazeops import compat
from gazeops.backend import current_backend

_MOST_CALLS = 256


class _Running(threading.local):
    used = False


_running = _Running()


def note_use() -> None:
    if not torch.compiler.is_dynamo_compiling():
        _running.used = True


class IdleCalls:
    def __init__(self) -> None:
        self.known: set[Any] = set()

    @staticmethod
    def key(training: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What the rules go by. None where a call is not to be remembered."""
        if torch.compiler.is_dynamo_compiling() or current_backend() != "auto":
            return None
        if compat.hooks_saved_tensors():  # a graph and the layer's own forward differ in their order
            return None
        tensors = [
            (x.shape, x.stride(), x.dtype, x.is_cpu, x.requires_grad)
            for x in (*args, *kwargs.values())
            if type(x) is Tensor and x.layout == torch.strided and not x.is_nested
        ]
        return (training, torch.is_grad_enabled(), compat.any_autocast(), *tensors) if tensors else None

    def watch(self, key: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if key is None:
            return function(*args, **kwargs)
        outer, _running.used = _running.used, False
        try:
            result = function(*args, **kwargs)
            if not _running.used:
                if len(self.known) >= _MOST_CALLS:
                    self.known.clear()
                self.known.add(key)
            return result
        finally:
            _running.used = outer
