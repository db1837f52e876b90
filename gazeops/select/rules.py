"""The fixed rules by which `auto` leaves work to PyTorch on a CPU that has not been tuned.

Each returns why PyTorch is faster, or None. They depend on the call and the kind of CPU alone, never on a
timing, so runs repeat bit for bit. On a GPU a trial decides instead: see choice.py.
"""

import torch
from torch import Tensor, nn

from gazeops import compat, extension

_PYTHON_DECIDES = "the call is so small that Python's cost decides"


@compat.constant_under_compile
def _threads() -> int:
    return torch.get_num_threads()


def attention(
    dtype: torch.dtype, sequences: int, queries: int, keys: int, widths: int, mask: Tensor | None = None
) -> str | None:
    """`widths` is that of the keys plus that of the values."""
    # SDPA is at its best in float32, unless a mask's gradient takes it off its fused kernel.
    trains_mask = mask is not None and mask.requires_grad
    is_close_race = dtype == torch.float32 and not trains_mask
    least_work = 750_000 if trains_mask else 2_000_000
    if is_close_race and extension.instruction_set != "avx512":
        least_work = 10_000_000
    if sequences * (queries + 16) * (keys + 16) * widths < least_work * _threads():
        return _PYTHON_DECIDES
    if dtype == torch.float32 and extension.instruction_set == "baseline":
        return "PyTorch has matrix products tuned for this CPU"
    has_many_keys = keys > min(max(128, 4 * queries), 4096)
    if (dtype == torch.float32 and widths > 256) or (is_close_race and has_many_keys):
        return "SDPA's blocks suit wide heads, and many keys for each query"
    if is_close_race and (keys == 1 or (keys < 12 and 8 < queries < 16)):
        return "with so few keys the kernel sums in float64, here on vectors that are half empty"
    if queries < 4:
        return "the CPU kernel spreads queries over a vector, and there are too few"
    if queries <= 16 and 2 * sequences < _threads():
        return "a thread takes a whole vector of queries, and there are too few of those for the threads"
    if dtype == torch.bfloat16 and max(queries, keys) > 256 and compat.cpu_has_amx():
        return "SDPA's bfloat16 products run on this CPU's matrix units"
    return None


def pass_over_map(x: Tensor, channels_last: bool) -> str | None:
    """For the kernels that pool or gate a map."""
    _, channels, height, width = x.shape
    if x.numel() < (2**15 if channels_last else 2**17):
        return _PYTHON_DECIDES
    if height == 1 or width == 1 or (channels < 4 if channels_last else width < 4 or height * width < 32):
        return "the map is too thin to fill the kernel's vectors"
    return None


def gate_alone(x: Tensor, channels_last: bool) -> str | None:
    if x.dtype == torch.float32 and not channels_last and x.shape[2] * x.shape[3] < 100:
        return "with no pooling to fuse, so small a plane does not repay the kernel's set-up for it"
    return pass_over_map(x, channels_last)


def map_from_strips(elements: int) -> str | None:
    return _PYTHON_DECIDES if elements < 2**17 else None


def convolution(dtype: torch.dtype, pixels: int, taps: int) -> str | None:
    """`pixels` are the input's, in the whole batch."""
    if dtype == torch.float32 and taps == 1 and pixels <= 4:
        return "so few pixels do not repay laying the weights out"
    if extension.instruction_set == "baseline" or (dtype == torch.bfloat16 and compat.cpu_has_amx()):
        return "PyTorch has convolutions tuned for this CPU"
    return None


# The rest are about whole layers, and say whether our way pays.


def strips_as_matrices(batch: int, dtype: torch.dtype) -> bool:
    """On a batch of float32 strips, a CPU convolution takes longer to set up than a matrix product to run."""
    return batch > 1 and dtype == torch.float32


def projected_norm(x: Tensor, outputs: int) -> bool:
    """On a GPU. The wide map's passes must repay those over x, and the work on matrices between them."""
    return outputs >= 2 * x.shape[1] and x.numel() * outputs >= 2**22 * x.shape[1]


def swapped_convolution(conv: nn.Conv2d, out_pixels: int, with_norm: bool) -> bool:
    """`out_pixels` counts the whole batch. `with_norm` is for a convolution fused with its BatchNorm."""
    # Either side takes as long to lay the weights out as to multiply some 40 pixels by them.
    products = conv.weight.numel() * (out_pixels + 40)
    if torch.is_grad_enabled() and conv.weight.requires_grad:
        return out_pixels >= 16 and products >= 2**25 and (with_norm or max(conv.kernel_size) <= 3)
    grid_pixels = out_pixels // conv.dilation[0] ** 2  # a wide dilation cuts the map into small ones
    if with_norm and not torch.is_grad_enabled():
        return grid_pixels >= 32 and products >= 2**24
    # With nothing to fuse and no gradient for the weights, only Winograd's method beats PyTorch.
    is_winograd = conv.kernel_size == (3, 3) and conv.stride == (1, 1) and conv.padding == conv.dilation
    return is_winograd and out_pixels >= 128 and grid_pixels >= 16 and products >= 2**25


def swapped_norm(elements: int, with_relu_or_residual: bool) -> bool:
    """For a BatchNorm whose convolution is left to PyTorch. With nothing to fuse, PyTorch's is as fast."""
    return with_relu_or_residual and elements >= 2**19


def fused_relu_gate(channels: int) -> bool:
    return channels <= 1024  # each thread keeps a sum of the weight's size


def swapped_gate(x: Tensor, channels_last: bool) -> bool:
    """PyTorch's own means and products are at their best on NCHW, and without backward."""
    if channels_last:
        return x.numel() >= 2**18
    return x.shape[3] >= 14 and x.numel() >= (2**19 if torch.is_grad_enabled() else 2**22)


def swapped_strip_block(elements: int) -> bool:
    return elements >= 2**14


def swapped_attention(q: Tensor, keys: int) -> bool:
    return not q.is_cpu or q.numel() * keys >= (2**23 if torch.is_grad_enabled() else 2**25)


def swapped_stem(pixels: int) -> bool:
    """Whether a max-pool gains enough from channels_last for the copies there and back."""
    return pixels >= 2**14


def swapped_layout(conv: nn.Conv2d) -> bool:
    """Whether one convolution alone gains more than it costs to take a map to channels_last and back."""
    return conv.kernel_size == (3, 3) and conv.stride == (1, 1)
