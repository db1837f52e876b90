"""An island is a layer that may run in channels_last inside an NCHW model, because nothing in it could tell.

The CPU's convolution and norm kernels need that format, and a whole stage converts only at its two ends.
"""

from torch import Tensor, fx, nn
from torch.fx import Node

from gazeops.nn.trunk import convolution_suits
from gazeops.ops.convolution import kernel_dtypes
from gazeops.ops.tensors import autocast_dtype
from gazeops.select import rules
from gazeops.swap import graphs
from gazeops.swap.graphs import argument, name_of, part_of
from gazeops.swap.rewrites.sites import pays

_BLIND = {*graphs.POINTWISE, *graphs.POOLS, "interpolate", "cat", "dropout2d"}


def kernel_serves(x: Tensor) -> bool:
    """Whether this machine has a convolution kernel for the map's device and dtype."""
    dtype = autocast_dtype(x) or x.dtype
    pixels = x.numel() // x.shape[1]
    return x.is_cpu and dtype in kernel_dtypes() and pays(rules.convolution(dtype, pixels, 1) is None)


def pays_to_convert(x: Tensor, convs: list[nn.Conv2d]) -> bool:
    """Judged by a convolution of middling size, on the map as it is after one stride."""
    middling = convs[len(convs) // 2]
    step = max(conv.stride[0] for conv in convs)
    pixels = x.numel() // x.shape[1] // step**2
    if len(convs) == 1 and not pays(rules.swapped_layout(middling)):
        return False
    return kernel_serves(x) and pays(rules.swapped_convolution(middling, pixels, with_norm=True))


def is_mostly_on_the_kernel(layer: nn.Module) -> bool:
    """Whether the convolution kernel takes most of the layer's weights."""
    convs = [module for module in layer.modules() if isinstance(module, nn.Conv2d)]
    taken = sum(conv.weight.numel() for conv in convs if convolution_suits(conv))
    return 2 * taken > sum(parameter.numel() for parameter in layer.parameters())


def is_blind(node: Node) -> bool:
    """Whether it gives the same values in both formats, and an NCHW map for NCHW maps."""
    part = part_of(node)
    if isinstance(part, nn.Conv2d):
        # oneDNN's channels_last backward of such a one writes past its workspace (its issue 6035).
        return not (part.kernel_size == (1, 1) and part.stride != (1, 1) and part.in_channels % 16)
    if name_of(node) == "mean":
        return argument(node, 1, "dim") in ((2, 3), [2, 3]) and argument(node, 2, "keepdim") is True
    return (
        isinstance(part, nn.BatchNorm2d)
        or name_of(node) in _BLIND
        or node.meta.get("keeps_format", False)
        or graphs.is_about_sizes(node)
    )


def is_island(graph: fx.Graph) -> bool:
    """For a graph whose sites have been made."""
    x, *nodes, output = graph.nodes
    result = argument(output, 0)
    if not isinstance(result, Node) or "input" in graphs.memory_of(result):
        return False
    from_x = {x}
    for node in nodes:
        if node.op == "placeholder":
            if "part" not in node.meta:
                return False
        elif not from_x.isdisjoint(node.all_input_nodes):
            if not is_blind(node) or "input" in graphs.written_by(node):
                return False
            from_x.add(node)
        elif name_of(node) == "call":
            return False
    return result in from_x and not graphs.is_about_sizes(result) and name_of(result) != "mean"
