"""Lists every kernel that some code would start on an H100: ours in Triton and CUDA C++, and PyTorch's."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import gazeops
from gazeops.benchmarks.absent_gpu import Launch, compiling_for, tensors_in

HOPPER = 90

_WIDEST_FOR_A_WARP = {"strip_pool": 128, "strip_gate_backward": 64}  # pixels of a 16-bit channels_last map


class Call(NamedTuple):
    name: str
    tensors: list[Tensor]
    after: int  # this many Triton launches

    def cuda_launches(self) -> int:
        """Rows that are summed in parts take a second launch. That of a very tall map is not counted."""
        first, widest = self.tensors[0], _WIDEST_FOR_A_WARP.get(self.name)
        return 1 + bool(widest and first.stride(1) == 1 and first.shape[3] > widest)


class LaunchLog(TorchDispatchMode):
    """It keeps every tensor alive, so that no two storages have the same address."""

    def __init__(self) -> None:
        super().__init__()
        self.triton: list[Launch] = []
        self.cuda: list[Call] = []
        self.pytorch: list[Call] = []

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function.namespace == "gazeops":
            with self:  # to see the copies that our op makes around its kernels
                return function.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
        result = function(*args, **kwargs)
        inputs, outputs = tensors_in([*args, *kwargs.values()]), tensors_in(result)
        makes_values = storages(outputs).keys() - storages(inputs).keys() and "empty" not in function.__name__
        if makes_values or (function._schema.is_mutable and torch.Tag.inplace_view not in function.tags):
            takes_no_values = function.__name__.startswith("new_") or "_like" in function.__name__
            tensors = outputs if takes_no_values else inputs + outputs
            self.pytorch.append(Call(function.__name__, tensors, len(self.triton)))
        return result

    def launches(self) -> int:
        return len(self.triton) + sum(call.cuda_launches() for call in self.cuda) + len(self.pytorch)

    def tensors(self) -> list[list[Tensor]]:
        """Of each call, with Triton's in their place among the others."""
        ours = [Call(x.compiled.name, x.tensors, place) for place, x in enumerate(self.triton)]
        return [call.tensors for call in sorted(self.cuda + self.pytorch + ours, key=lambda call: call.after)]

    def bytes_given(self) -> int:
        """The size of each tensor, once for each call that gets it."""
        by_size = (sorted(tensors, key=lambda x: x.nbytes) for tensors in self.tensors())
        return sum(sum({x.data_ptr(): x.nbytes for x in tensors}.values()) for tensors in by_size)


class _CudaKernels:
    def __init__(self, log: LaunchLog) -> None:
        self.log = log

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *arguments: self.log.cuda.append(
            Call(name, tensors_in(arguments), len(self.log.triton))
        )


def storages(tensors: list[Tensor]) -> dict[int, int]:
    """Their sizes in bytes, by address."""
    return {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors if x.numel()}


@contextlib.contextmanager
def logging_launches() -> Iterator[LaunchLog]:
    log = LaunchLog()
    with gazeops.use_backend("native"), compiling_for(HOPPER, _CudaKernels(log)) as log.triton, log:
        yield log
