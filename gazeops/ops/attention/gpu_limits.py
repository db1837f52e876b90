"""Which attention calls the Triton kernels take, and which of those they should leave to PyTorch.

Importing this does not import Triton. The rules come from counting bytes and tiles, not from timings.
"""

import torch

from gazeops.ops.op import constant_under_compile
from gazeops.ops.triton_launcher import dot_precision

MAX_WIDTH = 256  # of queries and keys, which a program holds whole; values may be of any width


def unsupported(width: int, v_width: int) -> str | None:
    if width > MAX_WIDTH:
        return f"the GPU kernels take queries and keys of up to {MAX_WIDTH} channels, not {width}"
    return None


@constant_under_compile
def _without_tensor_cores(dtype: torch.dtype) -> bool:
    return dtype == torch.float32 and dot_precision(dtype) == "ieee"


def criss_cross_is_slower(dtype: torch.dtype, v_width: int) -> str | None:
    if v_width > 64 and _without_tensor_cores(dtype):
        return "without TF32, wide float32 maps are bound by arithmetic, which cuBLAS does faster"
    return None


def sdpa_is_faster(
    dtype: torch.dtype, sequences: int, queries: int, keys: int, width: int, v_width: int
) -> str | None:
    if dtype == torch.float32:
        return "SDPA's float32 kernel runs on tensor cores"
    if max(queries, keys) > 256:
        return "SDPA is tuned for sequences of more than 256 tokens"
    if max(width, v_width) > 64 or width % 8 or v_width % 8:
        return "the GPU kernels are tuned for head widths that are multiples of 8, up to 64"
    if sequences < 256:
        return "backward runs one program per head, and there are too few heads to fill the GPU"
    return None
