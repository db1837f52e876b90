"""Launches the CUDA C++ attention kernels, which keep a whole line in one block's shared memory.

Tensors are [sample, line, position, channel]. The kernels write their results in any layout.
"""

import functools

import torch
from torch import Tensor

from gazeops import extension
from gazeops.ops import kernels
from gazeops.ops.attention.triton_staging import readable, staged_like
from gazeops.ops.triton_launcher import is_hopper
from gazeops.select.launches import pick

LONGEST, WIDEST = 128, 128  # tokens, and channels of q
LONGEST_HEAD, HEAD_WIDTH = 208, 64  # plain attention with narrow heads may be longer
_MOST_TOKENS, _MOST_ELEMENTS = 2**30, 2**34  # what the kernels' 32-bit offsets reach
_WAYS = {"whole lines": True, "tiles": False}


@functools.cache
def available(device: int) -> bool:
    """The kernels need Hopper's amount of shared memory, and a build with nvcc."""
    return device >= 0 and is_hopper(device) and not extension.gpu_problem("cuda", device)


def _fit(q: Tensor, v: Tensor, cross: bool) -> bool:
    (samples, lines, queries, width), (_, _, keys, v_width) = q.shape, v.shape
    tokens, length = samples * lines * keys, max(keys, lines * cross)
    if q.itemsize != 2 or queries != keys:
        return False
    if tokens >= _MOST_TOKENS or tokens * max(3 * width, v_width) >= _MOST_ELEMENTS:
        return False
    if length <= LONGEST:
        return width <= WIDEST
    return (
        not cross
        and length <= LONGEST_HEAD
        and max(width, v_width) <= HEAD_WIDTH
        and (width | v_width) % 8 == 0
    )


def take(kernel: str, q: Tensor, v: Tensor, mask: Tensor | None, cross: bool) -> bool:
    """Whether these kernels run and not Triton's. Either backward can follow either forward."""
    if mask is not None or not available(q.get_device()) or not _fit(q, v, cross):
        return False
    family = f"criss-cross {kernel}{' NCHW' * (v.stride(3) > 1)}" if cross else f"attention {kernel}"
    sizes = f"{'wide' if v.shape[3] > HEAD_WIDTH else 'narrow'}, length {2 ** (q.shape[2] - 1).bit_length()}"
    return pick(q, f"{family} {sizes}", _WAYS)


def _has_columns(q: Tensor, cross: bool) -> bool:
    return cross and q.shape[1] > 1  # with a single row, a column holds only the hidden pixel


def attention(q: Tensor, k: Tensor, v: Tensor, scale: float, out: Tensor, lse: Tensor, cross: bool) -> None:
    dense_lse, partial = lse.contiguous(), staged_like(out) if _has_columns(q, cross) else None
    kernels.compiled().line_attention(*readable(q, k, v), scale, out, dense_lse, partial)
    if dense_lse is not lse:
        lse.copy_(dense_lse)


def attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float,
    dq: Tensor, dk: Tensor, dv: Tensor, cross: bool,
) -> None:  # fmt: skip
    (q, k), (grad, v, staged_out), lse = readable(q, k), readable(grad, v, out), lse.contiguous()
    partials: tuple[Tensor | None, ...] = (None,) * 4
    if _has_columns(q, cross):
        # A warp has read its tokens of `out` before it writes those of dv.
        partial_dv = staged_like(dv) if staged_out is out else staged_out
        partials = torch.empty_like(lse), staged_like(dq), staged_like(dk), partial_dv
    kernels.compiled().line_attention_backward(grad, q, k, v, staged_out, lse, scale, dq, dk, dv, *partials)
