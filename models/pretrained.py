"""Networks from timm, with or without ImageNet weights."""

from typing import Any

from gazeops.errors import InputError

WITHOUT = "pass pretrained_trunk=False (on the command line: --set pretrained_trunk=false)"


def from_timm(name: str, pretrained: bool, **arguments: Any) -> Any:
    import timm  # takes seconds, so only when a network is built

    if not pretrained:
        return timm.create_model(name, num_classes=0, **arguments)
    try:
        return timm.create_model(name, pretrained=True, num_classes=0, **arguments)
    except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
        raise InputError(
            f"could not get the ImageNet weights timm/{name}: {error}\n"
            f"To start from random weights, {WITHOUT}."
        ) from error


def no_weights_for(what: str) -> InputError:
    return InputError(f"there are no ImageNet weights for {what}; {WITHOUT}")
