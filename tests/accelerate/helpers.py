import copy

import torch
from torch import nn

import gazeops
from gazeops.accuracy import check_tensor
from gazeops.benchmarks.originals import CrissCross

FORMATS = (torch.contiguous_format, torch.channels_last)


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

    def attend(self, x):
        h = x.size(2)
        q, k, v = self.query_conv(x), self.key_conv(x), self.value_conv(x)
        centre = torch.diag(torch.tensor(float("-inf")).to(x.device).repeat(h))
        column = (torch.einsum("nciw,ncjw->nwij", q, k) + centre).transpose(1, 2)
        weights = torch.cat([column, torch.einsum("nchi,nchj->nhij", q, k)], dim=-1).softmax(-1)
        out = torch.einsum("ncjw,niwj->nciw", v, weights[..., :h].to(v.dtype))
        out += torch.einsum("nchj,nhij->nchi", v, weights[..., h:].to(v.dtype))
        return out

    def forward(self, x):
        return (self.gamma(self.attend(x)) + x).contiguous()


class Attention(nn.Module):
    def __init__(self, scores=None, weights=None):
        super().__init__()
        self.qkv, self.proj, self.scores, self.weights = nn.Linear(32, 96), nn.Linear(32, 32), scores, weights

    def attend(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        scores = q @ k.mT * 0.25
        weights = (self.scores(scores) if self.scores else scores).softmax(-1)
        weights = self.weights(weights) if self.weights else weights
        return self.proj((weights @ v).transpose(1, 2).flatten(2))

    def forward(self, x):
        return self.attend(x)


class Untraceable(nn.Module):
    """Attention whose code branches on a size."""

    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(32, 96)

    def forward(self, x, **options):
        q, k, v = self.qkv(x).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        if x.shape[1] > 8:
            k, v = k[:, :, ::2], v[:, :, ::2]
        return nn.functional.scaled_dot_product_attention(q, k, v, **options)


def drawn(*shape):
    """Random numbers that do not depend on which tests were collected before."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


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


def swapped_and_original(layer):
    original = copy.deepcopy(trained(layer))
    assert accelerated(layer).swapped
    return layer, original


def first_tensor(result):
    return result if isinstance(result, torch.Tensor) else result[0]


def step(model, x, *args, **kwargs):
    torch.manual_seed(1)
    x = x.detach().requires_grad_()
    out = first_tensor(model(x, *args, **kwargs))
    grad = torch.randn(out.shape).to(out)
    gradients = torch.autograd.grad(out, [x, *model.parameters()], grad, materialize_grads=True)
    strides = [stride for stride, size in zip(out.stride(), out.shape, strict=True) if size > 1]
    return [strides, out, *gradients, *model.buffers(), torch.rand(1)]


def assert_same_step(found, expected, *args, **kwargs):
    """The same strides, output, gradients, running statistics and use of random numbers."""
    (found_strides, *found), (strides, *expected) = (
        step(found, *args, **kwargs),
        step(expected, *args, **kwargs),
    )
    assert found_strides == strides
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


def assert_keeps_the_error_rule(found, expected, x):
    exact = step(copy.deepcopy(expected).double(), x.double())
    found, plain = step(found, x), step(expected, x)
    size = max(value.abs().max().item() for value in exact[1:])
    for i in range(1, 3 + len(list(expected.parameters()))):
        check_tensor(f"result {i}", found[i], plain[i], exact[i], i > 1, size)


def backward_ops(model, x, *args, **kwargs):
    """The names of the nodes in the autograd graph. Ours start with an underscore."""
    out = first_tensor(model(x.detach().requires_grad_(), *args, **kwargs))
    nodes, seen = [out.grad_fn], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
    return [type(node).__name__.rstrip("01").removesuffix("Backward") for node in seen]


def runs_our_ops(model, x, *args, **kwargs):
    return any(name.startswith("_") for name in backward_ops(model, x, *args, **kwargs))
