"""The Triton kernels, run on CPU tensors by Triton's interpreter through their real launch code.

TRITON_INTERPRET=1 would hold for the whole process, and so rule out a real GPU and compiling. This switches
the interpreter on for one test at a time.
"""

import contextlib
import dataclasses
import functools
import types
import warnings
from unittest import mock

import numpy as np
import pytest
import torch

from gazeops.ops import kernels
from tests.ops.targets import Target


@contextlib.contextmanager
def triton_kernels_on_cpu_tensors(hopper):
    """Sends the ops to the Triton launchers, with the settings for this kind of GPU."""
    pytest.importorskip("triton")
    with (
        mock.patch.object(kernels, "triton_or_cpu", lambda family, x: kernels.triton(family)),
        mock.patch.object(kernels.triton("attention"), "is_hopper", return_value=hopper),
        mock.patch("gazeops.ops.strips.triton_settings.is_hopper", return_value=hopper),
    ):
        yield


def _multiply_adds(a, b, total):
    """In a GPU's order, by which q·kᵀ and k·qᵀ round alike. numpy's order depends on shapes and strides."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    for step in range(a.shape[-1]):
        total = (a[..., step, None] * b[..., None, step, :] + total).astype(np.float32)
    return total


def _with_a_gpus_arithmetic(builder):
    """The interpreter multiplies the bits of bfloat16 as integers, truncates casts, and ignores TF32."""
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    create_dot, cast = builder.create_dot, builder.cast_impl

    def widen(x):
        if x.dtype.scalar != tl.bfloat16:
            return TensorHandle(x.data.astype(np.float32), tl.float32)
        return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def cast_impl(x, dtype):
        if dtype.scalar != tl.bfloat16:
            return cast(widen(x) if x.dtype.scalar == tl.bfloat16 else x, dtype)
        return TensorHandle(torch.tensor(x.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    def operand(x, precision):
        if x.dtype.scalar == tl.float32 and precision.name == "TF32":  # tensor cores ignore the low 13 bits
            return TensorHandle((x.data.view(np.int32) & -(1 << 13)).view(np.float32), tl.float32)
        return widen(x)

    def dot(a, b, acc, precision, *rest):
        if a.dtype.scalar == tl.float32 and precision.name == "IEEE":
            return TensorHandle(_multiply_adds(a.data, b.data, acc.data), tl.float32)
        return create_dot(operand(a, precision), operand(b, precision), acc, precision, *rest)

    return mock.patch.multiple(builder, create_dot=dot, cast_impl=cast_impl)


def _with_boolean_comparisons(builder):
    """A comparison keeps its operands' type, so a mask from two scalars ends as integers and is refused."""
    import triton.language as tl

    binary_op = builder.binary_op

    def typed(lhs, rhs, op):
        result = binary_op(lhs, rhs, op)
        if result.data.dtype == np.bool_:
            result.dtype = tl.int1
        return result

    return mock.patch.object(builder, "binary_op", typed)


@functools.cache
def _interpreted(function):
    from triton.runtime.interpreter import InterpretedFunction

    return InterpretedFunction(function)


def _remembering(numpy_type):
    """The interpreter builds its table of numpy's types anew for every operation."""
    known = {}

    def look_up(dtype):
        name = dtype.scalar.name
        return known[name] if name in known else known.setdefault(name, numpy_type(dtype))

    return look_up


@contextlib.contextmanager
def interpreted(hopper=True):
    with triton_kernels_on_cpu_tensors(hopper), contextlib.ExitStack() as stack:
        import triton
        import triton.language as tl
        from triton.runtime import interpreter

        # The interpreter swaps the language's functions at every call, which is slow. Once will do.
        scope = interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
        stack.callback(scope.restore)
        # Triton 3.6 takes int() of a one-element array, which recent numpy refuses.
        scope.set_attr(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))
        builder = interpreter.interpreter_builder
        for patch in (
            mock.patch.object(interpreter, "_patch_lang", return_value=type(scope)()),
            mock.patch.object(interpreter, "_get_np_dtype", _remembering(interpreter._get_np_dtype)),
            mock.patch.multiple(
                triton.JITFunction,
                run=lambda self, *args, **kwargs: _interpreted(self.fn).run(*args, **kwargs),
                __call__=lambda self, *args, **kwargs: _interpreted(self.fn).rewrite()(*args, **kwargs),
            ),
            mock.patch.object(
                builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False)
            ),
            _with_a_gpus_arithmetic(builder),
            _with_boolean_comparisons(builder),
            warnings.catch_warnings(action="ignore", category=RuntimeWarning),  # numpy's, about NaN and inf
        ):
            stack.enter_context(patch)
        yield


TARGET = Target(
    "triton", dtypes=(torch.float32, torch.float16), toolkits=("triton",), active=interpreted, emulated=True
)
