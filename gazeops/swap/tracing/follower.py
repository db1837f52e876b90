"""Follows the Python that a trace runs, line by line, for what a graph cannot hold.

A graph has only the calls of torch. Each line is looked at before it runs: a global or a closed-over value
that it names becomes a guarded read, and anything with effects or hidden state (random, print, a stored
attribute, a `try`) ends the trace.
"""

import builtins
import dis
import functools
import math
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gazeops.swap.tracing.reads import MISSING, Reads, Unprovable, is_constant, is_equal, is_same
from gazeops.swap.tracing.symbol import Symbol

_PURE_BUILTINS = """abs all any bool dict divmod enumerate float getattr hasattr int isinstance iter len
    list map max min next range reversed round slice str sum super tuple zip"""
_FACTORIES = "arange as_tensor empty eye full linspace ones rand randn tensor zeros"
# Functions of these modules come down to recorded calls, so their own lines do not matter.
_UNFOLLOWED = ("torch", "torch.functional", "torch.nn.functional", "torch._jit_internal", "torch.overrides")
_EFFECTS = {
    "STORE_ATTR": "it sets the attribute `{}`",
    "DELETE_ATTR": "it deletes the attribute `{}`",
    "STORE_GLOBAL": "it sets the global `{}`",
    "IMPORT_NAME": "it imports {}",
    "MATCH_CLASS": "its code asks for the type of a result",
    "MATCH_SEQUENCE": "its code asks for the type of a result",
}
_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")


@functools.cache
def _harmless() -> dict[int, Any]:
    """Functions whose result depends on their arguments alone, or that the trace records."""
    listed = torch.overrides.get_overridable_functions()
    functions = [
        *(function for space, found in listed.items() if space is not Tensor for function in found),
        *(value for name, value in vars(F).items() if name[0] != "_" and "torch_function" not in name),
        *(getattr(torch, name) for name in _FACTORIES.split()),
        *(getattr(builtins, name) for name in _PURE_BUILTINS.split()),
        *vars(math).values(),
        *(operator.index, operator.add, operator.mul, torch.jit.is_scripting, torch.jit.is_tracing, Tensor),
    ]
    return {id(function): function for function in functions if _is_native(function)}


def _is_native(value: Any) -> bool:
    """False for a function that somebody has put in place of one of torch's."""
    if isinstance(value, types.FunctionType):
        return value.__globals__["__name__"].partition(".")[0] == "torch"
    return isinstance(value, types.BuiltinFunctionType | type)


@functools.lru_cache(maxsize=256)
def _steps(code: types.CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname not in ("EXTENDED_ARG", "NOP")]


def _line(frame: types.FrameType) -> list[int]:
    """Which steps the frame's current line has."""
    steps = _steps(frame.f_code)
    return [i for i, step in enumerate(steps) if step.positions and step.positions.lineno == frame.f_lineno]


class _Globals:
    """A function's globals as attributes."""


