"""Convolution, BatchNorm, residual and ReLU, in that order, with any of them missing."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.fx import Node

from gazeops.nn.trunk import conv_norm_act, convolution_suits, convolve, norm_act, norm_suits, output_shape
from gazeops.ops.convolution import relayout
from gazeops.ops.tensors import autocast_dtype
from gazeops.select import rules
from gazeops.swap.graphs import argument, name_of, only_user, operands, part_of
from gazeops.swap.rewrites.formats import as_nchw, format_of_map, is_nchw_weight
from gazeops.swap.rewrites.islands import is_blind, kernel_serves
from gazeops.swap.rewrites.sites import pays, replace

KIND = "convolutions and norms"


def convolution_pays(conv: Any, x: Tensor, with_norm: bool, converts: bool) -> bool:
    """`converts` is for an NCHW map, which this one convolution would take to channels_last and back."""
    if not (convolution_suits(conv) and kernel_serves(x)):
        return False
    if converts and not (is_nchw_weight(conv.weight) and pays(rules.swapped_layout(conv))):
        return False
    batch, _, height, width = output_shape(conv, x)
    return pays(rules.swapped_convolution(conv, batch * height * width, with_norm))


def _fits(residual: Any, layout: torch.memory_format, conv: Any, x: Tensor) -> bool:
    if format_of_map(residual) != layout or (conv and not convolution_suits(conv)):
        return False
    expected = (output_shape(conv, x), autocast_dtype(x) or x.dtype) if conv else (x.shape, x.dtype)
    return (residual.shape, residual.dtype) == expected


def _norm_pays(x: Tensor, conv: Any, has_more_to_fuse: bool) -> bool:
    if not x.is_cpu:
        return True  # the op's trial decides
    elements = (
        x.numel() if conv is None else x.numel() // x.shape[1] * conv.out_channels // math.prod(conv.stride)
    )
    return pays(rules.swapped_norm(elements, has_more_to_fuse))


def _unit(x: Tensor, conv: Any, norm: Any, residual: Any, relu: bool) -> Tensor | None:
    layout = format_of_map(x)
    if layout is None:
        return None
    converts = layout != torch.channels_last
    on_kernel = conv is not None and convolution_pays(conv, x, norm is not None, converts)
    if not on_kernel and (converts or norm is None or not _norm_pays(x, conv, relu or residual is not None)):
        return None
    if residual is not None and not _fits(residual, layout, conv, x):
        return None
    if not on_kernel:
        return norm_act(norm, conv(x) if conv else x, residual, relu)
    if converts:
        x, residual = relayout(x, True), None if residual is None else relayout(residual, True)
    out = conv_norm_act(conv, norm, x, residual, relu) if norm else convolve(conv, x)
    return as_nchw(out) if converts else out


def _stem(x: Tensor, conv: Any, norm: Any, pooling: Any) -> Tensor | None:
    layout = format_of_map(x)
    converts = layout == torch.contiguous_format
    if layout is None or (converts and not (is_nchw_weight(conv.weight) and kernel_serves(x))):
        return None
    if converts and not pays(rules.swapped_stem(x.numel() // x.shape[1])):
        return None
    x = relayout(x, True) if converts else x
    out = _unit(x, conv, norm, None, True)
    if out is None:
        if not converts:
            return None
        out = norm(conv(x)).relu_()
    out = F.max_pool2d(out, *pooling[0], **pooling[1])
    return as_nchw(out) if converts else out


def _is_conv(node: Any) -> bool:
    return isinstance(conv := part_of(node), nn.Conv2d) and convolution_suits(conv)


def _is_norm(node: Any) -> bool:
    return isinstance(norm := part_of(node), nn.BatchNorm2d) and norm_suits(norm)


def _endings(norm: Node) -> list[tuple[Node, Any, bool]]:
    """The last node, the residual and whether there is a ReLU, for each way to end a unit: longest first."""
    found: list[tuple[Node, Any, bool]] = [(norm, None, False)]
    others = [side for side in operands(only_user(norm), "add") if side is not norm]
    if len(others) == 1 and isinstance(others[0], Node):
        found.append((only_user(norm), others[0], False))
    last, residual, _ = found[-1]
    if name_of(only_user(last)) == "relu":
        found.append((only_user(last), residual, True))
    return found[::-1]


def _replace_stem(x: Any, norm: Any, relu: Node) -> Node | None:
    """With a max-pool at its end, which is many times faster in channels_last, any convolution will do."""
    pool = only_user(relu)
    if name_of(pool) != "max_pool2d" or not isinstance(part_of(x), nn.Conv2d) or not is_blind(x):
        return None
    pooling = pool.args[1:], dict(pool.kwargs)
    return replace(pool, _stem, argument(x, 1), argument(x, 0), norm, pooling)


def _replace_norm(node: Node) -> Node | None:
    norm, x = argument(node, 0), argument(node, 1)
    starts = [(argument(x, 1), argument(x, 0))] if _is_conv(x) else []
    for end, residual, relu in _endings(node):
        if relu and residual is None and (site := _replace_stem(x, norm, end)):
            return site
        # With nothing to fuse, PyTorch's norm is as fast as ours.
        for source, conv in starts if end is node else (*starts, (x, None)):
            if site := replace(end, _unit, source, conv, norm, residual, relu):
                return site
    return None


def rewrite(graph: fx.Graph, reasons: list[str]) -> list[str]:
    sites = [_replace_norm(node) for node in list(graph.nodes) if _is_norm(node)]
    for node in filter(_is_conv, list(graph.nodes)):
        sites.append(replace(node, _unit, argument(node, 1), argument(node, 0), None, None, False))
    for site in filter(None, sites):
        site.meta["keeps_format"] = True
    return [KIND] if any(sites) else []
