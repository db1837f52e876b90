"""Replays a model's work as a CUDA graph, which takes Python and launch gaps out of it."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from gazeops import graphs
from gazeops.backend import current_backend
from gazeops.compat import has_hooks, tables_of
from gazeops.errors import first_line
from gazeops.select.choice import for_replay

type Results = Sequence[Tensor | None]

MAX_SHAPES = 4  # each graph keeps its activations' memory; further shapes run as plain calls
TOLERANCE = 0.05  # in norm; two plain runs differ too, where torch's kernels add with atomics


@dataclass
class _Graph:
    inputs: list[Tensor]
    results: Results = ()
    replay: Callable[[], object] | None = None

    def run(self, inputs: Sequence[Tensor]) -> Results:
        assert self.replay
        for fixed, x in zip(self.inputs, inputs, strict=True):
            fixed.copy_(x)
        self.replay()
        return self.results


class Replayed:
    """Runs one function from a graph once its input shapes have come twice. On the CPU it just calls it.

    The function may read the model's parameters and update its buffers. A graph reads them where they lie, so
    it sees new values. It is used only after it has matched a plain call on fresh inputs, and it is dropped
    when a tensor, layer or mode of the model is replaced. The next call may overwrite the results.
    """

    def __init__(self, model: nn.Module, enabled: bool = True) -> None:
        self.model, self.enabled = model, enabled and getattr(model, "replayable", True)
        self.forget()

    # The function is not stored: a method would make a cycle, and keep a finished run's graphs alive.
    def __call__(self, function: Callable[..., Results], *inputs: Tensor) -> Results:
        if not (self.enabled and can_record(inputs[0])):
            return function(*inputs)
        with for_replay():
            return self._call(function, inputs)

    def stop(self) -> None:
        """Go on with plain calls, and free the graphs' memory."""
        self.enabled = False
        self.forget()

    def _call(self, function: Callable[..., Results], inputs: Sequence[Tensor]) -> Results:
        if self._state != self._model_state():
            self.forget()
        key = (current_backend(), *((x.shape, x.dtype, x.stride()) for x in inputs))
        graph = self.graphs.get(key)
        if graph is None:
            if len(self.graphs) < MAX_SHAPES:
                self.graphs[key] = _Graph([x.clone() for x in inputs])
            return function(*inputs)
        return graph.run(inputs) if graph.replay else self._record_and_check(function, graph, inputs)

    def forget(self) -> None:
        """Drop the graphs, because the function does something else from now on."""
        self.graphs: dict[Hashable, _Graph] = {}
        self._modules = list(self.model.modules())
        tables = [tables_of(module) for module in self._modules]
        self._children = [children for children, _, _ in tables if children]
        self._tables = [table for _, *tensors in tables for table in tensors if table]
        self._state = self._model_state()

    def _model_state(self) -> object:
        # From lists made once: walking the model on each call would take longer than a replay at batch 1.
        modes = [(module.training, has_hooks(module)) for module in self._modules]
        layers = [child for children in self._children for child in children.values()]
        return (
            modes,
            layers,
            [t.data_ptr() for table in self._tables for t in table.values() if t is not None],
        )

    def _record_and_check(
        self, function: Callable[..., Results], graph: _Graph, inputs: Sequence[Tensor]
    ) -> Results:
        buffers = list(self.model.buffers())
        before = [buffer.clone() for buffer in buffers]
        expected = function(*inputs)
        after = [buffer.clone() for buffer in buffers]
        try:
            graph.replay, graph.results = record(function, graph.inputs)
            _restore(buffers, before)
            problem = None if _agree(graph.run(inputs), expected) else "its results differ"
        except RuntimeError as error:
            problem = first_line(error)
        _restore(buffers, after)
        if problem:
            self.stop()
            warnings.warn(f"gazeops goes on without a CUDA graph, more slowly: {problem}", stacklevel=2)
        return expected


def _restore(buffers: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for buffer, value in zip(buffers, values, strict=True):
        buffer.copy_(value)


def can_record(x: Tensor) -> bool:
    return x.is_cuda and len(x) > 0 and not torch.cuda.is_current_stream_capturing()


def record(function: Callable[..., Results], inputs: list[Tensor]) -> tuple[Callable[[], object], Results]:
    return graphs.record(lambda: function(*inputs), inputs[0].device)


def _agree(found: Results, expected: Results) -> bool:
    if [x is None for x in found] != [x is None for x in expected]:
        return False
    # Two results alone, then the rest as one vector: a gradient that is zero in theory is all noise.
    for part in (slice(1), slice(1, 2), slice(2, None)):
        a, b = ([x.flatten() for x in results[part] if x is not None] for results in (found, expected))
        if a and not (torch.cat(a) - torch.cat(b)).norm() <= TOLERANCE * torch.cat(b).norm():
            return False
    return True
