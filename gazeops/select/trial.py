"""Runs an op's kernel on seeded inputs: is it right, and is it faster than what would run otherwise?"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gazeops.accuracy import at_a_corner, check_tensor, size_of
from gazeops.compat import compiled_afresh, lend_the_compiler
from gazeops.errors import first_line
from gazeops.select.calls import Call, Described
from gazeops.select.records import Verdict
from gazeops.timing import time_in_turns

if TYPE_CHECKING:
    from gazeops.ops.base import Op

type Function = Callable[..., Any]
# Held while a kernel runs; see Records.note.
type Note = Callable[[], contextlib.AbstractContextManager[None]]

# A check needs float64, so it takes fewer samples than a large call, and shortens very long sides.
_CHECKED_ELEMENTS = 2**21
_LONGEST_SIDES = (1024, 256, 64)  # each in turn, until the reference fits in memory
_ROUNDS, _TURN_MS = 5, 4


class DeviceLost(RuntimeError):
    """A kernel has left the GPU unusable for this process."""


def apart[Result](job: Callable[[], Result], device: torch.device, compiles: bool = False) -> Result:
    """Run on a new thread, which has none of the caller's autocast, grad mode, hooks, tracing or streams."""

    index = device.index if device.type == "cuda" else -1

    def run() -> Result:
        # Autograd's own thread for this GPU may be the one that is waiting for us.
        with torch.autograd.set_multithreading_enabled(False), torch.cuda.device(index):
            return job()

    _finish_work(device)  # so that the caller's own faults are not blamed on a kernel
    with ThreadPoolExecutor(1, "gazeops-trial") as pool:
        return (lend_the_compiler(lambda: pool.submit(run)) if compiles else pool.submit(run)).result()