class Follower:
    def __init__(self, reads: Reads) -> None:
        self.reads = reads
        self._frames: list[types.FrameType] = []
        self._admitted: set[types.CodeType] = set()
        self._globals: dict[int, _Globals] = {}

    def follows(self, frame: types.FrameType) -> bool:
        return frame in self._frames

    def names_in_line(self, frame: types.FrameType) -> list[Any]:
        return [_steps(frame.f_code)[i].argval for i in _line(frame)] if self.follows(frame) else []

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call a function of the user's. Whatever it calls directly is followed too."""
        self.admit(function, getattr(function, "__name__", "forward"))
        before = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            return _enter(function, args, kwargs)
        finally:
            sys.settrace(before)

    def note(self, owner: Any, name: str, value: Any) -> Any:
        """Guard a value that is neither a module nor a tensor."""
        if is_constant(value):
            self.reads.add(owner, name, is_equal, value)
            return value
        self.reads.add(owner, name, is_same, value)
        return self.admit(value, name)

    def admit(self, value: Any, name: str) -> Any:
        if id(value) in _harmless() or (isinstance(value, type) and issubclass(value, nn.Module)):
            return value
        if not isinstance(value, types.FunctionType) or value.__globals__["__name__"] in _UNFOLLOWED:
            if value is torch._assert:
                return value
            raise Unprovable(f"it uses `{name}`, which a trace cannot follow")
        for variable, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            content = cell.cell_contents
            if variable != "__class__" and content is not value:
                self.reads.add(cell, "cell_contents", is_same, content)
                is_constant(content) or self.admit(content, variable)
        for default in (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()):
            is_constant(default) or self.admit(default, f"a default argument of {name}")
        self._admitted.add(value.__code__)
        return value

    def _on_call(self, frame: types.FrameType, event: str, _: Any) -> Any:
        caller, module, code = frame.f_back, frame.f_globals.get("__name__", ""), frame.f_code
        if caller is None or not (caller.f_code is _enter.__code__ or caller in self._frames):
            return None
        if module in _UNFOLLOWED or module.startswith("gazeops.swap."):
            return None
        if code not in self._admitted and code.co_argcount:  # a method that super() has found
            for base in frame.f_locals[code.co_varnames[0]].__class__.__mro__:
                if getattr(method := vars(base).get(code.co_name), "__code__", None) is code:
                    self.note(base, code.co_name, method)
        if code not in self._admitted and set(code.co_freevars) - {"__class__"}:
            raise Unprovable(f"`{code.co_name}` closes over values that a trace cannot follow")
        if any(step.opname == "PUSH_EXC_INFO" for step in _steps(code)):
            raise Unprovable(f"`{code.co_name}` has a `try` or a `with`")
        self._admitted |= {inner for inner in code.co_consts if isinstance(inner, types.CodeType)}
        self._frames.append(frame)
        return self._on_line

    def _on_line(self, frame: types.FrameType, event: str, _: Any) -> Any:
        if event == "return":
            self._frames.remove(frame)
        elif event == "line":
            steps, line = _steps(frame.f_code), _line(frame)
            for i in line:
                self._look_at(frame, steps, i, [steps[j] for j in line])
        return self._on_line

    def _look_at(
        self, frame: types.FrameType, steps: list[dis.Instruction], i: int, line: list[dis.Instruction]
    ) -> None:
        kind, name = steps[i].opname, steps[i].argval
        if kind in _EFFECTS:
            raise Unprovable(_EFFECTS[kind].format(name))
        if kind == "STORE_DEREF" and name in frame.f_code.co_freevars:
            raise Unprovable(f"it sets the outer variable `{name}`")
        if kind in _ATTRIBUTE and name in ("__class__", "__dict__"):
            raise Unprovable(f"it reads `{name}`")
        if kind == "LOAD_GLOBAL":
            self._note_global(frame, name, steps[i + 1 :])
        elif kind == "IS_OP":
            if steps[i - 1].opname != "LOAD_CONST":
                raise Unprovable("it compares with `is`")
            _check_tested_for_none(frame, steps[i - 2], line)
        elif kind.endswith("_NONE"):
            _check_tested_for_none(frame, steps[i - 1], line)

    def _note_global(self, frame: types.FrameType, name: str, following: list[dis.Instruction]) -> None:
        """Guard each step of a name like `torch.nn.functional.relu`."""
        if name not in frame.f_globals:
            value = getattr(builtins, name, None)
            if not (isinstance(value, type) and issubclass(value, Exception)):
                self.admit(value, name)
            return
        owner: Any = self._globals.setdefault(id(frame.f_globals), _Globals())
        owner.__dict__ = frame.f_globals
        value = getattr(owner, name)
        for step in following:
            if step.opname not in _ATTRIBUTE or is_constant(value) or isinstance(value, Tensor | nn.Module):
                break
            self.reads.add(owner, name, is_same, value)
            owner, name, value = value, step.argval, getattr(value, step.argval, MISSING)
        self.note(owner, name, value)


def _enter(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def _check_tested_for_none(
    frame: types.FrameType, last: dis.Instruction, line: list[dis.Instruction]
) -> None:
    """A symbol is never None, but the child that it came from may return None. `last` gave the operand."""
    if last.opname in ("LOAD_ATTR", "LOAD_GLOBAL") or (
        last.opname == "CALL" and any(step.argval == "getattr" for step in line)
    ):
        return
    name = last.argval[-1] if isinstance(last.argval, tuple) else last.argval
    set_earlier_in_line = any(step.opname.startswith("STORE") and step.offset <= last.offset for step in line)
    if last.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and not set_earlier_in_line:
        value = frame.f_locals.get(name)
        if type(value) is not Symbol or not value.trace.may_be_none(value.node):
            return
    raise Unprovable("its code branches on whether a result is None")
