"""Each Triton brings its own compiler, ptxas and launcher, so the checks of Hopper code run under several."""

import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests import other_versions

ROOT = Path(__file__).parents[2]

pytest.importorskip("triton")


@pytest.mark.install
@pytest.mark.parametrize("version", other_versions.TRITONS)
def test_hopper_code_is_clean_and_right(version, thorough):
    if version == importlib.metadata.version("triton"):
        pytest.skip("the other tests run under this Triton")
    options = {
        "cwd": ROOT,
        "env": os.environ | {"PYTHONPATH": str(other_versions.triton(version))},
        "text": True,
    }
    imported = subprocess.check_output(
        [sys.executable, "-c", "import triton; print(triton.__version__)"], **options
    )
    assert imported.strip() == version
    wanted = "sm_90 and not combination and not variant"
    tests = [
        "tests/gpu/test_lint.py",
        "tests/gpu/test_simulated.py",
        "-k",
        wanted,
        *["--thorough"] * thorough,
    ]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *tests]
    run = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options)
    assert run.returncode == 0, run.stdout
