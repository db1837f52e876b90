"""Builds CUDA source for the host, under AddressSanitizer, and calls its kernels in another process."""

import hashlib
import os
import pickle
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from filelock import FileLock

from tests.cuda_host import worker

SHIM = Path(__file__).parent
CSRC = SHIM.parents[1] / "csrc"
TORCH = Path(torch.__file__).parent
KERNEL_SOURCES = sorted(CSRC.glob("*/cuda.cu"))
SOURCE_FLAGS = ["-std=c++20", "-DTORCH_TARGET_VERSION=0x020a000000000000", f"-I{CSRC}", f"-I{TORCH}/include"]
# A misaligned access, which the host would forgive, is a fault on a GPU.
SANITIZE = ["-fsanitize=address,alignment", "-fno-sanitize-recover=all"]
COMPILER = shlex.split(os.environ.get("CXX", "c++"))


def runtime_libraries():
    """What has to be loaded before Python starts; None if the compiler has no AddressSanitizer."""
    paths = [
        subprocess.check_output([*COMPILER, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return paths if all(map(os.path.isabs, paths)) else None


def build(sources):
    """A library of these sources. It is kept in build/, so that parallel and later test runs share it."""
    headers = [*CSRC.rglob("*.cuh"), *SHIM.glob("*.h"), *SHIM.rglob("*.cuh")]
    headers += CSRC.rglob("*.h")
    sources = [*sources, SHIM / "runtime.cpp"]
    digest = hashlib.sha256(
        b"".join(path.read_bytes() for path in sorted({*headers, *sources, Path(__file__)}))
    )
    folder = CSRC.parent / "build" / "cuda_host" / digest.hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    library = folder / "kernels.so"

    def compile_one(source):
        flags = [f"-I{SHIM}", *SOURCE_FLAGS, *SANITIZE, "-Og", "-g1", "-fPIC", "-fno-strict-aliasing"]
        subprocess.run(
            [
                *COMPILER,
                *flags,
                "-c",
                "-xc++",
                source,
                "-o",
                folder / f"{source.parent.name}-{source.name}.o",
            ],
            check=True,
        )
        return folder / f"{source.parent.name}-{source.name}.o"

    with FileLock(folder / "lock"), ThreadPoolExecutor(os.cpu_count()) as pool:
        if not library.exists():
            link = [*SANITIZE, "-shared", f"-L{TORCH}/lib", "-ltorch_cpu", "-o", folder / "linked.so"]
            subprocess.run([*COMPILER, *pool.map(compile_one, sources), *link], check=True)
            (folder / "linked.so").rename(library)
    return library


class HostKernels:
    """Stands in for `torch.ops.gazeops_kernels`. A fault in a kernel fails that call, with the report."""

    def __init__(self, *libraries):
        self.libraries = libraries
        self.process = None
        self.launches = 0  # of CUDA grids, so far

    def start(self):
        environment = {"LD_PRELOAD": " ".join(runtime_libraries()), "ASAN_OPTIONS": "detect_leaks=0"}
        self.log = tempfile.NamedTemporaryFile("w+")  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-P", worker.__file__, *self.libraries],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=open(self.log.name, "a"),  # noqa: SIM115
            env=os.environ | environment,
        )

    def call(self, name, arguments):
        if self.process is None:
            self.start()
        # A tensor that is passed twice stays one tensor.
        tensors = {id(x): worker.pack(x) for x in arguments if isinstance(x, torch.Tensor)}
        packed = [tensors.get(id(x), x) for x in arguments]
        try:
            pickle.dump((name, packed), self.process.stdin)
            self.process.stdin.flush()
            reply = pickle.load(self.process.stdout)
        except (EOFError, BrokenPipeError):
            reply = None
        if reply is None:
            raise AssertionError(f"{name} crashed:\n{self.log.read()}")
        if isinstance(reply, Exception):
            raise reply
        written, launches = reply
        self.launches += launches
        for index, result in written.items():
            arguments[index].data.copy_(worker.unpack(**result))

    def __getattr__(self, name):
        return lambda *arguments: self.call(name, arguments)
