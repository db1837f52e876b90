"""A layer's rewritten graph, with the conditions under which it may stand in for the layer's forward."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gazeops.compat import is_fake
from gazeops.ops.convolution import relayout
from gazeops.swap.idle import note_use
from gazeops.swap.rewrites.formats import as_nchw, format_of_map, is_nchw_weight
from gazeops.swap.rewrites.islands import pays_to_convert
from gazeops.swap.tracing import Reads


@dataclass(frozen=True, eq=False)
class Program:
    function: Callable[..., Any]  # takes the call's tensors, then the parts
    tensors: tuple[str, ...]  # the arguments that were tensors; all others had their defaults
    rank: int | None  # of the first, if the trace asked for it
    reads: Reads
    parts: tuple[int, ...]  # their places among the reads
    is_island: bool

    def inputs(self, layer: nn.Module, given: dict[str, Any]) -> list[Any] | None:
        """The function's arguments, or None if this call is not like the traced one."""
        if len(given) != len(self.tensors):
            return None
        tensors = [given.get(name) for name in self.tensors]
        if not all(type(x) is Tensor or is_fake(x) for x in tensors):
            return None
        if self.rank is not None and given[self.tensors[0]].dim() != self.rank:
            return None
        values = self.reads.repeat(layer)
        return None if values is None else tensors + [values[place] for place in self.parts]

    def run(self, x: Tensor, *others: Any) -> Any:
        if self.is_island and format_of_map(x) == torch.contiguous_format:
            convs = [part for part in others if isinstance(part, nn.Conv2d)]
            if pays_to_convert(x, convs):
                weights = (*(conv.weight for conv in convs), *(p for p in others if isinstance(p, Tensor)))
                if all(is_nchw_weight(weight) for weight in weights if weight.dim() == 4):
                    note_use()
                    return as_nchw(self.function(relayout(x, True), *others))
        return self.function(x, *others)
