"""`gazeops sweep`, `gazeops compare` and `gazeops maps`."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from gazeops.cli import train
from gazeops.errors import InputError

PixelFlag = Annotated[
    str | None,
    typer.Option(metavar="X,Y", help="Whose attention to show, in shares of the face. Default: 0.33,0.38."),
]


def sweep(
    out: Annotated[Path, typer.Option(help="The sweep's folder.")],
    rows: Annotated[
        str | None,
        typer.Argument(help="A sweep file, spmcca-table4 to spmcca-table7, or cta-table2 to cta-table5."),
    ] = None,
    vary: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=A,B", help="A setting's values; repeat it for all combinations."),
    ] = None,
    seeds: Annotated[
        int | None, typer.Option(min=1, help="For each row, from --seed up. Default: 3.")
    ] = None,
    as_list: Annotated[
        bool, typer.Option("--list", help="Print a train command for each unfinished run, and train nothing.")
    ] = False,
    model: train.Model = None,
    recipe: train.Recipe = None,
    data: train.Data = None,
    image_size: train.ImageSize = None,
    epochs: train.Epochs = None,
    batch_size: train.BatchSize = None,
    lr: train.Lr = None,
    seed: train.Seed = None,
    device: train.Device = None,
    init: train.Init = None,
    fold: train.Fold = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Take the rows and settings of the sweep in --out.")
    ] = False,
    assignments: train.Assignments = None,
) -> None:
    """Train several variants over several seeds. The same command again goes on where it stopped."""
    from gazeops.report.page import printable
    from gazeops.train.allocator import keep_freed_memory
    from gazeops.train.compare import compare_errors
    from gazeops.train.signals import Stopped
    from gazeops.train.sweep.running import commands_of, run_jobs, settle

    flags = {
        "model": model,
        "data": data,
        "image_size": image_size,
        "epochs": epochs,
        "batch_size": batch_size,
    }
    given = train.given_settings(assignments, **flags, lr=lr, seed=seed, init=init, fold=fold)
    jobs = settle(out, rows, _parse_varied(vary or []), seeds, recipe, resume, given)
    if as_list:
        print(*(f"{line}\n" for line in commands_of(jobs, device)), sep="", end="")
        return
    keep_freed_memory()
    try:
        outcomes = run_jobs(jobs, device, quiet=False)
    except Stopped as stop:
        typer.echo(stop, err=True)
        raise typer.Exit(stop.exit_code) from None
    failed = [outcome for outcome in outcomes if outcome.error is not None]
    if len(failed) < len(outcomes):
        try:
            _print_comparison(compare_errors(out))
            print(f"For tables and figures: {shlex.join(['gazeops', 'compare', str(out), '--out', 'DIR'])}")
        except InputError as error:  # as when the data or the fold is varied; the runs are good all the same
            print(f"No table: {error}")
    for outcome in failed:
        typer.echo(f"error: {printable(outcome.row)}, seed {outcome.seed}: {outcome.error}", err=True)
    if failed:
        raise InputError(f"{len(failed)} of {len(outcomes)} runs failed; the same command tries them again")


def compare(
    runs: Annotated[list[Path], typer.Argument(help="Folders of runs, sweeps or evaluations.")],
    out: Annotated[Path, typer.Option(help="A folder for the page, tables and figures.")],
    baseline: Annotated[str | None, typer.Option(help="A row's name. Default: the first row.")] = None,
    name: Annotated[list[str] | None, typer.Option(help="Renames the rows: once for each, in order.")] = None,
    model: Annotated[
        list[str] | None,
        typer.Option(
            help="Your own model, as package.module:factory, for its costs and maps; may be repeated."
        ),
    ] = None,
    data: Annotated[str | None, typer.Option(help="Where the data is, if it has moved.")] = None,
    face: Annotated[
        str | None, typer.Option(help="The image for the maps. Default: the most frontal.")
    ] = None,
    pixel: PixelFlag = None,
    device: train.Device = None,
) -> None:
    """Set runs side by side: errors over seeds, intervals, costs and figures, as HTML, CSV and LaTeX."""
    from gazeops.train.allocator import keep_freed_memory
    from gazeops.train.compare.writing import PAGE, compare

    keep_freed_memory()
    _print_comparison(
        compare(runs, out, baseline, name or (), model, data, face, _parse_pixel(pixel), device)
    )
    print(f"Report: {out / PAGE}")


def maps(
    checkpoint: Annotated[Path, typer.Argument(help="A run's folder or a model file.")],
    data: Annotated[str, typer.Option(help=train.DATA_HELP)],
    out: Annotated[Path, typer.Option(help="A .png or .pdf file.")],
    face: Annotated[
        list[str] | None,
        typer.Option(help="An image of the data; may be repeated. Default: four of the test."),
    ] = None,
    pixel: PixelFlag = None,
    model: Annotated[str | None, typer.Option(help="For your own model: package.module:factory.")] = None,
    device: train.Device = None,
    cropped: Annotated[bool, typer.Option("--cropped", help="Use the data's crops as they are.")] = False,
) -> None:
    """Draw a model's attention and gates over faces."""
    from gazeops.report.map_plots import map_legend
    from gazeops.train.explain import draw_maps

    print(
        map_legend(
            draw_maps(checkpoint, data, out, face or (), _parse_pixel(pixel), model, device, cropped)[0]
        )
    )
    print(f"Maps: {out}")


def _parse_varied(texts: list[str]) -> dict[str, list[Any]]:
    from gazeops.train.settings import parse_value

    varied: dict[str, list[Any]] = {}
    for text in texts:
        key, _, values = text.partition("=")
        key, words = key.strip().replace("-", "_"), [word.strip() for word in values.split(",")]
        if not key or not all(words):
            raise InputError(f"--vary needs KEY=A,B; got {text!r}")
        if key in varied:
            raise InputError(f"--vary gives {key} twice; list all its values in one")
        varied[key] = [parse_value(word) for word in words]
    return varied


def _parse_pixel(text: str | None) -> tuple[float, float]:
    from gazeops.models.maps import LEFT_EYE

    try:
        x, y = LEFT_EYE if text is None else map(float, text.split(","))
    except ValueError:
        raise InputError(f"--pixel needs X,Y, such as 0.5,0.5 for the centre; got {text!r}") from None
    return x, y


def _print_comparison(comparison: Mapping[str, Any]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    from gazeops.report.comparison import comparison_table, method
    from gazeops.report.page import printable

    content = comparison_table(comparison)
    first, *others = content.header
    columns = [Column(first, overflow="fold"), *(Column(x, justify="right", overflow="fold") for x in others)]
    table = Table(*columns, box=box.SIMPLE_HEAD)
    for row in content.rows:
        table.add_row(*row)
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:  # a log file has no edge to wrap at
        console.width = 1000
    console.print(table)
    print(*method(comparison), *(f"Note: {printable(note)}" for note in comparison["notes"]), sep="\n")
