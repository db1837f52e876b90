import pytest

from tests.ops.targets import Target


@pytest.fixture(autouse=True)
def native(native_kernels_on_nan_filled_outputs):
    pass


@pytest.fixture
def target(request) -> Target:
    """Parametrise it indirectly, as `tests.ops.harness.for_each` does."""
    with request.param.active():
        yield request.param
