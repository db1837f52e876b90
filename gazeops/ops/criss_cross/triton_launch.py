"""Launches the criss-cross kernels on [B, C, H, W] maps of any strides."""

from collections.abc import Iterable, Sequence

from torch import Tensor

from gazeops.ops.attention import triton_launch as core
from gazeops.ops.criss_cross import triton_products_launch as products
from gazeops.ops.triton_launcher import FULL_GPU, ceil_div
from gazeops.select.launches import pick

# Of v. With its copies and results, such a piece about fills an H100's L2.
PIECE_BYTES = 16 * 2**20

criss_cross_affinity = products.criss_cross_affinity
criss_cross_affinity_backward = products.criss_cross_affinity_backward
criss_cross_aggregate = products.criss_cross_aggregate
criss_cross_aggregate_backward = products.criss_cross_aggregate_backward


def _pieces(kernel: str, v: Tensor, maps: tuple[Tensor, ...], lse: Tensor) -> Iterable[Sequence[Tensor]]:
    """The maps as [B, H, W, C] and then lse, whole or a few samples at a time.

    Pieces bound the temporaries of NCHW, and the rows may find in L2 what the columns left.
    """
    samples, _, h, w = v.shape
    tensors = [*(x.permute(0, 2, 3, 1) for x in maps), lse]
    count = min(ceil_div(v.nbytes, PIECE_BYTES), samples // ceil_div(FULL_GPU, min(h, w)))
    if count > 1 and v.stride(1) == 1:
        count = pick(v, f"criss-cross {kernel} batch channels_last", {"whole": 1, "in pieces": count})
    elif count > 1:
        count = pick(v, f"criss-cross {kernel} batch NCHW", {"in pieces": count, "whole": 1})
    return zip(*(x.tensor_split(count) for x in tensors), strict=True) if count > 1 else [tensors]


def criss_cross_attention(q: Tensor, k: Tensor, v: Tensor, scale: float, out: Tensor, lse: Tensor) -> None:
    for piece in _pieces("forward", v, (q, k, v, out), lse):
        q, k, v, out, lse = piece
        core.attention(q, k, v, None, scale, out, lse, cross=True)


def criss_cross_attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    scale: float,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
) -> None:
    for piece in _pieces("backward", v, (grad, q, k, v, out, dq, dk, dv), lse):
        grad, q, k, v, out, dq, dk, dv, lse = piece
        core.attention_backward(grad, q, k, v, None, out, lse, scale, dq, dk, dv, None, cross=True)
