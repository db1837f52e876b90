"""Records a layer's forward as a graph that holds for every size, with all that it read on the way."""

from gazeops.swap.tracing.reads import Reads, Unprovable, own_class
from gazeops.swap.tracing.trace import Trace, trace

__all__ = ["Reads", "Trace", "Unprovable", "own_class", "trace"]
