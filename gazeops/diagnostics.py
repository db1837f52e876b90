"""Facts about this installation and machine, and a quick check of the kernels on it."""

import importlib.metadata
import platform
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch

from gazeops import extension
from gazeops.accuracy import check_accuracy
from gazeops.backend import current_backend, use_backend
from gazeops.ops import criss_cross, strips
from gazeops.ops.attention import ATTENTION, PACKED_ATTENTION
from gazeops.ops.convolution import CONVOLUTION
from gazeops.ops.norm import NORM_ACT
from gazeops.ops.op import Op
from gazeops.ops.spatial_attention import SPATIAL_ATTENTION


class _Probe(NamedTuple):
    op: Op
    shapes: list[tuple[int, ...]]
    constants: tuple[Any, ...] = ()
    devices: tuple[str, ...] = ("cpu", "cuda")

    def run(self, *inputs: torch.Tensor) -> Any:
        return self.op(*inputs, *self.constants)


class Finding(NamedTuple):
    op: str
    device: str
    path: str  # what runs, and why if that is not our kernel
    failure: str | None


_MAP = (4, 32, 20, 24)
_PROBES = [
    _Probe(criss_cross.CRISS_CROSS_ATTENTION, [_MAP] * 3, (1.0,)),
    _Probe(criss_cross.AFFINITY, [_MAP] * 2),
    _Probe(criss_cross.AGGREGATE, [(4, 43, 20, 24), _MAP]),
    _Probe(strips.POOL, [_MAP], (True,)),
    _Probe(strips.STRIP_GATE, [_MAP, (4, 32, 20), (4, 32, 24)], (False, 0.0, None, None, None)),
    _Probe(ATTENTION, [(32, 8, 50, 32)] * 3, (0.2,)),
    _Probe(PACKED_ATTENTION, [(32, 50, 3, 8, 32)], (0.2,)),
    _Probe(SPATIAL_ATTENTION, [_MAP, (1, 2, 7, 7), (1,)]),
    _Probe(NORM_ACT, [_MAP, _MAP, (32,), (32,)], (None, None, 1e-5, True)),
    _Probe(CONVOLUTION, [(2, 64, 9, 9), (64, 64, 1, 1)], (None, 1, 0), devices=("cpu",)),
]


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "torch": torch.__version__}
    for package in ("gazeops", "triton", "timm"):
        try:
            found[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            found[package] = "not installed"
    return found


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    name = model[1] if model else platform.machine()
    return f"{name}, {torch.get_num_threads()} threads, {extension.instruction_set}"


def installation() -> dict[str, str]:
    built = (
        "built, but " if extension.library_path("cuda").exists() else "not built (no nvcc at install), and "
    )
    cuda, triton = extension.gpu_problem("cuda"), extension.gpu_problem("triton")
    facts = versions() | {
        "folder": str(Path(__file__).parent),
        "built with": f"compiler {extension.build.compiler}, torch {extension.build.torch_headers}",
        "backend": current_backend(),
        "CPU": hardware(torch.device("cpu")),
        "CUDA kernels": "ready" if cuda is None else cuda if torch.cuda.is_available() else built + cuda,
        "Triton kernels": triton or "ready",
    }
    if torch.cuda.is_available():
        facts["GPU"] = hardware(torch.device("cuda"))
    return facts


def _examine(probe: _Probe, device: str) -> Finding:
    generator = torch.Generator().manual_seed(0)
    dtype = torch.bfloat16 if (device, probe.op.toolkit) == ("cuda", "triton") else torch.float32
    inputs = [torch.randn(shape, generator=generator).to(device, dtype) for shape in probe.shapes]
    inputs = [x.contiguous(memory_format=torch.channels_last) if x.shape == _MAP else x for x in inputs]
    kernel = {"cuda": "CUDA kernel", "triton": "Triton kernel"}[probe.op.toolkit]
    path = kernel if device == "cuda" else f"C++ kernel ({extension.instruction_set})"
    try:
        with warnings.catch_warnings(action="ignore"):  # the finding says it all
            if reason := probe.op.why_reference(*inputs, *probe.constants):
                path = f"plain PyTorch: {reason}"
            check_accuracy(probe.run, use_backend("reference")(probe.run), inputs)
    except Exception as error:
        return Finding(probe.op.name, device, path, str(error))
    return Finding(probe.op.name, device, path, None)


def examine_ops() -> list[Finding]:
    """Run each op on each kind of device here, forward and backward, against float64."""
    devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    return [_examine(probe, device) for device in devices for probe in _PROBES if device in probe.devices]
