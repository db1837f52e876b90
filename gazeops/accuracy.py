"""The rule that kernels are held to, in the tests and on users' machines. See docs/accuracy.md."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

# Limits on the root-mean-square error; those on the largest error are twice these.
OUTPUT_FACTOR, GRADIENT_FACTOR = 2, 3
FLOOR_UNITS = 2  # of the result's rounding, and as many of the float32 sums', at the tensor's own size

# A true value this far below the inputs is 0, plus float64's own rounding.
_ZERO = 2.0**-36

# In a tensor of a few elements, chance can make both the peer's error and the true value tiny: the terms of a
# sum cancel, their rounding does not. Its limits are widened by the n-th root of _ODDS, which keeps that as
# unlikely for every n, but never so far that a missing term would pass.
_FEW, _ODDS = 64, 1000
_WIDEST_FACTOR, _WIDEST_FLOOR = 16, 1 / 16

type Relayout = Callable[[Tensor], Tensor]


def _largest(x: Tensor) -> float:
    return x.abs().max().item() if x.numel() else 0.0


def _root_mean_square(x: Tensor) -> float:
    return torch.linalg.vector_norm(x).item() / float(x.numel() ** 0.5)


def size_of(inputs: Iterable[Tensor]) -> float:
    """The `inputs_size` of `check_tensor`: the largest finite magnitude in these tensors."""
    return max(_largest(x.detach().nan_to_num(0, 0, 0)) for x in inputs if x.is_floating_point())


def check_tensor(
    name: str, found: Tensor, plain: Tensor, exact: Tensor, gradient: bool, inputs_size: float
) -> None:
    """Raise AssertionError unless `found` is about as close to `exact` as `plain` is.

    `plain` is plain PyTorch's result in the same dtype, and `exact` its result in float64. `inputs_size`
    stands in for the tensor's own size if its true value is 0.
    """
    if (found.shape, found.dtype) != (plain.shape, plain.dtype):
        raise AssertionError(
            f"{name} is {found.dtype} {list(found.shape)}, not {plain.dtype} {list(plain.shape)}"
        )
    if not exact.numel():
        return
    exact = exact.detach()
    errors = found.detach().to(exact) - exact
    plain_errors = (plain.detach().to(exact) - exact).nan_to_num_(0, 0, 0)  # its overflow excuses nothing
    is_zero = _largest(exact) <= _ZERO * inputs_size
    count = int(exact.count_nonzero()) or exact.numel()  # zeros, as from padding, leave nothing to chance
    widening = _ODDS ** (1 / count) if count < _FEW else 1
    number = torch.finfo(found.dtype)
    factor = (GRADIENT_FACTOR if gradient else OUTPUT_FACTOR) * min(widening, _WIDEST_FACTOR)
    floor = min(FLOOR_UNITS * (number.eps + torch.finfo(torch.float32).eps) * widening, _WIDEST_FLOOR)
    for words, measure, times in (("root mean square", _root_mean_square, 1), ("at worst", _largest, 2)):
        # Below the smallest normal number, rounding gets no finer.
        size = max(inputs_size if is_zero else measure(exact), number.smallest_normal)
        error, allowed = measure(errors), times * max(factor * measure(plain_errors), floor * size)
        if not error <= allowed:  # also catches NaN
            raise AssertionError(f"{name} is off by {error:.3g} ({words}); at most {allowed:.3g} is allowed")


def at_a_corner(found: Tensor, plain: Tensor, exact: Tensor) -> Tensor:
    """Where rounding picks the side of a ReLU's corner. Either slope is right, so no gradient may go in."""
    return ((found == 0) != (exact == 0)) | ((plain == 0) != (exact == 0))


class _Forward:
    """A call that has run forward, on the inputs cast to `dtype` if given."""

    def __init__(self, function: Callable[..., Any], inputs: Sequence[Tensor], dtype: torch.dtype | None):
        self.leaves = [(x if dtype is None else x.to(dtype)).detach().requires_grad_() for x in inputs]
        result = function(*self.leaves)
        self.outputs = [result] if isinstance(result, Tensor) else list(result)

    def backward(self, grads: Sequence[Tensor], relayout: Relayout | None) -> list[Tensor]:
        grads = [grad.to(out) for grad, out in zip(grads, self.outputs, strict=True)]
        grads = [relayout(grad) for grad in grads] if relayout else grads
        return list(torch.autograd.grad(self.outputs, self.leaves, grads))


def _random_gradients(outputs: Sequence[Tensor]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    # Multiples of 1/16 are the same numbers in every dtype.
    grads = [torch.randn(out.shape, generator=generator, device="cpu") for out in outputs]
    return [grad.mul_(16).round_().div_(16).to(out.device) for grad, out in zip(grads, outputs, strict=True)]


def outputs_and_gradients(
    function: Callable[..., Any],
    inputs: Sequence[Tensor],
    relayout_gradient: Relayout | None = None,
    dtype: torch.dtype | None = None,
) -> tuple[list[Tensor], list[Tensor]]:
    """Run forward, then backward from a fixed random gradient, with the inputs cast to `dtype` if given."""
    run = _Forward(function, inputs, dtype)
    gradients = run.backward(_random_gradients(run.outputs), relayout_gradient)
    return [out.detach() for out in run.outputs], gradients


def check_accuracy(
    function: Callable[..., Any],
    plain: Callable[..., Any],
    inputs: Sequence[Tensor],
    relayout_gradient: Relayout | None = None,
) -> None:
    """Hold each output of `function`, and the gradient of each input, to `check_tensor`."""
    runs = (
        _Forward(function, inputs, None),
        _Forward(plain, inputs, None),
        _Forward(plain, inputs, torch.float64),
    )
    size = size_of(inputs)
    grads = _random_gradients(runs[2].outputs)
    for index, (found, expected, exact) in enumerate(zip(*(run.outputs for run in runs), strict=True)):
        check_tensor(f"output {index}", found, expected, exact, False, size)
        grads[index].masked_fill_(at_a_corner(found, expected, exact), 0)
    gradients = [run.backward(grads, relayout_gradient) for run in runs]
    for index, (found, expected, exact) in enumerate(zip(*gradients, strict=True)):
        check_tensor(f"gradient {index}", found, expected, exact, True, size)
