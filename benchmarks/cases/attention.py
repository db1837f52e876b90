"""Packed attention against each back end of SDPA, with the unpacking and packing of qkv that SDPA needs."""

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import gazeops
from gazeops.benchmarks.cases import Case, Function, Shape, Workload
from gazeops.ops.attention import reference

BACKENDS = {
    "cpu": {"math": SDPBackend.MATH, "flash": SDPBackend.FLASH_ATTENTION},
    "cuda": {
        "efficient": SDPBackend.EFFICIENT_ATTENTION,
        "flash": SDPBackend.FLASH_ATTENTION,
        "cuDNN": SDPBackend.CUDNN_ATTENTION,
    },
}


def _forced(backend: SDPBackend, scale: float) -> Function:
    def attend(qkv: Tensor, bias: Tensor | None = None) -> Tensor:
        with sdpa_kernel(backend):
            return reference.packed_attention(qkv, bias, scale)

    return attend


def _ours(qkv: Tensor, bias: Tensor | None = None) -> Tensor:
    return gazeops.packed_attention(qkv, attn_mask=bias)


def _workload(shape: Shape, device: torch.device, dtype: torch.dtype, *bias: Tensor) -> Workload:
    b, heads, n, d = shape
    qkv = torch.randn(b, n, 3, heads, d, device=device, dtype=dtype)
    # On a CPU, only the plain back end gives a mask its gradient.
    backends = {"math": SDPBackend.MATH} if bias and device.type == "cpu" else BACKENDS[device.type]
    peers = {f"SDPA {name}": _forced(backend, d**-0.5) for name, backend in backends.items()}
    tokens = b * heads * n
    elements = 12 * tokens * d + 3 * sum(x.numel() for x in bias)
    return Workload([qkv, *bias], _ours, peers, 12 * tokens * n * d, elements, maps=False)


def _windows(shape: Shape, device: torch.device, dtype: torch.dtype) -> Workload:
    """All windows share a learned bias."""
    _, heads, n, _ = shape
    return _workload(shape, device, dtype, torch.randn(1, heads, n, n, device=device, dtype=dtype))


def _shifted_windows(shape: Shape, device: torch.device, dtype: torch.dtype) -> Workload:
    """Each window has a mask of its own, as Swin passes it: the bias, less 100 between separate regions."""
    b, heads, n, _ = shape
    wraps_round = (
        torch.arange(b, device=device).view(b, 1, 1, 1) % 4 == 0
    )  # 15 of 64 do in Swin's first stage
    regions = torch.randint(2, (b, 1, n, 1), device=device) * wraps_round
    bias = torch.randn(1, heads, n, n, device=device, dtype=dtype)
    return _workload(shape, device, dtype, bias - 100 * (regions != regions.mT))


WINDOWS: list[Shape] = [(4096, 3, 49, 32), (256, 12, 49, 32), (1024, 4, 144, 32)]
SHORT: list[Shape] = [(256, 6, 197, 64), (512, 6, 196, 64), (64, 12, 197, 64), WINDOWS[0]]
OTHER: list[Shape] = [(32, 6, 785, 64), (1, 6, 197, 64)]

CASES = [
    Case("packed_attention", "B, heads, N, D", SHORT, _workload, cpu_target=2, gpu_target=2, cpu_divisor=16),
    Case("packed_attention_long_or_single", "B, heads, N, D", OTHER, _workload, 1, 1, cpu_divisor=16),
    Case("window_attention", "windows, heads, N, D", WINDOWS, _windows, 2, 2, cpu_divisor=16),
    Case(
        "shifted_window_attention",
        "windows, heads, N, D",
        WINDOWS[:1],
        _shifted_windows,
        2,
        2,
        cpu_divisor=16,
    ),
]
