import torch
from torch import nn

import gazeops
from gazeops.benchmarks.originals import CrissCross


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return x * self.scale


class MmcvCrissCross(CrissCross):
    def __init__(self, channels):
        super().__init__(channels)
        del self.gamma
        self.gamma = Scale()

    def forward(self, x):
        return (self.gamma(self.attend(x)) + x).contiguous()


def trained(layer):
    """With no parameter left at a starting value that hides part of the layer."""
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return layer


def accelerated(model):
    reports = []
    assert gazeops.accelerate(model, reports.append) is model
    return reports[0]


def step(model, x, *args, **kwargs):
    torch.manual_seed(1)
    x = x.detach().requires_grad_()
    out = model(x, *args, **kwargs)
    gradients = torch.autograd.grad(out, [x, *model.parameters()], torch.randn(out.shape).to(out))
    return [out, *gradients, *model.buffers()]


def assert_same_step(found, expected, *args, **kwargs):
    torch.testing.assert_close(
        step(found, *args, **kwargs), step(expected, *args, **kwargs), rtol=1e-3, atol=1e-3
    )


def runs_our_ops(model, x, *args, **kwargs):
    out = model(x.detach().requires_grad_(), *args, **kwargs)
    nodes, seen = [out.grad_fn], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
    return any(isinstance(node, torch.autograd.function.BackwardCFunction) for node in seen)
