"""`accelerate` and `restore`: the walk over a model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from gazeops.errors import first_line
from gazeops.swap.fused_class import install, remove
from gazeops.swap.report import Report
from gazeops.swap.survey import Swap, apart, survey


def _is_ours(layer: nn.Module) -> bool:
    return getattr(type(layer).forward, "__module__", "").startswith(("gazeops.nn.", "gazeops.models."))


class _Walk:
    def __init__(self) -> None:
        self.verdicts: dict[nn.Module, Swap | str | None] = {}
        self.called: set[nn.Module] = set()  # by a rewritten graph
        self.leaves: list[nn.Module] = []
        self.earlier: dict[tuple[type, str], list[Swap]] = {}

    def visit(self, layer: nn.Module, parent: nn.Module | None) -> None:
        """Children first: a graph calls a swapped child, or takes it in whole."""
        if layer in self.verdicts:
            return
        self.verdicts[layer] = None
        if type(layer) is nn.Conv2d:
            self.leaves.append(layer)
        elif not isinstance(layer, torch.jit.ScriptModule) and _is_ours(layer):
            self.verdicts[layer] = "it runs on gazeops' ops already"
        else:
            for child in () if isinstance(layer, torch.jit.ScriptModule) else layer.children():
                self.visit(child, layer)
            alike = self.earlier.setdefault((type(layer), repr(layer)), [])
            reused = next((swap for swap in alike if swap.serves(layer)), None)
            verdict = reused if reused and "forward" not in vars(layer) else survey(layer, parent)
            if isinstance(verdict, Swap) and verdict is not reused:
                alike.append(verdict)
            self.settle(layer, verdict)

    def settle(self, layer: nn.Module, verdict: Swap | str | None) -> None:
        self.verdicts[layer] = verdict
        if not isinstance(verdict, Swap):
            return
        try:
            install(verdict, layer)
        except Exception as error:  # from the class's own __init_subclass__ or metaclass
            self.verdicts[layer] = f"its class allows no subclass: {first_line(error)}"
            return
        for program in verdict.programs:
            values = program.reads.repeat(layer, in_any_mode=True) or ()
            self.called |= {value for value in values if isinstance(value, nn.Conv2d)}

    def run(self, model: nn.Module) -> None:
        self.visit(model, None)
        for leaf in self.leaves:
            if leaf not in self.called:
                self.settle(leaf, survey(leaf))


def accelerate[Model: nn.Module](model: Model, report: Callable[[Report], Any] | None = print) -> Model:
    """Run the model's convolutions, norms, strip layers and attentions on our ops, in place.

    Args:
        model: any module. Its objects, weights, hooks and state-dict keys stay.
        report: is given what was swapped, and what was left and why.

    Returns:
        The same model.

    Example:
        >>> block = torch.nn.Sequential(torch.nn.Conv2d(64, 64, 3), torch.nn.BatchNorm2d(64))
        >>> block = gazeops.accelerate(block)
        gazeops.accelerate swapped 1 and left 0
          swapped the model: convolutions and norms
    """
    walk = _Walk()
    restore(model)
    apart(lambda: walk.run(model))
    found = Report()
    for name, layer in model.named_modules():
        if isinstance(verdict := walk.verdicts.get(layer), Swap):
            found.swapped[name] = verdict.kind
        elif verdict:
            found.left[name] = verdict
    if report:
        report(found)
    return model


def restore[Model: nn.Module](model: Model) -> Model:
    """Undo `accelerate`, in place.

    Args:
        model: any module.

    Returns:
        The same model, whose layers have their own classes again.

    Example:
        >>> conv = gazeops.accelerate(torch.nn.Conv2d(64, 64, 3), report=None)
        >>> type(gazeops.restore(conv)) is torch.nn.Conv2d
        True
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    for layer in model.modules():
        remove(layer)
    return model
