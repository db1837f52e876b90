import pytest
import torch

import gazeops


@pytest.fixture(autouse=True)
def native_kernels():
    """Under "auto", inputs as small as these tests' would go to the original operations."""
    torch.manual_seed(0)
    with gazeops.use_backend("native"):
        yield
