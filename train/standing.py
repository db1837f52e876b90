"""How far a fold has come, from its folder. Nothing is written here, so a refusal changes nothing."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from gazeops.errors import InputError
from gazeops.models import Framing
from gazeops.models.checkpoint import MODEL_FILE, read_model
from gazeops.report.results import headline, result_tables
from gazeops.train import folder
from gazeops.train.logs import read_history
from gazeops.train.settings import Settings
from gazeops.train.state import Position, load_state


class Saved(NamedTuple):
    """What the fold's model file says of itself."""

    origin: dict[str, Any]
    framing: Framing


class Standing(NamedTuple):
    saved: Saved | None  # None if there is no whole model file
    begun: bool = True
    history: list[dict[str, Any]] | None = None  # training is over, and only the outputs are lacking
    results: dict[str, Any] | None = None  # the fold is finished


def standing_of(out: Path, settings: Settings) -> Standing:
    """Raises where the fold can be neither finished nor repaired."""
    saved, lost = None, None
    try:
        model = read_model(out / MODEL_FILE)
        saved = Saved(model.origin, model.framing)
    except InputError as error:
        lost = error
    results, history = _results(out), _history(out)
    has_state = (out / folder.STATE).exists()
    if results and results["epochs"] >= settings.epochs:
        can_repair = saved and (has_state or len(history) == results["epochs"])
        intact = len(history) == results["epochs"] and _outputs_are_whole(out, results)
        damaged_model = lost and (out / MODEL_FILE).exists()  # a missing one may have been moved on purpose
        if (intact or not can_repair) and not damaged_model:
            return Standing(saved, results=results)
    if state := load_state(out / folder.STATE):
        if lost and not _holds_kept_weights(state.position, settings):
            raise InputError(f"{lost}. It held the best epoch, so the run cannot go on; start a new one")
        return Standing(saved)
    if not ((out / folder.METRICS).exists() or (out / folder.RESULTS).exists()):
        return Standing(saved, begun=False)
    if len(history) < settings.epochs:
        raise InputError(
            f"{out / folder.STATE} is gone, so the run cannot go on; start a new one with --init"
        )
    if lost:
        raise lost
    return Standing(saved, history=history)


def _holds_kept_weights(position: Position, settings: Settings) -> bool:
    kept = position.kept_epoch(settings.keep)
    return kept is None or (position.step == 0 and kept == position.epoch)


def _results(out: Path) -> dict[str, Any] | None:
    try:
        results = json.loads((out / folder.RESULTS).read_bytes())
        headline(results), result_tables(results), results["notes"][:], results["kept_epoch"]
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        return None
    return results if isinstance(results["epochs"], int) else None


def _history(out: Path) -> list[dict[str, Any]]:
    try:
        return read_history(out)
    except InputError:
        return []


def _outputs_are_whole(out: Path, results: dict[str, Any]) -> bool:
    page = out / folder.REPORT
    has_page = page.exists() and page.read_bytes().rstrip().endswith(b"</html>")
    return has_page and len(folder.read_predictions(out)) == results["count"]
