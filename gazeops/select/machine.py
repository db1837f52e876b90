"""What is known of one device: its launch settings and verdicts, in a folder named for all they depend on."""

import ctypes
import functools
import importlib.metadata
import json
import platform
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

import torch

from gazeops import extension
from gazeops.cache import cache_folder
from gazeops.select.records import Records, digest, write_json

_LAUNCHES = "launches.json"


def versions(*packages: str) -> dict[str, str]:
    found = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for package in ("gazeops", "triton", *packages):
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


def _driver() -> str:
    """The CUDA version that the driver offers, and its own version where Linux shows it."""
    number = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number))
    module = Path("/sys/module/nvidia/version")
    return f"{number.value} {module.read_text().strip() if module.exists() else ''}".strip()


def identity(device: torch.device) -> dict[str, str]:
    kernels = extension.fingerprint("_C*.so", "ops/**/*.py")
    found = {"hardware": hardware(device), **versions(), "kernels": kernels}
    if device.type == "cuda":
        found["driver"] = _driver()
        found["multiprocessors"] = str(torch.cuda.get_device_properties(device).multi_processor_count)
    return found


class Machine:
    """The files of a device as they stood when this process first asked."""

    def __init__(self, device: torch.device) -> None:
        self.folder = cache_folder() / "trials" / f"{device.type}-{digest(identity(device))}"
        self.launches: dict[str, str] = {}
        try:
            self.launches, self.tuned = dict(json.loads((self.folder / _LAUNCHES).read_bytes())), True
        except (OSError, ValueError, TypeError):
            self.tuned = False

    @property
    def records(self) -> Records:
        """A verdict holds only for the launch settings that it was reached with."""
        return Records(self.folder / digest(self.launches))

    def start_afresh(self, launches: Mapping[str, str]) -> None:
        """Keep these launch settings, and no verdict."""
        write_json(self.folder / _LAUNCHES, launches)
        self.launches, self.tuned = dict(launches), True
        for folder in self.folder.glob("*/"):
            shutil.rmtree(folder, ignore_errors=True)


_machines: dict[tuple[torch.device, int], Machine] = {}


def machine_of(device: torch.device) -> Machine:
    key = device, torch.get_num_threads() if device.type == "cpu" else 0
    return _machines.get(key) or _machines.setdefault(key, Machine(device))


@functools.cache
def _any_cpu_is_tuned() -> bool:
    """Spares most users the search for their own CPU's folder."""
    return any(cache_folder().glob(f"trials/cpu-*/{_LAUNCHES}"))


def cpu_is_tuned() -> bool:
    return _any_cpu_is_tuned() and machine_of(torch.device("cpu")).tuned


def forget() -> None:
    _machines.clear()
    _any_cpu_is_tuned.cache_clear()
