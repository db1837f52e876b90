import os
from pathlib import Path

import pytest
import torch

import gazeops
from tests import detector_file


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the tests marked `thorough`")


def pytest_runtest_setup(item):
    if item.get_closest_marker("thorough") and not item.config.getoption("thorough"):
        pytest.skip("needs --thorough")


def pytest_collection_modifyitems(items):
    """These take minutes each. Started last, they would leave the other workers idle."""
    items.sort(key=lambda item: item.path.name not in ("test_other_cpus.py", "test_other_tritons.py"))


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Keeps the tests' crops out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GAZEOPS_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True, scope="session")
def fetched_detector():
    """The file that `make test` has fetched. Without it, the tests go to the hub."""
    with pytest.MonkeyPatch.context() as patch:
        if detector_file.FILE.exists():
            patch.setenv("GAZEOPS_DETECTOR", str(detector_file.FILE))
        yield


@pytest.fixture(scope="session")
def thorough(request):
    return request.config.getoption("thorough")


@pytest.fixture(scope="session")
def photos():
    """A folder of real face photos with a labels.csv."""
    if not os.environ.get("GAZEOPS_TEST_PHOTOS"):
        pytest.skip("GAZEOPS_TEST_PHOTOS is not set")
    return Path(os.environ["GAZEOPS_TEST_PHOTOS"])


@pytest.fixture
def native_kernels_on_nan_filled_outputs():
    # In deterministic mode torch.empty fills with NaN, which shows any element that a kernel skips.
    torch.use_deterministic_algorithms(True, warn_only=True)
    with gazeops.use_backend("native"):
        yield
    torch.use_deterministic_algorithms(False)
