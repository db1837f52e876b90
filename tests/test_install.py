"""Installs the package the ways that users do, and runs it away from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests import other_versions

# One worker takes them all, so that the wheel is built once.
pytestmark = [pytest.mark.install, pytest.mark.xdist_group("install")]

ROOT = Path(__file__).parents[1]
# The build reads torch's headers and never imports it, so its environment can do without torch's gigabytes.
LEAN = {"PIP_NO_DEPS": "1", "PIP_COMPILE": "false"}
# The other GPUs are left to test_cuda_build.py, which compiles the same sources as sm_80's PTX.
FULL = LEAN | {"GAZEOPS_CUDA": "1", "TORCH_CUDA_ARCH_LIST": "9.0+PTX"}
SMALLEST = LEAN | {"GAZEOPS_CUDA": "0", "GAZEOPS_AVX": "0"}

UNDER_THE_OLDEST = ["tests/ops", "tests/select/test_trial.py", "tests/test_compat.py"]
UNDER_THE_OLDEST += ["tests/accelerate/test_compiled.py"]
QUICKER = ["tests/ops/test_kernels.py", "tests/test_compat.py"]

USE_THE_KERNELS = """
import sys, torch, gazeops
assert not {"triton", "cv2", "timm"} & set(sys.modules)
assert gazeops.__file__.startswith(sys.prefix), gazeops.__file__
from gazeops import diagnostics
for finding in diagnostics.examine_ops():
    assert finding.failure is None, finding
    if finding.device == "cpu" and finding.op != "convolution":  # that one needs AVX2
        assert finding.path.startswith("C++ kernel"), finding
"""
USE_THE_LAYERS = """
import copy, importlib.util, torch, gazeops
assert not any(map(importlib.util.find_spec, ["numpy", "timm", "typer", "pydantic", "safetensors"]))
x = torch.randn(2, 64, 24, 24, requires_grad=True)
for layer in (gazeops.nn.CrissCrossAttention, gazeops.nn.StripPoolGate, gazeops.nn.CoordAttention):
    with gazeops.use_backend("native"):
        layer(64)(x).sum().backward()

class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.proj = torch.nn.Linear(64, 192), torch.nn.Linear(64, 64)
        self.num_heads, self.scale = 2, 32**-0.5

    def forward(self, x):
        b, n, _ = x.shape
        q, k, v = self.qkv(x).reshape(b, n, 3, self.num_heads, -1).permute(2, 0, 3, 1, 4).unbind(0)
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v)
        return self.proj(out.transpose(1, 2).reshape(b, n, -1))

model, tokens = torch.nn.Sequential(Block()), torch.randn(64, 49, 64)
expected = model(tokens)
report = gazeops.accelerate(model)
with gazeops.use_backend("native"), torch.profiler.profile() as profile:
    torch.testing.assert_close(model(tokens), expected)
assert any(event.name.startswith("gazeops::") for event in profile.events()), report
"""


def run(*command, cwd, env=None, check=True):
    result = subprocess.run(command, cwd=cwd, env=os.environ | (env or {}), capture_output=True, text=True)
    assert not check or result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result


class Environment:
    """A venv that sees the packages in `borrowed`: by default those of the one under test, less gazeops."""

    def __init__(self, folder, borrowed=None):
        venv.create(folder)
        self.folder, self.python = folder, folder / "bin/python"
        self.packages = next(folder.glob("lib/*/site-packages"))
        (self.packages / "borrowed.pth").write_text(str(borrowed or sysconfig.get_path("purelib")))

    def install(self, *arguments, env=None):
        run(
            sys.executable,
            "-m",
            "pip",
            "--python",
            self.python,
            "install",
            *arguments,
            cwd=self.folder,
            env=env,
        )

    def install_gazeops(self, source, env=LEAN):
        self.install("--ignore-installed", source, env=env)

    def run(self, *arguments, **options):
        return run(self.python, *arguments, **{"cwd": self.folder} | options)


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """The project's files, with nothing built, as a git repository."""
    folder = tmp_path_factory.mktemp("checkout") / "gazeops"
    ignored = [line.strip("/") for line in (ROOT / ".gitignore").read_text().split()]
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".git", *ignored))
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
        run("git", *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(checkout, tmp_path_factory):
    """Built by pip from the sdist, with the CUDA kernels if there is an nvcc."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--sdist", "--no-isolation", "--outdir", folder, cwd=checkout)
    # With the headers of the torch under test, ccache has the objects. The git install is isolated.
    build = ["pip", "wheel", "--no-build-isolation", *folder.glob("*.tar.gz")]
    run(sys.executable, "-m", *build, cwd=folder, env=FULL)
    return next(folder.glob("gazeops-*-abi3-*.whl"))


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("venv"))
    environment.install_gazeops(wheel)
    return environment


def test_wheel_from_the_sdist(installed):
    installed.run("-c", USE_THE_KERNELS)
    assert {path.name for path in installed.packages.iterdir() if path.is_dir() and not path.suffix} == {
        "gazeops"
    }
    report = run(installed.folder / "bin/gazeops", "doctor", cwd=installed.folder).stdout
    assert "C++ kernel" in report
    assert not shutil.which("nvcc") or "nvcc" not in report


def test_the_wheel_holds_every_source_and_data_file(installed, checkout):
    for folder in ("benchmarks", "cli", "models", "predict", "report", "train"):
        for path in (checkout / folder).rglob("*"):
            if path.suffix in (".py", ".toml", ".html"):
                assert (installed.packages / "gazeops" / path.relative_to(checkout)).exists()


def test_types(installed):
    # mypy cannot follow the mapping of folders to packages, so it reads the installed copy.
    installed.run("-m", "mypy", "--config-file", ROOT / "pyproject.toml", "-p", "gazeops")


def test_a_checkout_that_hides_the_installed_package_says_so(installed, checkout):
    assert (
        "start Python in another folder"
        in installed.run("-c", "import gazeops", cwd=checkout, check=False).stderr
    )


def test_install_from_a_git_url_without_nvcc(checkout, tmp_path):
    environment = Environment(tmp_path)
    # pip clones the repository and then builds the folder, so this covers `pip install .` too.
    environment.install_gazeops(f"git+file://{checkout}", SMALLEST)
    environment.run("-c", USE_THE_KERNELS, env={"CUDA_VISIBLE_DEVICES": ""})
    assert "nvcc" in run(tmp_path / "bin/gazeops", "doctor", cwd=tmp_path).stdout


@pytest.mark.parametrize("version", other_versions.TORCHES)
def test_beside_another_torch_alone_with_no_rebuild(version, wheel, thorough, tmp_path):
    torch = other_versions.torch(version)
    try:
        environment = Environment(tmp_path / "venv", borrowed=torch)
        environment.install("--no-deps", wheel)
        environment.run("-c", USE_THE_KERNELS + USE_THE_LAYERS)
        if version == other_versions.OLDEST_TORCH:
            environment.install("numpy", "pytest", "hypothesis", "setuptools")  # torch.compile needs the last
            # The tests are copied, because the checkout would hide the installed package.
            shutil.copytree(ROOT / "tests", environment.folder / "tests")
            left_out = "not (triton or cuda or seeds or 65536 or process)"
            tests = UNDER_THE_OLDEST if thorough else QUICKER
            environment.run("-m", "pytest", "-q", "--import-mode=importlib", *tests, "-k", left_out)
    finally:
        shutil.rmtree(torch)  # gigabytes
