"""The host shim runs a right kernel, and exposes wrong ones."""

import pytest
import torch

from tests.cuda_host.process import SHIM, HostKernels, build, runtime_libraries

pytestmark = pytest.mark.skipif(runtime_libraries() is None, reason="needs AddressSanitizer")


@pytest.fixture(scope="module")
def reverses():
    kernels = HostKernels(build([SHIM / "faulty_kernels.cu"]))

    def run(fault):
        x, out = torch.randn(2, 64), torch.empty(2, 64)
        kernels.reverse(x, fault, out)
        return torch.equal(out, x.flip(1))

    return run


def test_shared_memory_barriers_and_shuffles_work(reverses):
    assert reverses(0)


def test_a_missing_barrier_gives_a_wrong_result(reverses):
    assert not reverses(1)


@pytest.mark.parametrize(
    ("fault", "report"),
    [(2, "heap-buffer-overflow"), (3, "global-buffer-overflow"), (4, "misaligned"), (5, "never reach")],
)
def test_a_fault_is_reported(reverses, fault, report):
    with pytest.raises(AssertionError, match=report):
        reverses(fault)
