"""The launcher's cache, against a stand-in for a compiled kernel."""

from unittest import mock

import pytest
import torch

from gazeops.ops import triton_launcher
from gazeops.ops.attention.triton_settings import Settings
from gazeops.ops.triton_launcher import MAX_PROGRAMS, Strided, launch

SETTINGS = Settings(16, 16, 16, 16)


@pytest.fixture
def kernel(monkeypatch):
    monkeypatch.setattr(triton_launcher, "_plans", {})
    return mock.MagicMock()


def test_a_repeated_launch_goes_straight_to_the_binary_with_the_new_tensors(kernel):
    for _ in range(2):
        x = Strided(torch.empty(8), (1,))
        launch(kernel, 3, (x,), (5,), SETTINGS)
    through_triton = kernel[0]
    through_triton.assert_called_once()
    through_triton.return_value.__getitem__.assert_called_once_with((3, 1, 1))
    assert through_triton.return_value[0].call_args.args[0] is x


def test_anything_that_triton_specialises_on_gets_its_own_binary(kernel):
    x = torch.empty(8)
    launches = [
        (3, (Strided(x, (1,)), x), (5,), SETTINGS),
        (4, (Strided(x, (1,)), x), (5,), SETTINGS),
        (3, (Strided(x[1:], (1,)), x), (5,), SETTINGS),
        (3, (Strided(x, (1,)), x[1:]), (5,), SETTINGS),
        (3, (Strided(x.half(), (1,)), x), (5,), SETTINGS),
        (3, (Strided(x, (2,)), x), (5,), SETTINGS),
        (3, (Strided(x, (1,)), x), (16,), SETTINGS),
        (3, (Strided(x, (1,)), x), (5,), SETTINGS._replace(precision="tf32")),
    ]
    for arguments in launches:
        launch(kernel, *arguments)
    assert kernel[0].call_count == len(launches)


def test_a_grid_past_the_limit_is_refused(kernel):
    with pytest.raises(ValueError, match="programs"):
        launch(kernel, MAX_PROGRAMS + 1, (Strided(torch.empty(8), (1,)),), (), SETTINGS)
