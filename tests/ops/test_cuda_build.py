"""The CUDA kernels compile for the GPUs that we support, and keep their values in registers there."""

import re
import shutil
import subprocess

import pytest

from tests.cuda_host.process import KERNEL_SOURCES, SOURCE_FLAGS

GPUS = {"sm_80", "sm_86", "sm_90", "sm_100", "sm_120"}


@pytest.mark.thorough  # the install tests compile the same sources for Hopper
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("source", KERNEL_SOURCES, ids=lambda path: path.parent.name)
def test_compiles_without_spills(source, tmp_path):
    flags = [*SOURCE_FLAGS, "-O3", "-DNDEBUG", "--expt-relaxed-constexpr", "--fatbin", "-Xptxas=-v"]
    # The kernels have no code for one GPU alone, so one pass of the slow front end serves them all.
    gpus = {"sm_90"} if source.parent.name == "attention" else GPUS  # those run on no other
    flags += ["-arch=compute_80", f"-code={','.join(sorted(gpus))}"]
    run = subprocess.run(["nvcc", *flags, source, "-o", tmp_path / "out"], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    pattern = r"function '(\w+)' for '(sm_\d+)'.*?(\d+) bytes stack frame, (\d+) bytes spill stores"
    kernels = re.findall(pattern, run.stderr, re.DOTALL)
    assert {gpu for _, gpu, _, _ in kernels} == gpus
    assert not [kernel for kernel in kernels if kernel[2:] != ("0", "0")]
