"""Runs part of a test on a chosen number of threads."""

import contextlib

import torch


@contextlib.contextmanager
def using_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class _OnThreads(torch.autograd.Function):
    @staticmethod
    def forward(ctx, count, function, *inputs):
        ctx.count, ctx.leaves = count, [x.detach().requires_grad_() for x in inputs]
        with using_threads(count), torch.enable_grad():
            ctx.out = function(*ctx.leaves)
        return ctx.out.detach() if isinstance(ctx.out, torch.Tensor) else tuple(x.detach() for x in ctx.out)

    @staticmethod
    def backward(ctx, *grads):
        with using_threads(ctx.count):
            return None, None, *torch.autograd.grad(ctx.out, ctx.leaves, grads)


def on_threads(count, function):
    """`function`, with forward and backward on this many threads. The rest of a test keeps its own."""
    return lambda *inputs: _OnThreads.apply(count, function, *inputs)
