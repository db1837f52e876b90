"""The copy between NCHW and channels_last, by which an NCHW model reaches the convolution and the norm."""

import torch
from torch import Tensor

from gazeops.ops.autograd import Gradients, Needs
from gazeops.ops.base import Op
from gazeops.ops.tensors import check_leading
from gazeops.select import rules


def _format(channels_last: bool) -> torch.memory_format:
    return torch.channels_last if channels_last else torch.contiguous_format


class _Relayout(Op):
    schema = "relayout(Tensor x, bool channels_last) -> Tensor"
    dropped_inputs = (0,)
    peer_is_a_library = True

    def check(self, x: Tensor, channels_last: bool) -> None:
        check_leading("x", x, "B, C, H, W")

    def reference(self, x: Tensor, channels_last: bool) -> Tensor:
        return x.clone(memory_format=_format(channels_last))

    def unsupported(self, x: Tensor, channels_last: bool) -> str | None:
        return "the kernel is for the CPU" if x.is_cuda else None

    def unsuited(self, x: Tensor, channels_last: bool) -> str | None:
        is_dense = x.is_contiguous(memory_format=_format(not channels_last))
        return None if is_dense else "the kernel would have to copy a map that is not dense twice"

    def slower(self, x: Tensor, channels_last: bool) -> str | None:
        return rules.pass_over_map(x, channels_last=False) or rules.pass_over_map(x, channels_last=True)

    def allocate(self, x: Tensor, channels_last: bool) -> Tensor:
        return torch.empty_like(x, memory_format=_format(channels_last))

    def backward(self, needs: Needs, grad: Tensor, x: None, channels_last: bool) -> Gradients:
        return (relayout(grad, not channels_last),)


RELAYOUT = _Relayout()


def relayout(x: Tensor, channels_last: bool) -> Tensor:
    """`x.contiguous()` in channels_last or in NCHW. The kernel also copies the gradient back."""
    memory_format = _format(channels_last)
    if x.is_contiguous(memory_format=memory_format):
        return x
    if RELAYOUT.takes(x, channels_last):
        return RELAYOUT.run_kernel(x, channels_last)
    return x.contiguous(memory_format=memory_format)