def _finish_work(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _failure(call: Call, device: torch.device, error: Exception) -> Verdict:
    try:
        _finish_work(device)
    except RuntimeError:  # after an illegal access, every CUDA call fails
        return Verdict(call, "crashes", first_line(error))
    return Verdict(call, "fails", first_line(error), lasting=not isinstance(error, torch.OutOfMemoryError))


def _inputs(op: "Op", call: Call, device: torch.device) -> list[Any]:
    generator = torch.Generator(device).manual_seed(0)
    return [
        x.stand_in(generator, index < op.batched_inputs) if isinstance(x, Described) else x
        for index, x in enumerate(call.arguments)
    ]


def _cast(inputs: Sequence[Any], dtype: torch.dtype) -> list[Any]:
    def cast(x: Tensor) -> Tensor:
        return x.detach().to(dtype).requires_grad_(x.requires_grad) if x.is_floating_point() else x

    return [cast(x) if isinstance(x, Tensor) else x for x in inputs]


class _Run:
    """One forward pass, ready for backward."""

    def __init__(self, function: Function, inputs: Sequence[Any]) -> None:
        self.tensors = [x for x in inputs if isinstance(x, Tensor)]
        result = function(*inputs)
        self.outputs = [result] if isinstance(result, Tensor) else list(result)

    def backward(self, grads: Sequence[Tensor]) -> Sequence[Tensor]:
        leaves = [x for x in self.tensors if x.requires_grad]
        pairs = [(y, g.to(y.dtype)) for y, g in zip(self.outputs, grads, strict=True) if y.requires_grad]
        return torch.autograd.grad([y for y, _ in pairs], leaves, [g for _, g in pairs]) if pairs else ()

    def random_gradients(self) -> list[Tensor]:
        generator = torch.Generator(self.outputs[0].device).manual_seed(1)
        # Multiples of 1/16 are the same numbers in every dtype.
        return [torch.empty_like(y).normal_(0, 16, generator=generator).round_() / 16 for y in self.outputs]


def _smaller(op: "Op", call: Call, longest: int) -> Call:
    batched = {i: x for i, x in enumerate(call.arguments[: op.batched_inputs]) if isinstance(x, Described)}
    # A shortened side keeps its remainder, and so the kernel's last, partial tile.
    shapes = op.shortened([x.shape for x in batched.values()], lambda n: min(n, longest + n % 64))
    sample = max(math.prod(shape[1:]) for shape in shapes)
    batch = min(shapes[0][0], max(_CHECKED_ELEMENTS // sample, 2))
    shapes = [(min(batch, samples), *sides) for samples, *sides in shapes]  # a broadcast batch stays 1
    resized = {i: x.resized(shape) for (i, x), shape in zip(batched.items(), shapes, strict=True)}
    return call._replace(arguments=tuple(resized.get(i, x) for i, x in enumerate(call.arguments)))


class _NoReference(Exception):
    pass


@contextlib.contextmanager
def _running_the_reference() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        raise _NoReference(first_line(error)) from None


def _compare(op: "Op", call: Call, device: torch.device, note: Note) -> None:
    """Raises AssertionError if the kernel breaks the error rule."""
    fresh = functools.partial(_inputs, op, call, device)  # an op may update its inputs
    inputs = fresh()
    with note():
        ours = _Run(op.trial_kernel, inputs)
        _finish_work(device)
    with _running_the_reference():
        # PyTorch need not use TF32 where it may. float16 has as many digits, and shows what TF32 costs.
        rounds = any(call.tf32) and op.toolkit != "cuda"
        plain = _Run(op.trial_reference, _cast(fresh(), torch.float16) if rounds else fresh())
        exact = _Run(op.trial_reference, _cast(fresh(), torch.float64))
    size, runs = size_of(ours.tensors), (ours, plain, exact)

    def compare(what: str, *tensors: Sequence[Tensor]) -> None:
        for index, (found, expected, truth) in enumerate(zip(*tensors, strict=True)):
            if found.is_floating_point():
                expected = expected.to(found.dtype) if rounds else expected
                check_tensor(f"{what} {index}", found, expected, truth, what == "gradient", size)
            elif not torch.equal(found, truth):
                raise AssertionError(f"{what} {index} differs")

    compare("output", *(run.outputs for run in runs))
    compare("afterwards, input", *(run.tensors for run in runs))
    grads = ours.random_gradients()
    for grad, found, expected, truth in zip(grads, *(run.outputs for run in runs), strict=True):
        grad.masked_fill_(at_a_corner(found, expected, truth), 0)
    with note():
        gradients = [ours.backward(grads)]
        _finish_work(device)
    with _running_the_reference():
        gradients += [plain.backward(grads), exact.backward(grads)]
    compare("gradient", *gradients)


def check(op: "Op", call: Call, device: torch.device, note: Note) -> Verdict:
    for longest in _LONGEST_SIDES:
        try:
            _compare(op, _smaller(op, call, longest), device, note)
        except _NoReference as error:
            verdict = Verdict(call, "fails", f"there is nothing to check it by ({error})", lasting=False)
        except AssertionError as error:
            return Verdict(call, "wrong", str(error))
        except Exception as error:
            verdict = _failure(call, device, error)
            if verdict.lasting:
                break
        else:
            return Verdict(call, "right")
    return verdict


def _warm_step(function: Function, inputs: Sequence[Any], device: torch.device) -> Callable[[], object]:
    """Forward, and backward if the call has one."""
    grads = _Run(function, inputs).random_gradients()

    def step() -> object:
        return _Run(function, inputs).backward(grads)

    step()
    _finish_work(device)
    return step


def _median_ms(steps: dict[str, Callable[[], object]], call: Call, device: torch.device) -> list[float]:
    timings = time_in_turns(steps, device, _ROUNDS, _TURN_MS, without_python=call.setting != "eager")
    return [timing.median_ms for timing in timings.values()]


def time_alone(op: "Op", call: Call, device: torch.device, note: Note) -> Verdict:
    """The device's own time for the kernel, to compare launch settings by."""
    try:
        inputs = _inputs(op, call, device)
        with note():
            step = _warm_step(op.trial_kernel, inputs, device)
            (ms,) = _median_ms({"kernel": step}, call._replace(setting="replayed"), device)
    except Exception as error:
        return _failure(call, device, error)
    return Verdict(call, "right", kernel_ms=ms)


def compiles_peer(op: "Op", call: Call) -> bool:
    return call.setting == "compiled" and not op.peer_is_a_library


def race(op: "Op", call: Call, device: torch.device, note: Note) -> Verdict:
    """Time a kernel that is known to be right beside the reference, at the call's real sizes."""
    try:
        inputs = _inputs(op, call, device)
        with note():
            ours = _warm_step(op.trial_kernel, inputs, device)
    except torch.OutOfMemoryError:
        return Verdict(call, "right", "there was no memory to time it", lasting=False)
    except Exception as error:
        return _failure(call, device, error)
    peers = {"PyTorch": op.trial_reference}
    if compiles_peer(op, call):  # where it does not compile, the eager one is what there is
        peers = {"compiled PyTorch": compiled_afresh(op.trial_reference), **peers}
    for name, peer in peers.items():
        try:
            mine, theirs = _median_ms({"ours": ours, name: _warm_step(peer, inputs, device)}, call, device)
        except Exception as error:
            if (failure := _failure(call, device, error)).outcome == "crashes":
                return failure
            continue
        detail = f"{mine:.3g} ms against {theirs:.3g} for {name}, {theirs / mine:.2f}×"
        return Verdict(call, "faster" if mine <= theirs else "slower", detail, mine)
    return Verdict(call, "faster", f"PyTorch cannot run it ({failure.detail})", lasting=False)
