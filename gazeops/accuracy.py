"""The rule that kernels are held to, in the tests and in `gazeops doctor`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

OUTPUT_FACTOR, GRADIENT_FACTOR = 2, 3
FLOOR_UNITS = 4  # of rounding, at the size of the largest true value (or of 1, if that is larger)

Relayout = Callable[[Tensor], Tensor]


def outputs_and_gradients(
    function: Callable[..., Any],
    inputs: Sequence[Tensor],
    relayout_gradient: Relayout | None = None,
    dtype: torch.dtype | None = None,
) -> tuple[list[Tensor], list[Tensor]]:
    """Run forward, then backward from a fixed random gradient, with the inputs cast to `dtype` if given."""
    leaves = [(x if dtype is None else x.to(dtype)).detach().requires_grad_() for x in inputs]
    result = function(*leaves)
    outputs = [result] if isinstance(result, Tensor) else list(result)
    generator = torch.Generator().manual_seed(0)
    # Multiples of 1/16 are the same numbers in every dtype.
    grads = [(torch.randn(out.shape, generator=generator) * 16).round().div(16).to(out) for out in outputs]
    if relayout_gradient:
        grads = [relayout_gradient(grad) for grad in grads]
    return [out.detach() for out in outputs], list(torch.autograd.grad(outputs, leaves, grads))


def _largest(x: Tensor) -> float:
    return x.abs().max().item() if x.numel() else 0.0


def check_accuracy(
    function: Callable[..., Any],
    plain: Callable[..., Any],
    inputs: Sequence[Tensor],
    relayout_gradient: Relayout | None = None,
) -> None:
    """Raise AssertionError unless `function` errs at most twice as much as `plain` (gradients: three times).

    Errors are measured against `plain` in float64.
    """
    ours = outputs_and_gradients(function, inputs, relayout_gradient)
    theirs = outputs_and_gradients(plain, inputs, relayout_gradient)
    truth = outputs_and_gradients(plain, inputs, relayout_gradient, torch.float64)
    for kind, factor, *groups in zip(
        ("output", "gradient"), (OUTPUT_FACTOR, GRADIENT_FACTOR), ours, theirs, truth, strict=True
    ):
        for index, (found, expected, exact) in enumerate(zip(*groups, strict=True)):
            if (found.shape, found.dtype) != (expected.shape, expected.dtype):
                raise AssertionError(
                    f"{kind} {index} is {found.dtype} {list(found.shape)}, "
                    f"not {expected.dtype} {list(expected.shape)}"
                )
            floor = FLOOR_UNITS * torch.finfo(found.dtype).eps * max(_largest(exact), 1.0)
            error, allowed = _largest(found - exact), max(factor * _largest(expected - exact), floor)
            if not error <= allowed:  # also catches NaN
                raise AssertionError(
                    f"{kind} {index} is off by {error:.3g}; at most {allowed:.3g} is allowed"
                )
