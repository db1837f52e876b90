"""The CUDA kernels' own source, run on the host under AddressSanitizer."""

import contextlib
import functools
from unittest import mock

import pytest

from gazeops import extension
from gazeops.ops import kernels
from tests.cuda_host.process import KERNEL_SOURCES, HostKernels, build, runtime_libraries
from tests.ops.targets import Target


@functools.cache
def host_kernels():
    if runtime_libraries() is None:
        pytest.skip("the C++ compiler has no AddressSanitizer")
    return HostKernels(extension.build.__file__, build(KERNEL_SOURCES))


@contextlib.contextmanager
def active():
    with mock.patch.object(kernels, "compiled", return_value=host_kernels()):
        yield


TARGET = Target("cuda_host", toolkits=("cuda",), active=active, emulated=True)
