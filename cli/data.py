"""`gazeops data`."""

import json
from pathlib import Path
from typing import Annotated

import typer


def data(
    path: Annotated[str, typer.Argument(help="A data set's folder, a CSV file, or 'generated'.")],
    json_file: Annotated[
        Path | None, typer.Option("--json", help="Also write the counts to this file.")
    ] = None,
    sheet: Annotated[
        Path | None,
        typer.Option(
            help="Where to write the sheet of samples, as PNG. Default: a new gazeops-samples*.png."
        ),
    ] = None,
    check: Annotated[bool, typer.Option(help="Decode every image, to find missing and damaged ones.")] = True,
) -> None:
    """Show a data set's layout, its counts, and a sheet of faces with their labels as arrows."""
    from gazeops.report.arrows import png_bytes
    from gazeops.train.data import open_dataset
    from gazeops.train.data.summary import check_images, print_summary, sheet_of, summarise, unused_name

    dataset = open_dataset(path)
    summary = summarise(dataset)
    print_summary(summary)
    if json_file:
        json_file.parent.mkdir(parents=True, exist_ok=True)
        json_file.write_text(json.dumps(summary, indent=2))
    if check:
        check_images(dataset)
        print("Every image can be read.")
    sheet = sheet or unused_name(Path("gazeops-samples.png"))
    sheet.parent.mkdir(parents=True, exist_ok=True)
    sheet.write_bytes(png_bytes(sheet_of(dataset)))
    print(f"Samples: {sheet}. Each green arrow should point where the person looks.")
