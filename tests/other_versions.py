"""Installs the other versions of torch and Triton that the tests run under, into build/.

`python -m tests.other_versions` does so ahead of the tests, and needs only pip.
"""

import fcntl
import os
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "build" / "other_versions"

OLDEST_TORCH = "2.10.0"
TORCHES = os.environ.get("GAZEOPS_TEST_TORCHES", OLDEST_TORCH).split()
TRITONS = os.environ.get("GAZEOPS_TEST_TRITONS", "3.6.0").split()


def _installed(requirement, *more):
    folder = FOLDER / requirement.replace("==", "-")
    FOLDER.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            options = [
                "-q",
                "--no-compile",
                "--no-warn-conflicts",
                "--upgrade",
                "--target",
                f"{folder}.partial",
            ]
            subprocess.run([sys.executable, "-m", "pip", "install", *options, requirement, *more], check=True)
            Path(f"{folder}.partial").rename(folder)
    return folder


def torch(version):
    """A folder with that torch, and with nothing else but what torch itself needs."""
    return _installed(f"torch=={version}")


def triton(version):
    return _installed(f"triton=={version}", "--no-deps")


if __name__ == "__main__":
    for version in TORCHES:
        torch(version)
    for version in TRITONS:
        triton(version)
