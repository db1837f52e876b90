import pytest
import torch

import gazeops
from tests.ops.targets import Target


@pytest.fixture(autouse=True)
def native_kernels_on_nan_filled_outputs():
    # In deterministic mode torch.empty fills with NaN, which shows any element that a kernel skips.
    torch.use_deterministic_algorithms(True, warn_only=True)
    with gazeops.use_backend("native"):
        yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def target(request) -> Target:
    """Parametrise it indirectly, as `tests.ops.harness.for_each` does."""
    with request.param.active():
        yield request.param
