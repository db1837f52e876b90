"""The `gazeops` command. Each subcommand imports what it needs when it runs, so `--help` stays quick."""

import sys

import typer

from gazeops.cli import bench, data, demo, doctor, predict, train
from gazeops.errors import InputError

app = typer.Typer(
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
app.command("data")(data.data)
app.command("predict")(predict.predict)
app.command("export")(predict.export)


def main() -> None:
    try:
        app()
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
