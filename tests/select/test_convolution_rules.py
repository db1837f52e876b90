"""The rules take the layers of a ResNet, and leave those on which the kernels lose."""

import pytest
import torch
from torch import nn

from gazeops.select import rules


def takes(ins, outs, window, pixels, with_norm=True, dilation=1, frozen=False):
    conv = nn.Conv2d(ins, outs, window, 1, window // 2 * dilation, dilation, device="meta")
    return rules.swapped_convolution(conv.requires_grad_(not frozen), pixels, with_norm)


@pytest.mark.parametrize("gradients", [True, False])
def test_a_resnets_layers_are_taken_but_not_on_tiny_maps(gradients):
    with torch.set_grad_enabled(gradients):
        assert takes(64, 256, 1, 56 * 56)
        assert takes(512, 2048, 1, 7 * 7)
        assert takes(512, 512, 3, 2 * 25 * 25, dilation=4)
        assert not takes(64, 64, 1, 14 * 14)
        assert not takes(512, 2048, 1, 2 * 2)


def test_with_nothing_to_fuse_or_to_train_only_winograd_is_taken():
    assert takes(256, 1024, 1, 28 * 28, with_norm=False)
    assert not takes(256, 1024, 1, 28 * 28, frozen=True)
    with torch.no_grad():
        assert not takes(256, 1024, 1, 28 * 28, with_norm=False)
        assert takes(256, 256, 3, 28 * 28, with_norm=False)
        assert not takes(256, 256, 3, 28 * 28, with_norm=False, dilation=12)


def test_a_norm_is_taken_on_large_maps_with_something_to_fuse():
    assert rules.swapped_norm(8 * 64 * 56 * 56, True)
    assert not rules.swapped_norm(8 * 64 * 56 * 56, False)
    assert not rules.swapped_norm(64 * 28 * 28, True)
