"""A run's or an evaluation's results as a sentence and tables, for pages and the terminal."""

from collections.abc import Mapping
from typing import Any

from gazeops.report.page import Table, printable

ERROR = "mean_angular_error_deg"


def headline(results: Mapping[str, Any]) -> str:
    rows = "faces" if results["split"] == "all" else f"{results['split']} faces"
    text = f"Mean angular error: {results[ERROR]:.2f}° on {results['count']:,} {rows}"
    if "mean_of_folds_deg" in results:
        text += f"; mean of {len(results['folds'])} folds: {results['mean_of_folds_deg']:.2f}°"
    if "kept_epoch" in results:
        text += f", with the weights of epoch {results['kept_epoch']} of {results['epochs']}"
    return text + ("." if results["paper_deg"] is None else f". The paper has {results['paper_deg']:.2f}°.")


def result_tables(results: Mapping[str, Any]) -> dict[str, Table]:
    """The tables that have rows, by title."""
    subsets = [
        (name, subset["rule"], *_count_and_error(subset), _number(subset["paper_deg"], "°"))
        for name, subset in results["subsets"].items()
    ]
    units = {"mae_deg": "°", "rmse_deg": "°", "mse_deg2": " deg²", "mape_percent": "%"}
    angles = [
        (name, *(_number(results[name][key], unit) for key, unit in units.items()))
        for name in ("yaw", "pitch")
    ]
    tables = {
        "By subset": Table(("Subset", "Rule", "Faces", "Error", "Paper"), subsets),
        "By fold": _by_name("Fold", results.get("folds", {})),
        "By angle": Table(("Angle", "MAE", "RMSE", "MSE", "MAPE"), angles),
        "By person": _by_name("Person", results["people"]),
    }
    return {title: table for title, table in tables.items() if table.rows}


def _by_name(kind: str, groups: Mapping[str, Any]) -> Table:
    rows = [(printable(name), *_count_and_error(group)) for name, group in groups.items()]
    return Table((kind, "Faces", "Error"), rows)


def _count_and_error(group: Mapping[str, Any]) -> tuple[str, str]:
    return f"{group['count']:,}", _number(group[ERROR], "°")


def _number(value: float | None, unit: str) -> str:
    return "–" if value is None else f"{value:,.2f}{unit}"
