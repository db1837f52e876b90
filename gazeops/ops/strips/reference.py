"""Strip pooling and gating in plain PyTorch: the specification of the kernels."""

from torch import Tensor


def pool(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.mean(3), x.mean(2)


def gate(x: Tensor, rows: Tensor, cols: Tensor) -> Tensor:
    return x * (rows[..., None] + cols[..., None, :]).sigmoid()
