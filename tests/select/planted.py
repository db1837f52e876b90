"""An op, sin(x), whose kernel and reference misbehave as its second argument says."""

import os
import time

import torch

from gazeops.ops.base import Op
from gazeops.select import launches

DELAY = 0.02
launched = []  # the shape of each of the kernel's inputs


def delay(x):
    """Longer for a large tensor, whose real work on a busy machine varies by more than DELAY."""
    return DELAY * max(1, x.numel() / 250_000)


def misbehave(how, out):
    if how == "wrong":
        out[-1, -1] += 1e-3
    elif how == "unwritten":
        out[-1, -1] = torch.nan
    elif how == "wrong tail" and out.shape[2] % 64 == 5:
        out[:, :, -1] = 0
    elif how == "slow":
        time.sleep(2 * delay(out))
    elif how == "uncompilable":
        raise SyntaxError("ptxas fatal: out of registers\nand a long log")
    elif how == "crashing":
        os._exit(139)


def candidates(*names):
    return {name: name for name in names}


class Planted(Op):
    schema = "planted(Tensor x, str how) -> Tensor"

    def check(self, x, how):
        pass

    def slower(self, x, how):
        return "a fixed rule" if how == "ruled out" else None

    def reference(self, x, how):
        if how == "greedy reference" and x.shape[2] > 400:
            raise torch.OutOfMemoryError("no room for the scores")
        if not torch.compiler.is_compiling():
            time.sleep(delay(x))  # so that an honest kernel wins
        return x.sin()

    def allocate(self, x, how):
        return torch.empty_like(x)

    def launch(self, x, how, out):
        launched.append(tuple(x.shape))
        torch.sin(x, out=out)
        if how == "candidates":
            how = launches.pick(x, "forward", candidates("slow", "crashing", "uncompilable", "good", "wrong"))
        if how == "two ways" and (how := launches.pick(x, "way", candidates("slow", "good"))) == "slow":
            launches.pick(x, "tiles of the slow way", candidates("small", "large"))
        misbehave(how, out)

    def backward(self, needs, grad, x, how):
        if how == "candidates":
            how = launches.pick(x, "backward", candidates("wrong gradient", "good"))
        return grad * (x.cos() + 1e-3 * (how == "wrong gradient")), None


PLANTED = Planted()
