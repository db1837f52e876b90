"""Maps the top-level folders into the gazeops package and compiles csrc/ with ninja.

torch.utils.cpp_extension is not used: it refuses an nvcc whose version differs from torch's, and an isolated
build picks its own torch. The stable ABI needs only torch's headers and libtorch_cpu, from any torch >= 2.10.
"""

import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

from ninja import BIN_DIR, ninja_syntax
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

FOLDERS = {"gazeops": "gazeops"} | {
    f"gazeops.{name}": name for name in ("benchmarks", "cli", "models", "predict", "report", "train")
}
OBJECTS = Path("build/kernels")  # setuptools' own folder is a new one for each editable build
COMMON_FLAGS = ["-std=c++20", "-O3", "-DNDEBUG", "-DTORCH_TARGET_VERSION=0x020a000000000000"]
HOST_FLAGS = ["-fPIC", "-fvisibility=hidden"]
# One library per instruction set, so that the linker can never hand AVX-512 code to an older CPU.
INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if platform.machine() == "x86_64" and os.environ.get("GAZEOPS_AVX") != "0":
    AVX2 = ["-mavx2", "-mfma", "-mf16c"]
    INSTRUCTION_SETS |= {
        "avx2": AVX2,
        "avx512": [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"],
    }


def find_nvcc() -> str | None:
    if os.environ.get("GAZEOPS_CUDA") == "0":
        return None
    return shutil.which("nvcc") or shutil.which(
        "nvcc", path=f"{os.getenv('CUDA_HOME', '/usr/local/cuda')}/bin"
    )


def architecture_flags() -> list[str]:
    # sm_80 code also runs on sm_86 and sm_89; the PTX serves GPUs newer than sm_90.
    flags = []
    for entry in (os.environ.get("TORCH_CUDA_ARCH_LIST") or "8.0;9.0+PTX").replace(";", " ").split():
        number = entry.removesuffix("+PTX").replace(".", "")
        flags.append(f"-gencode=arch=compute_{number},code=sm_{number}")
        if entry.endswith("+PTX"):
            flags.append(f"-gencode=arch=compute_{number},code=compute_{number}")
    return flags


def flags_for(source: str, flags: list[str]) -> list[str]:
    """The CUDA attention kernels run on Hopper alone, whichever GPUs the others are built for."""
    if source != "csrc/attention/cuda.cu":
        return flags
    return [
        *(flag for flag in flags if not flag.startswith("-gencode")),
        "-gencode=arch=compute_90,code=sm_90",
    ]


def library(name: str, paths: set[Path], flags: list[str], language: str = "c++") -> Extension:
    sources = sorted(map(str, paths))
    return Extension(
        f"gazeops.{name}", sources, extra_compile_args=flags, language=language, py_limited_api=True
    )


def libraries() -> list[Extension]:
    schemas = {*Path("csrc").glob("*/schema.cpp"), Path("csrc/core/module.cpp")}
    cpu, cuda = set(Path("csrc").glob("*/*.cpp")) - schemas, set(Path("csrc").glob("*/*.cu"))
    found = [library("_C", schemas, ["-DPy_LIMITED_API=0x030c0000"])]
    for name, flags in INSTRUCTION_SETS.items():
        found.append(library(f"_C_{name}", cpu, [*flags, "-ffp-contract=fast", "-fno-math-errno"]))
    if find_nvcc():
        found.append(library("_C_cuda", cuda, architecture_flags(), language="cuda"))
    return found


class NinjaBuild(build_ext):
    """Builds all libraries in one parallel, incremental ninja run."""

    def build_extensions(self) -> None:
        torch = Path(importlib.util.find_spec("torch").origin).parent
        # Each isolated build has torch in a new place. Behind a link, the commands stay the same for ccache.
        headers = OBJECTS / "torch"
        OBJECTS.mkdir(parents=True, exist_ok=True)
        headers.unlink(missing_ok=True)
        headers.symlink_to(torch / "include")
        includes = [f"-I{folder}" for folder in ("csrc", headers, sysconfig.get_path("include"))]
        link = ["-shared", f"-L{torch / 'lib'}", "-ltorch_cpu", "-ldl"]
        compiler = shlex.split(f"{os.environ.get('CXX_LAUNCHER', '')} {os.environ.get('CXX', 'c++')}")
        compilers = {"c++": [*compiler, *HOST_FLAGS]}
        if nvcc := find_nvcc():
            # nvcc links too: it knows where its own static runtime lies, even behind a wrapper script.
            compilers["cuda"] = [nvcc, "--expt-relaxed-constexpr", f"-Xcompiler={','.join(HOST_FLAGS)}"]

        def quoted(words: list[str]) -> str:
            return ninja_syntax.escape(shlex.join(words))

        script = OBJECTS / "build.ninja"
        with script.open("w") as file:
            ninja = ninja_syntax.Writer(file, width=10_000)
            ninja.variable("builddir", str(OBJECTS))
            ninja.rule("compile", "$tool $flags -MMD -MF $out.d -c $in -o $out", depfile="$out.d", deps="gcc")
            ninja.rule("link", f"$tool $in {quoted(link)} -o $out")
            for extension in self.extensions:
                tool, folder = {"tool": quoted(compilers[extension.language])}, OBJECTS / extension.name
                flags, needs = [*COMMON_FLAGS, *extension.extra_compile_args, *includes], []
                if extension.language == "c++":
                    flags += shlex.split(os.environ.get("CXXFLAGS", ""))
                    header = Path(shutil.copy2("csrc/core/precompiled.h", OBJECTS / f"{extension.name}.h"))
                    needs, as_header = [f"{header}.gch"], {"flags": quoted([*flags, "-x", "c++-header"])}
                    ninja.build(needs, "compile", str(header), variables=tool | as_header)
                    flags += ["-include", str(header)]
                objects = [f"{folder}/{source}.o" for source in extension.sources]
                for source, target in zip(extension.sources, objects, strict=True):
                    own = {"flags": quoted(flags_for(source, flags))}
                    ninja.build(target, "compile", source, needs, variables=tool | own)
                ninja.build(self.get_ext_fullpath(extension.name), "link", objects, variables=tool)
        jobs = os.environ.get("MAX_JOBS") or str(os.cpu_count())
        subprocess.run([shutil.which("ninja", path=BIN_DIR) or "ninja", "-f", script, "-j", jobs], check=True)


setup(
    package_dir=FOLDERS,
    packages=[
        name
        for package, folder in FOLDERS.items()
        for name in (package, *(f"{package}.{sub}" for sub in find_packages(folder)))
    ],
    ext_modules=libraries(),
    cmdclass={"build_ext": NinjaBuild},
    options={"bdist_wheel": {"py_limited_api": "cp312"}},
)
