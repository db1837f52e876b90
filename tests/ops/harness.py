"""The error rule, and the grid of ops and targets that tests run over."""

import re

import pytest
import torch

import gazeops
from gazeops.accuracy import check_accuracy, outputs_and_gradients
from gazeops.ops import kernels
from tests.ops.specs import all_specs
from tests.ops.targets import all_targets
from tests.threads import on_threads, using_threads

SPECS = all_specs()
TARGETS = all_targets()
MANY_THREADS = 32


def for_each(names=None, emulated=True, dtypes=False, sizes=False, per_sample=False):
    """Parametrise a test by `spec` and `target`, and if asked by `dtype` and `size`."""
    rows = []
    for spec in SPECS:
        for target in TARGETS:
            if (names and spec.name not in names) or spec.op.toolkit not in target.toolkits:
                continue
            if target.emulated and not emulated:
                continue
            if (per_sample and spec.mixes_samples) or (spec.cpu_dtypes and target.name != "cpu"):
                continue
            for dtype in (spec.cpu_dtypes or target.dtypes) if dtypes else [None]:
                for size in spec.sizes if sizes else [None]:
                    words = [
                        spec.name,
                        target.name,
                        dtype and str(dtype)[6:],
                        size and "x".join(map(str, size)),
                    ]
                    values = [value for value in (spec, target, dtype, size) if value is not None]
                    rows.append(pytest.param(*values, id="-".join(filter(None, words))))
    arguments = ["spec", "target"] + ["dtype"] * dtypes + ["size"] * sizes
    return pytest.mark.parametrize(arguments, rows, indirect=["target"])


def reference(function):
    def run(*inputs):
        with gazeops.use_backend("reference"):
            return function(*inputs)

    return run


def assert_accurate(function, inputs, relayout_gradient=None):
    """Outputs and gradients obey the error rule, with `function` under the reference backend as the peer."""
    peer, threads = reference(function), torch.get_num_threads()
    if threads <= MANY_THREADS:
        return check_accuracy(function, peer, inputs, relayout_gradient)
    # So many are there to test the kernels. PyTorch would only spend its time waking them.
    with using_threads(1):
        check_accuracy(on_threads(threads, function), peer, inputs, relayout_gradient)


def assert_close(found, expected, share=1e-5):
    """Each tensor is within this share of its own largest value."""
    for a, b in zip(as_tuple(found), as_tuple(expected), strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=share * b.abs().max().item())


def results(function, inputs):
    outputs, gradients = outputs_and_gradients(function, inputs)
    return [*outputs, *gradients]


def as_tuple(outputs):
    return tuple(outputs) if isinstance(outputs, tuple | list) else (outputs,)


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x


def assert_kernels_check_their_tensors(run, monkeypatch, by_name=True):
    """Repeats each kernel call that `run` makes with one tensor broken. Returns the kernels' names."""
    calls = []

    class Recorder:
        def __getattr__(self, name):
            kernel = getattr(torch.ops.gazeops_kernels, name).default
            return lambda *arguments: (calls.append((kernel, arguments)), kernel(*arguments))[1]

    monkeypatch.setattr(kernels, "compiled", Recorder)
    run()
    assert calls
    for kernel, arguments in calls:
        names = "|".join(re.escape(a.name) for a in kernel._schema.arguments)
        message = rf"\b({names})\b.* must" if by_name else " must "
        for index, x in enumerate(arguments):
            if isinstance(x, torch.Tensor) and x.numel():
                for broken in (x[None], x.short(), torch.cat([x, x])):
                    with torch.no_grad(), pytest.raises(RuntimeError, match=message):
                        kernel(*arguments[:index], broken, *arguments[index + 1 :])
    return {kernel.name() for kernel, _ in calls}
