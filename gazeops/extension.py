"""Loads the compiled libraries, and says why a kind of kernel cannot run here."""

import ctypes
import functools
import hashlib
import importlib
import importlib.util
from pathlib import Path
from typing import Literal

import torch

Toolkit = Literal["cuda", "triton", "both"]

_FOLDER = Path(__file__).parent


def library_path(name: str) -> Path:
    return _FOLDER / f"_C_{name}.abi3.so"


@functools.cache
def fingerprint(*patterns: str) -> str:
    """Of these files of the package. It tells builds of one version apart."""
    found = hashlib.sha256()
    for path in sorted(path for pattern in patterns for path in _FOLDER.glob(pattern)):
        found.update(path.read_bytes())
    return found.hexdigest()[:20]


if importlib.util.find_spec("gazeops._C") is None:
    raise ImportError(
        f"{_FOLDER} holds gazeops' source but not its compiled kernels. If gazeops is installed, this "
        "checkout hides it: start Python in another folder. To work in the checkout, run `pip install -e .`"
    )

build = importlib.import_module("gazeops._C")
# torch's own choice, so ATEN_CPU_CAPABILITY steers both.
_capability = torch.backends.cpu.get_cpu_capability().lower()
instruction_set = _capability if library_path(_capability).exists() else "baseline"
torch.ops.load_library(library_path(instruction_set))


@functools.cache
def _cuda_library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(library_path("cuda")))
    library.gazeops_cuda_problem.restype = ctypes.c_char_p
    library.gazeops_scale_grids.argtypes = [ctypes.c_float]
    return library


def scale_cuda_grids(scale: float) -> None:
    """Size this thread's next CUDA C++ launches for this many times the GPU's multiprocessors."""
    _cuda_library().gazeops_scale_grids(scale)


def _cuda_problem() -> str | None:
    if not library_path("cuda").exists():
        return "gazeops was built without nvcc; install the CUDA toolkit, then reinstall gazeops"
    try:
        torch.ops.load_library(library_path("cuda"))
    except OSError as error:
        return f"the CUDA kernels do not load: {error.__cause__ or error}"
    problem = _cuda_library().gazeops_cuda_problem()
    return problem and f"the CUDA kernels do not run on this GPU and driver: {problem.decode()}"


def _triton_problem() -> str | None:
    if torch.cuda.get_device_capability() < (8, 0):
        return "the Triton kernels need a GPU of compute capability 8.0 or newer"
    try:
        # The first use of the driver compiles Triton's C helpers, which is what fails without a compiler.
        importlib.import_module("triton.runtime").driver.active.get_current_target()
    except Exception as error:
        return f"Triton does not start (it needs a C compiler and Python's headers): {error}"
    return None


@functools.cache
def gpu_problem(toolkit: Toolkit, device: int | None = None) -> str | None:
    """Why the kernels written with this toolkit cannot run on this GPU (by default the current one)."""
    if torch.version.cuda is None:
        return "this torch was built without CUDA"
    if not torch.cuda.is_available():
        return "torch finds no GPU"
    if toolkit == "both":
        return gpu_problem("cuda", device) or gpu_problem("triton", device)
    with torch.cuda.device(torch.cuda.current_device() if device is None else device):
        return _cuda_problem() if toolkit == "cuda" else _triton_problem()
