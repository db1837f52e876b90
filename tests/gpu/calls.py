"""The calls that the checks without a GPU are run on, and the binaries that they start."""

import contextlib
import functools
import itertools

import pytest
import torch

import gazeops
from gazeops.accuracy import outputs_and_gradients
from gazeops.benchmarks.absent_gpu import compiling_for, each_candidate
from tests.gpu import attention_calls, norm_calls, strip_calls
from tests.gpu.attention_calls import Call

_MAPS = {"nchw": torch.contiguous_format, "nhwc": torch.channels_last}


def _criss_cross(name, width, v_width, h, w, layout):
    shapes = [(1, channels, h, w) for channels in (width, width, v_width)]
    function = functools.partial(gazeops.criss_cross_attention, scale=width**-0.5)
    return Call(f"{name}-{layout}", function, shapes, layout=_MAPS[layout])


# These take mostly the same binaries through several turns of their loops.
_LONGER = [
    Call("vit", gazeops.packed_attention, [(2, 197, 3, 2, 64)]),
    Call("many-keys", gazeops.attention, [(1, 1, 133, 64), (1, 1, 530, 64), (1, 1, 530, 64)]),
    *(_criss_cross("long-rows", 8, 64, 2, 136, layout) for layout in _MAPS),
    Call("many-slices", gazeops.attention, [(1, 1, 97, 64), (1, 1, 97, 64), (1, 1, 97, 264)]),
]

CALLS = {
    call.name: call for call in [*attention_calls.CALLS, *strip_calls.CALLS, *norm_calls.CALLS, *_LONGER]
}


def _float32_products(layout, tf32):
    """Aligned sizes take the most shared memory, because their loads are prefetched into it."""
    shapes = [(1, 47, 16, 32), (1, 16, 16, 32)]
    name = f"variant-products-{'tf32' if tf32 else 'float32'}-{layout}"
    return Call(name, gazeops.criss_cross_aggregate, shapes, torch.float32, _MAPS[layout], tf32)


# The same kernels in other layouts and dtypes. To save time, only two GPUs get these, under the installed
# Triton: Hopper, and the one with the least shared memory.
_VARIANTS = [
    CALLS["strip-layer"]._replace(name="variant-strip-layer-nchw", layout=torch.contiguous_format),
    CALLS["narrow-nchw"]._replace(name="variant-narrow-nchw-tf32", dtype=torch.float32, tf32=True),
    _float32_products("nchw", tf32=False),
    _float32_products("nhwc", tf32=True),
]
CALLS |= {call.name: call for call in _VARIANTS}


def each_call_on(*architectures):
    """Parametrises a test by `architecture` and by the `name` of a call."""
    pairs = itertools.product(architectures, CALLS)
    wanted = [(gpu, name) for gpu, name in pairs if gpu in (86, 90) or not name.startswith("variant")]
    return pytest.mark.parametrize(("architecture", "name"), wanted)


def for_architecture(call, architecture):
    """The two 16-bit types share their settings and sizes, so each GPU is given one of them."""
    return call._replace(dtype=torch.float16) if (call.dtype, architecture) == (torch.bfloat16, 86) else call


@contextlib.contextmanager
def allowing_tf32(allowed):
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = matmul.allow_tf32, cudnn.allow_tf32
    matmul.allow_tf32 = cudnn.allow_tf32 = allowed
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = before


def distinct(launches):
    """One launch of each binary."""
    return list({launch.compiled.hash: launch for launch in launches}.values())


def binaries_of(call, architecture):
    """Under every candidate setting. Triton keeps them, so only the first test to ask has to wait."""
    call = for_architecture(call, architecture)
    with gazeops.use_backend("native"), allowing_tf32(call.tf32), compiling_for(architecture) as launches:
        for _ in each_candidate():
            outputs_and_gradients(call.function, call.inputs())
    assert launches, f"{call.name} starts no Triton kernel"
    return distinct(launches)
