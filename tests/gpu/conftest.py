import pytest
import torch

from tests.ops.conftest import native  # noqa: F401


@pytest.fixture
def tf32(request):
    """Parametrise it indirectly with whether torch allows TF32."""
    before, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, request.param
    yield request.param
    torch.backends.cuda.matmul.allow_tf32 = before
