"""`gazeops train` and `gazeops eval`."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from gazeops.errors import InputError

MAX_TABLE_ROWS = 20
DATA_HELP = "A data set's folder, a CSV table, or 'generated' for drawn faces."

# `gazeops sweep` takes these flags too.
Model = Annotated[str | None, typer.Option(help="spmcca, cta, l2cs, or your own as package.module:factory.")]
Recipe = Annotated[
    str | None,
    typer.Option(
        help="A TOML file of settings, or spmcca-gaze360, spmcca-rtgene, cta-gaze360, cta-mpiifacegaze "
        "or l2cs-gaze360. Flags override it."
    ),
]
Data = Annotated[str | None, typer.Option(help=DATA_HELP)]
ImageSize = Annotated[int | None, typer.Option(help="Pixels. Default: 448; CTA-Net and your own model: 224.")]
Epochs = Annotated[int | None, typer.Option(help="Default: 20.")]
BatchSize = Annotated[int | None, typer.Option(help="Images per step, in all processes. Default: 16.")]
Lr = Annotated[float | None, typer.Option(help="Adam's peak rate. Default: 2e-4; CTA-Net: 1.5e-4.")]
Seed = Annotated[int | None, typer.Option(help="Default: 0.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. Default: a GPU if there is one.")]
Init = Annotated[str | None, typer.Option(help="Start from this checkpoint, ours or L2CS-Net's.")]
Fold = Annotated[str | None, typer.Option(help="Only this fold: its number, from 0, or its name.")]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Any setting or model option; may be repeated."),
]


def train(
    out: Annotated[Path, typer.Option(help="The run's folder.")],
    model: Model = None,
    recipe: Recipe = None,
    data: Data = None,
    image_size: ImageSize = None,
    epochs: Epochs = None,
    batch_size: BatchSize = None,
    lr: Lr = None,
    seed: Seed = None,
    device: Device = None,
    init: Init = None,
    fold: Fold = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in --out.")] = False,
    assignments: Assignments = None,
) -> None:
    """Train a gaze model, test it and write a report."""
    from gazeops.train.allocator import keep_freed_memory
    from gazeops.train.recipes import read_recipe
    from gazeops.train.run import train_with
    from gazeops.train.signals import Stopped

    keep_freed_memory()
    flags = {
        "model": model,
        "data": data,
        "image_size": image_size,
        "epochs": epochs,
        "batch_size": batch_size,
    }
    given = read_recipe(recipe) if recipe else {}
    given |= given_settings(assignments, **flags, lr=lr, seed=seed, init=init, fold=fold)
    try:
        results = train_with(out, given, resume, device, quiet=False)
    except Stopped as stop:
        typer.echo(stop, err=True)
        raise typer.Exit(stop.exit_code) from None
    if _is_first_process():
        _print_results(results)
        print(f"Report: {out / 'report.html'}")


def evaluate(
    checkpoint: Annotated[
        Path,
        typer.Argument(
            help="A run's folder, a model file (ours, L2CS-Net's or .onnx), or hf://OWNER/REPO/FILE."
        ),
    ],
    data: Annotated[str, typer.Option(help=DATA_HELP)],
    split: Annotated[str, typer.Option(help="test, val, or, with rows that trained, train or all.")] = "test",
    fold: Annotated[
        str | None, typer.Option(help="Default: the fold that the model was trained for.")
    ] = None,
    json_file: Annotated[
        Path | None, typer.Option("--json", help="Also write the results to this file.")
    ] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Images at a time.")] = 16,
    precision: Annotated[
        Literal["float32", "bfloat16", "auto"], typer.Option(help="auto: bfloat16 where the hardware has it.")
    ] = "float32",
    device: Device = None,
    include_trained: Annotated[
        bool,
        typer.Option("--include-trained", help="Also count pictures and people that the model trained on."),
    ] = False,
    cropped: Annotated[
        bool,
        typer.Option("--cropped", help="Score the data's crops as they are, even if unlike the model's."),
    ] = False,
    model: Annotated[
        str | None, typer.Option(help="For a checkpoint of your own model: package.module:factory.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="A folder for the report and the table of faces.")] = None,
) -> None:
    """Measure a checkpoint's error on labelled data."""
    from gazeops.train import evaluation
    from gazeops.train.allocator import keep_freed_memory

    keep_freed_memory()
    results = evaluation.evaluate(
        checkpoint, data, split, fold, device, batch_size, precision, include_trained, cropped, model, out
    )
    if _is_first_process():
        _print_results(results)
        if json_file is not None:
            json_file.parent.mkdir(parents=True, exist_ok=True)
            json_file.write_text(json.dumps(results, indent=2) + "\n")
        if out is not None:
            print(f"Report: {out / 'report.html'}")


def given_settings(assignments: list[str] | None, **flags: Any) -> dict[str, Any]:
    """The flags that were given, overridden by `--set`."""
    from gazeops.train.settings import parse_value

    values: dict[str, Any] = {}
    for text in assignments or []:
        key, equals, typed = (part.strip() for part in text.partition("="))
        if not equals:
            raise InputError(f"--set needs KEY=VALUE; got {text!r}")
        key, value = key.replace("-", "_"), parse_value(typed)
        if key in values and values[key] != value:
            raise InputError(f"--set gives {key} twice, as {values[key]!r} and as {value!r}; keep one")
        values[key] = value
    return {key: value for key, value in flags.items() if value is not None} | values


def _is_first_process() -> bool:
    return "LOCAL_RANK" not in os.environ or os.environ["RANK"] == "0"


def _print_results(results: Mapping[str, Any]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    from gazeops.report.results import headline, result_tables

    console = Console(markup=False, emoji=False, highlight=False)
    for content in result_tables(results).values():
        more = len(content.rows) - MAX_TABLE_ROWS
        table = Table(
            *content.header, box=box.SIMPLE_HEAD, caption=f"and {more:,} more" if more > 0 else None
        )
        for row in content.rows[:MAX_TABLE_ROWS]:
            table.add_row(*row)
        console.print(table)
    print(headline(results))
    for note in results["notes"]:
        print(f"Note: {note}")
