"""The `gazeops` command. Each subcommand imports what it needs when it runs, so `--help` stays quick."""

import sys
import warnings
from collections import Counter
from typing import Any

import typer
from typer.core import TyperGroup

from gazeops.cli import bench, data, demo, doctor, experiments, predict, train, tune
from gazeops.errors import InputError


def refuse_repeats(command: Any, words: list[str], parent: Any) -> None:
    """An option with one value keeps the last that it is given, and would drop the others without a word."""
    context = command.context_class(command, parent, resilient_parsing=True)
    _, rest, given = command.make_parser(context).parse_args(list(words))
    for option, times in Counter(given).items():
        # Saying a switch twice loses nothing, unless it has an opposite.
        if times > 1 and not option.multiple and (option.secondary_opts or not option.is_flag):
            names = "/".join(option.opts + option.secondary_opts)
            raise InputError(f"{names} is given {times} times, but takes one value")
    if isinstance(command, TyperGroup) and rest and (below := command.get_command(context, rest[0])):
        refuse_repeats(below, rest[1:], context)


class Commands(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        refuse_repeats(self, args, ctx)
        return super().parse_args(ctx, args)


app = typer.Typer(
    cls=Commands,
    help="Fused attention and strip-pooling kernels, and gaze models on them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("demo")(demo.demo)
app.command("doctor")(doctor.doctor)
app.add_typer(bench.app, name="bench")
app.command("train")(train.train)
app.command("eval")(train.evaluate)
app.command("sweep")(experiments.sweep)
app.command("compare")(experiments.compare)
app.command("maps")(experiments.maps)
app.command("data")(data.data)
app.command("predict")(predict.predict)
app.command("export")(predict.export)
app.command("tune")(tune.tune)


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        app()
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
