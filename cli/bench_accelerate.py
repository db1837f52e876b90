"""`gazeops bench accelerate`."""

from pathlib import Path
from typing import Annotated

import typer


def accelerate(
    models: Annotated[
        list[str] | None,
        typer.Argument(help="ccnet, spnet or any of timm's. Default: those, ResNet-50, DeiT-S and Swin-T."),
    ] = None,
    batch: Annotated[int | None, typer.Option(min=1, help="Default: one that suits the model.")] = None,
    image_size: Annotated[int | None, typer.Option(min=1, help="Default: likewise.")] = None,
    infer: Annotated[bool, typer.Option("--infer", help="Time the forward alone, in eval mode.")] = False,
    rounds: Annotated[int, typer.Option(min=2, help="Turns that each side gets.")] = 7,
    device: Annotated[
        str | None, typer.Option(help="cpu or cuda[:N]. Default: a GPU if there is one.")
    ] = None,
    json: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Write every figure to this file.")
    ] = None,
) -> None:
    """Time whole models before and after `gazeops.accelerate`."""
    from gazeops.benchmarks.accelerated import run_accelerated
    from gazeops.benchmarks.machine import device_to_time

    if json:
        json.parent.mkdir(parents=True, exist_ok=True)  # fail before the run, not after it
    task = "infer" if infer else "train"
    run_accelerated(device_to_time(device), models or (), batch, image_size, task, rounds, json)
