"""Ways round torch's limits, and its private names for which there is no public one."""

import contextlib
import functools
import importlib.abc
import importlib.machinery
import sys
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as every_module


def constant_under_compile[Function: Callable[..., Any]](function: Function) -> Function:
    """torch.compiler.assume_constant_result, which would import the whole compiler to set this mark."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def compiled_afresh(function: Callable[..., Any], fullgraph: bool = False) -> Callable[..., Any]:
    """`torch.compile` for fixed sizes, with a cache of its own."""

    def call(*inputs: Any) -> Any:
        return function(*inputs)

    # torch.compile caches by code object, and stops compiling one that has too many variants.
    fresh = types.FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__)
    return torch.compile(fresh, dynamic=False, fullgraph=fullgraph)


_PLAIN_TYPES = frozenset({Tensor, nn.Parameter, float, int, bool, str, type(None)})


def is_watched(inputs: Sequence[Any]) -> bool:
    """Whether a compiler, a profiler, a dispatch mode or a tensor subclass wants to see a call with these."""
    return (
        torch.compiler.is_dynamo_compiling()
        or not _PLAIN_TYPES.issuperset(map(type, inputs))
        or inputs[0].is_meta
        or torch._C._len_torch_dispatch_stack() > 0
        or torch.autograd._profiler_enabled()
    )


def is_fake(x: Any) -> bool:
    """Whether it is a compiler's tensor, which has sizes and strides but no values."""
    return isinstance(x, torch._subclasses.FakeTensor)


_HAS_EXPORT_FLAG = hasattr(torch.compiler, "_is_exporting_flag")  # torch 2.16 has none


def is_exporting() -> bool:
    """Under torch 2.10, the public `is_exporting()` is also true inside every torch.compile."""
    if _HAS_EXPORT_FLAG:
        return torch.compiler._is_exporting_flag or torch.jit.is_tracing()  # type: ignore[attr-defined]
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def transforms_gradients() -> bool:
    """Whether a torch.func transform or forward-mode differentiation is at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def any_autocast() -> bool:
    """False only if autocast is off on every kind of device, which is quicker to ask than about one."""
    return (
        torch.compiler.is_dynamo_compiling()
        or torch._C._is_any_autocast_enabled()
        or torch.is_autocast_enabled("mps")
    )


def records_gradients(inputs: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*inputs)


def below_autograd() -> Any:
    """Inside, an op skips its autograd kernel."""
    return torch._C._AutoDispatchBelowAutograd()


def bare_apply(function: Any) -> Callable[..., Any]:
    """`function.apply` without its preparations for torch.func, which take longer than the call."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


@functools.cache
def _cpu_has(feature: str) -> bool:
    # ATEN_CPU_CAPABILITY=avx2 asks for an older CPU's behaviour, and those lack both features.
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    return getattr(torch.cpu, f"_is_{feature}_supported")()


@constant_under_compile
def cpu_has_amx() -> bool:
    return _cpu_has("amx_tile")


@constant_under_compile
def cpu_has_bfloat16() -> bool:
    """Whether it has AVX-512's bfloat16 products."""
    return _cpu_has("avx512_bf16")


def has_hooks(module: nn.Module) -> bool:
    """Whether a call of this module would run a hook, its own or one for all modules."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )


def is_compiled(module: nn.Module) -> bool:
    """Whether `module.compile()` has been called."""
    return module._compiled_call_impl is not None


def hooks_saved_tensors() -> bool:
    """True in a checkpointed forward and in its repetition, which must save the same tensors in order."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def tables_of(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The module's own children, parameters and buffers. These follow later changes, and hold None too."""
    return module._modules, module._parameters, module._buffers


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def example_of(value: Any) -> Any:
    """The number that a symbolic one had in the call being traced. Unlike int(), this adds no guard."""
    return value.node.hint if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) else value


def keep_gpu_busy(milliseconds: float) -> None:
    """Queue a kernel that spins for at least about this long."""
    torch.cuda._sleep(int(milliseconds * 3e6))  # cycles


@contextlib.contextmanager
def _own_compile_metrics() -> Iterator[None]:
    # torch 2.10 has one record for all threads, and refuses a second compilation's entries in it.
    from torch._dynamo import utils

    outer = vars(utils).get("_METRICS_CONTEXT")
    if outer is not None:
        vars(utils)["_METRICS_CONTEXT"] = type(outer)(on_exit=utils.record_compilation_metrics)
    try:
        yield
    finally:
        if outer is not None:
            vars(utils)["_METRICS_CONTEXT"] = outer


def lend_the_compiler(start: Callable[[], Future[Any]]) -> Future[Any]:
    """Wait for a job that calls torch.compile on another thread, although this one may be compiling too."""
    from torch._dynamo.convert_frame import compile_lock

    turn = threading.Condition(compile_lock)  # waiting on it frees the lock, however often it is held

    def wake(_: object) -> None:
        with turn:
            turn.notify_all()

    with turn, _own_compile_metrics():
        job = start()
        job.add_done_callback(wake)
        turn.wait_for(job.done)
    return job


def when_imported(name: str, then: Callable[[], None]) -> None:
    """Call `then` as soon as this module has been imported, by whoever needs it."""
    if name in sys.modules:
        return then()

    class Watcher(importlib.abc.MetaPathFinder):
        def find_spec(self, wanted: str, path: Any, target: Any = None) -> Any:
            spec: Any = wanted == name and importlib.machinery.PathFinder.find_spec(name, path)
            if not spec:
                return None
            execute = spec.loader.exec_module

            def execute_then(module: types.ModuleType) -> None:
                execute(module)
                spec.loader.exec_module = execute
                sys.meta_path.remove(self)
                then()

            spec.loader.exec_module = execute_then
            return spec

    sys.meta_path.insert(0, Watcher())
