"""`gazeops bench`."""

import enum
import re
from pathlib import Path
from typing import Annotated

import typer

from gazeops.cli.bench_accelerate import accelerate
from gazeops.cli.bench_counts import counts
from gazeops.cli.bench_models import models

app = typer.Typer(help="Benchmark against plain PyTorch. With no subcommand, the ops.")

Dtype = enum.StrEnum("Dtype", ["float32", "bfloat16", "float16"])


def _sizes(text: str) -> tuple[int, ...]:
    sizes = re.split(r"\s*[x×,]\s*", text.strip().lower())
    if len(sizes) != 4 or not all(size.isdecimal() and int(size) for size in sizes):
        raise typer.BadParameter(f"--shape takes four sizes, as in 4x64x56x56; got {text!r}")
    return tuple(map(int, sizes))


def ops(
    context: typer.Context,
    quick: Annotated[bool, typer.Option("--quick", help="One shape of each op.")] = False,
    only: Annotated[list[str] | None, typer.Option(help="Run only this case; may be repeated.")] = None,
    shape: Annotated[
        list[str] | None, typer.Option(help="Sizes of your own, such as 4x64x56x56; may be repeated.")
    ] = None,
    device: Annotated[
        str | None, typer.Option(help="cpu or cuda[:N]. Default: a GPU if there is one.")
    ] = None,
    dtype: Annotated[Dtype | None, typer.Option(help="Default: float32 on a CPU, bfloat16 on a GPU.")] = None,
    json: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Write every timing to this file.")
    ] = None,
    plot: Annotated[
        Path | None,
        typer.Option(dir_okay=False, help="Write the chart to this PNG. Default: beside the JSON."),
    ] = None,
) -> None:
    """Time each op, forward + backward, beside its eager and compiled peers."""
    if context.invoked_subcommand:
        if quick or only or shape or device or dtype or json or plot:
            raise typer.BadParameter(f"put the options after `{context.invoked_subcommand}`")
        return
    import torch

    from gazeops.benchmarks.machine import device_to_time
    from gazeops.benchmarks.suite import run_ops

    plot = plot or (json and json.with_name(f"{json.stem}.png"))
    for path in filter(None, (json, plot)):
        path.parent.mkdir(parents=True, exist_ok=True)  # fail before the run, not after it
    shapes = [_sizes(text) for text in shape or ()]
    report = run_ops(
        device_to_time(device), getattr(torch, dtype) if dtype else None, only or (), quick, json, shapes
    )
    report.print()
    if plot:
        plot.write_bytes(report.plot())


app.callback(invoke_without_command=True)(ops)
app.command()(ops)
app.command()(models)
app.command()(accelerate)
app.command()(counts)
