"""Makes a kernel known to torch, so that it can be traced, compiled and profiled."""

from collections.abc import Callable
from typing import Any

import torch
import torch.compiler.config

from gazeops import compat, extension
from gazeops.ops import kernels
from gazeops.select import launches

library = torch.library.Library("gazeops", "DEF")
# torch.compile's cache on disk knows an op by its name alone, and would go on using another build's backward.
torch.compiler.config.cache_key_tag += f" gazeops {extension.fingerprint('ops/**/*.py')}"


class Kernel:
    """`torch.ops.gazeops.<name>`, without autograd.

    `allocate(*inputs)` returns the empty outputs. Tracing runs it alone, so fake and real outputs cannot
    differ in their strides. `launch(*inputs, *outputs)` fills them; by default it is the C++, CUDA or Triton
    kernel of the same name. `check(*inputs)` guards the calls that come through `torch.ops`.

    `toolkit` is what the GPU kernel is written with, and `family` the folder of its Triton launchers.
    """

    def __init__(
        self,
        schema: str,
        allocate: Callable[..., Any],
        launch: Callable[..., None] | None = None,
        check: Callable[..., None] | None = None,
        toolkit: extension.Toolkit = "cuda",
        family: str = "",
    ) -> None:
        self.name = library.define(schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
        self.allocate, self.launch = allocate, launch or self._launch_namesake
        self.toolkit, self.family = toolkit, family

        def checked(function: Callable[..., Any]) -> Callable[..., Any]:
            return (lambda *inputs: check(*inputs) or function(*inputs)) if check else function

        library.impl(self.name, checked(self.run), "CPU")
        library.impl(self.name, checked(self.run), "CUDA")
        torch.library.register_fake(f"gazeops::{self.name}", checked(allocate), lib=library)
        self.torch_op = getattr(torch.ops.gazeops, self.name).default

    def __call__(self, *inputs: Any) -> Any:
        # The way through torch's dispatcher costs several microseconds, and only what watches calls needs it.
        return self.torch_op(*inputs) if compat.is_watched(inputs) else self.run(*inputs)

    def run(self, *inputs: Any) -> Any:
        outputs, x = self.allocate(*inputs), inputs[0]
        if x.is_cuda:
            # This also loads the CUDA library for a compiled graph that comes from torch's cache.
            if problem := extension.gpu_problem(self.toolkit, x.device.index):
                raise RuntimeError(f"{self.name} has no kernel to run: {problem}")
            if self.toolkit != "triton":
                extension.scale_cuda_grids(launches.grid_scale(x, self.name))
        self.launch(*inputs, *as_tuple(outputs))
        return outputs

    def _launch_namesake(self, *arguments: Any) -> None:
        found = kernels.triton_or_cpu(self.family, arguments[0]) if self.family else kernels.compiled()
        getattr(found, self.name)(*arguments)


def as_tuple(outputs: Any) -> tuple[Any, ...]:
    return outputs if type(outputs) is tuple else (outputs,)
