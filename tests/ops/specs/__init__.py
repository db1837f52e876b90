"""What the common tests need to know about each op. Every module here lists its ops in `SPECS`."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass

import torch

from gazeops.ops.op import Op


@dataclass
class Spec:
    function: Callable  # the public call, taking only tensors
    op: Op
    definition: Callable  # the same result by a way too simple to be wrong
    arguments: tuple[str, ...]  # the tensors' names, as errors give them
    input_shapes: Callable  # one of `sizes` -> the tensors' shapes, each with the batch first
    sizes: list[tuple[int, ...]]  # batch first; the first is small and ordinary, the others are awkward
    constants: tuple = ()  # what `op` takes after the tensors

    @property
    def name(self):
        return self.op.name

    def inputs(self, size=None, dtype=torch.float32, device="cpu", seed=0):
        generator = torch.Generator().manual_seed(seed)
        shapes = self.input_shapes(*(size or self.sizes[0]))
        return [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]


def all_specs():
    modules = [importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)]
    return [spec for module in modules for spec in module.SPECS]
