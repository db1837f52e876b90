"""The GPU kernels' source passes the trial that it will meet on a card, so none is rejected by mistake."""

import contextlib

import pytest
import torch

from gazeops.ops.spatial_attention import conv
from gazeops.samples import samples
from gazeops.select import trial
from gazeops.select.calls import Described
from tests.ops import cuda_host_target
from tests.ops.triton_target import interpreted


def two_samples(op, call):
    arguments = [
        x.resized((min(x.shape[0], 2), *x.shape[1:]))
        if isinstance(x, Described) and index < op.batched_inputs
        else x
        for index, x in enumerate(call.arguments)
    ]
    return op, call._replace(arguments=tuple(arguments))


CALLS = [two_samples(*sample) for sample in samples(torch.device("cuda"), "small")]


@pytest.mark.parametrize(("op", "call"), CALLS, ids=[str(call) for _, call in CALLS])
def test_the_doctors_calls_are_found_right(op, call, monkeypatch):
    monkeypatch.setattr(conv, "for_device", lambda x: conv.ByTorch)
    with cuda_host_target.active(), interpreted():
        verdict = trial.check(op, call, torch.device("cpu"), contextlib.nullcontext)
    assert verdict.outcome == "right", verdict.detail
