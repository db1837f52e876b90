"""A comparison's table: for pages and the terminal, as CSV and for LaTeX."""

from collections.abc import Callable, Mapping
from typing import Any

from gazeops.report.latex import tabular
from gazeops.report.page import Table, printable
from gazeops.report.tables import csv_bytes

type Comparison = Mapping[str, Any]  # as in comparison.json
# What the papers' figures are errors on.
PUBLISHED = {"gaze360": "Gaze360 front 180°", "mpiifacegaze": "MPIIFaceGaze", "rtgene": "RT-GENE"}
NONE = "–"


def comparison_table(comparison: Comparison) -> Table:
    """Columns that no row has are left out."""
    rows = comparison["rows"]
    error = {"test": "Test", "val": "Validation", "train": "Training"}.get(comparison["split"], "Error")
    columns: list[tuple[str, list[Any], Callable[[Any], str]]] = [
        ("Model", [row["name"] for row in rows], printable),
        ("Seeds", [len(row["runs"]) for row in rows], str),
        (
            "Validation (°)",
            [None if error == "Validation" else row["val_error_deg"] for row in rows],
            _spread,
        ),
        (f"{error} (°)", [row["error_deg"] for row in rows], _spread),
        ("Difference (°)", [row["difference_deg"] for row in rows], _signed),
        (
            "95% interval",
            [row["interval_deg"] for row in rows],
            lambda x: f"[{_signed(x[0])}, {_signed(x[1])}]",
        ),
        *((f"{name} (°)", [row["subsets"][name] for row in rows], _spread) for name in rows[0]["subsets"]),
        ("Params (M)", [row.get("parameters") for row in rows], lambda x: _amount(x / 1e6)),
        ("GFLOPs", [row.get("flops") for row in rows], lambda x: _amount(x / 1e9)),
        ("Latency (ms)", [row.get("latency_ms") for row in rows], lambda x: f"{x:,.1f}"),
        *(
            (
                f"Paper: {PUBLISHED.get(name, name)}",
                [row["paper_deg"].get(name) for row in rows],
                "{:.2f}".format,
            )
            for name in _published_sets(comparison)
        ),
    ]
    cells = [
        [header, *(NONE if value is None else written(value) for value in values)]
        for header, values, written in columns
        if any(value is not None for value in values)
    ]
    header, *lines = zip(*cells, strict=True)
    return Table(header, lines)


def people_table(comparison: Comparison) -> Table:
    rows = comparison["rows"]
    lines = [
        (printable(person) or NONE, f"{faces:,}", *(_spread(row["people"][person]) for row in rows))
        for person, faces in comparison["people"].items()
    ]
    return Table(("Person", "Faces", *(printable(row["name"]) for row in rows)), lines)


def method(comparison: Comparison) -> list[str]:
    """What a caption has to say."""
    people, split = len(comparison["people"]), comparison["split"]
    lines = [
        f"Mean angular error on {comparison['count']:,} {'' if split == 'all' else f'{split} '}faces"
        + (f" of {people:,} people" if people > 1 else "")
        + ", as mean ± standard deviation over the seeds."
    ]
    if len(comparison["rows"]) > 1:
        lines.append(
            f"The difference is from {printable(comparison['baseline'])}. Its interval is paired by "
            "person and includes the spread of the seeds; if it holds 0, the difference may be chance."
        )
    if any(row.get("flops") is not None for row in comparison["rows"]):
        lines.append(
            "FLOPs, two to a multiply-add, and the median latency are for one face in float32, "
            f"on {comparison['hardware']}."
        )
    if _published_sets(comparison):
        lines.append("The paper's figures are for its own training, on the data set that their column names.")
    return lines


def comparison_latex(comparison: Comparison) -> str:
    comments = [r"Needs \usepackage{booktabs}.", *method(comparison), *comparison["notes"]]
    return tabular(comparison_table(comparison), comments)


def comparison_csv(comparison: Comparison) -> bytes:
    """A number in each cell, and an empty cell where there is none."""

    def fields(row: Mapping[str, Any]) -> dict[str, Any]:
        flat = {"name": row["name"], "seeds": len(row["runs"])}
        for name, error in {
            "error": row["error_deg"],
            "val_error": row["val_error_deg"],
            **row["subsets"],
        }.items():
            flat |= {f"{name}_deg": error and error["mean"], f"{name}_sd_deg": error and error["sd"]}
        low, high = row["interval_deg"] or (None, None)
        flat |= {"difference_deg": row["difference_deg"], "interval_low_deg": low, "interval_high_deg": high}
        flat |= {key: row[key] for key in ("parameters", "flops", "latency_ms")}
        flat |= {f"paper_{name}_deg": row["paper_deg"].get(name) for name in _published_sets(comparison)}
        return {key: round(value, 4) if isinstance(value, float) else value for key, value in flat.items()}

    lines = [fields(row) for row in comparison["rows"]]
    return csv_bytes(list(lines[0]), (list(line.values()) for line in lines))


def _published_sets(comparison: Comparison) -> list[str]:
    return list(dict.fromkeys(name for row in comparison["rows"] for name in row["paper_deg"]))


def _spread(error: Mapping[str, Any]) -> str:
    return f"{error['mean']:.2f}" + ("" if error["sd"] is None else f" ± {error['sd']:.2f}")


def _signed(value: float) -> str:
    return f"{value:+.2f}".replace("-", "−")


def _amount(value: float) -> str:
    return f"{value:,.2f}" if value >= 0.1 else f"{value:.2g}"
