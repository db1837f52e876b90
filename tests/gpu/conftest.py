import pytest
import torch

from tests.ops.conftest import native  # noqa: F401

HOPPER = 90
# Compiling every call takes two to four minutes for each GPU, so only `make test-all` does it for all five.
ON_EVERY_GPU = ("vit", "narrow-nhwc")


@pytest.fixture
def unfilled_tensors(monkeypatch):
    """Where no kernel runs, large tensors need never be touched."""
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", False)


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(items):
    """Tests of one architecture run in one process, which then compiles each binary once."""
    for item in items:
        if hasattr(item, "callspec") and "architecture" in item.callspec.params:
            given = item.callspec.params
            item.add_marker(pytest.mark.xdist_group(f"sm_{given['architecture']}"))
            if given["architecture"] != HOPPER and given.get("name") not in ON_EVERY_GPU:
                item.add_marker(pytest.mark.thorough)


def pytest_make_parametrize_id(val, argname):
    return f"sm_{val}" if argname == "architecture" else None
