"""A whole run: settle the settings, check the data, then train each fold of the protocol."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gazeops.errors import InputError
from gazeops.models import Framing
from gazeops.models.checkpoint import read_model
from gazeops.models.options import RESNETS, ModelOptions
from gazeops.models.own import OwnModel
from gazeops.train import folder
from gazeops.train.data import Dataset, Fold, load_crops, make_folds, open_dataset
from gazeops.train.data.one_sided import refuse_shifted_yaw, yaw_notes
from gazeops.train.data.pictures import pictures_of
from gazeops.train.data.placement import measured_framing
from gazeops.train.defaults import with_defaults
from gazeops.train.fold import FoldPlan, Run, plan_fold, train_fold
from gazeops.train.held_out import find_fold
from gazeops.train.initialise import refuse_other_trunk
from gazeops.train.outputs import write_protocol_outputs
from gazeops.train.recipes import read_recipe
from gazeops.train.seen import Runs, crops_digest, labels_digest, listed_runs, runs_behind
from gazeops.train.settings import Config, with_absolute_paths
from gazeops.train.standing import Standing, standing_of
from gazeops.train.world import World, join_world

NOT_MEASURED = (
    "The images have no face boxes, and the detector could not tell how they frame the face. "
    "So predict takes only images cut like them, with --cropped."
)


def train(
    out: str | Path,
    recipe: str | Path | None = None,
    resume: bool = False,
    device: str | None = None,
    quiet: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """What `gazeops train` does; returns the contents of `out`/results.json.

    `settings` are training settings and model options, such as `model="spmcca", data="generated", epochs=2`.
    They override the recipe's. `model` may be your own module, its factory or "package.module:factory";
    a copy is trained, which `load_model(out, model=...)` gives back.
    """
    given = (read_recipe(recipe) if recipe else {}) | settings
    return train_with(Path(out), given, resume, device, quiet)


def train_with(
    out: Path, given: Mapping[str, Any], resume: bool, device: str | None, quiet: bool
) -> dict[str, Any]:
    given = with_absolute_paths(given)
    with join_world(device, quiet) as world, contextlib.ExitStack() as held:
        earlier = world.on_main(lambda: folder.find_earlier(out, resume, given))
        config, data = _settle(given, earlier, world)
        folds = _chosen_folds(config, data)
        needs_eyes = world.on_each(lambda: _needs_eyes(config, world))
        places = [out / folder.FOLD.format(index) for index in folds] if len(folds) > 1 else [out]
        pictures = world.on_each(lambda: _whole_pictures(data))
        digests = labels_digest(data), crops_digest(data, pictures)
        _refuse_other_data(digests, earlier, world)
        changes = folder.Changes(out, config, digests)

        def claim() -> None:
            held.callback(folder.lock(out).release)
            if folder.find_earlier(out, resume, given) != earlier:
                raise InputError(f"another process has trained in {out} meanwhile; run the command again")

        if earlier:
            world.on_main(claim)
        standings = world.on_main(lambda: [standing_of(place, config.settings) for place in places])
        before = world.on_main(lambda: _runs_before(config, data, pictures, standings))
        plans = [plan_fold(config, data, pictures, before, i, fold, world.size) for i, fold in folds.items()]
        rows = np.unique(np.concatenate([r for p in plans for r in (p.fold.train, p.fold.val, p.fold.test)]))
        framing = world.on_main(lambda: _framing(config, data, standings))
        crops = world.on_each(lambda: load_crops(data, framing.crop_size, needs_eyes, rows))
        if not earlier:  # only now, so that a mistake leaves no folder behind
            world.on_main(claim)
            world.on_main(changes.write_settings)

        results = _train_folds(
            Run(config, framing, crops, world, changes.before_saving), plans, standings, places
        )
        if len(plans) == 1:
            return results[0]
        named = {plan.fold.name: place for plan, place in zip(plans, places, strict=True)}
        return world.on_main(lambda: write_protocol_outputs(out, config, data, named, results))


def _train_folds(
    run: Run, plans: list[FoldPlan], standings: list[Standing], places: list[Path]
) -> list[dict[str, Any]]:
    data, settings, world = run.crops.data, run.config.settings, run.world
    data.notes.extend(yaw_notes(data, settings.mirror))
    if run.framing.cut == "image" and not (run.framing.placement or run.framing.camera_normalised):
        data.notes.append(NOT_MEASURED)
    for note in data.notes:
        world.say(note)
    results = []
    for plan, standing, place in zip(plans, standings, places, strict=True):
        _announce(plan, data, world)
        try:
            results.append(train_fold(run, plan, standing, place))
        except torch.OutOfMemoryError:
            raise InputError(
                f"{world.device} is out of memory at {plan.schedule.pass_size} images a pass. "
                f"--set accumulate={2 * settings.accumulate} keeps the batch in half the memory."
            ) from None
    return results


def _settle(given: dict[str, Any], earlier: folder.Earlier | None, world: World) -> tuple[Config, Dataset]:
    if earlier is not None:
        config = folder.resumed_config(earlier.settings, given)
        data = world.on_each(lambda: open_dataset(config.settings.data))
        if labels_digest(data, version=2 if earlier.crops_digest else 1) != earlier.labels_digest:
            raise InputError("the labels are not those that this run began with; start a new run with --init")
        return config, data
    start = world.on_main(lambda: read_model(given["init"])) if given.get("init") else None
    if start is not None:
        given = {"model": start.name} | given
    asked = Config.of(given).settings  # a mistyped key is caught before the data is read
    data = world.on_each(lambda: open_dataset(asked.data))
    if asked.mirror:
        refuse_shifted_yaw(data)
    config = with_defaults(given, data, start)
    if start is not None:
        refuse_other_trunk(asked.model, config.options, start)
    return config, data


def _needs_eyes(config: Config, world: World) -> bool:
    """Also refuses, before any image is decoded, a user's model or a trunk that does not work."""
    if isinstance(config.options, ModelOptions) and config.options.trunk in RESNETS:
        return config.settings.model == "cta"
    model = config.create_model(download=False)
    if isinstance(model, OwnModel):
        model.try_out(world.device)
    return model.needs_eyes


def _chosen_folds(config: Config, data: Dataset) -> dict[int, Fold]:
    settings = config.settings
    folds = make_folds(data, settings.protocol, settings.allow_shared_people)
    if settings.fold is not None:
        index = find_fold(folds, settings.fold)
        return {index: folds[index]}
    for fold in folds:
        if len(folds) > 1 and not len(fold.test):
            raise InputError(f"{data.path} has no test rows for {fold.name}; choose another with --fold")
    return dict(enumerate(folds))


def _whole_pictures(data: Dataset) -> np.ndarray:
    pictures = pictures_of(data)
    for row in np.flatnonzero(pictures["digest"] == 0)[:1].tolist():
        data.cut(row, 32)  # raises, with the line and the cause
    return pictures


def _refuse_other_data(digests: tuple[str, str], earlier: folder.Earlier | None, world: World) -> None:
    first = world.on_main(lambda: digests)

    def compare() -> None:
        if digests != first:
            raise InputError(f"process {world.rank} reads other labels or images than the first process does")
        if earlier and earlier.crops_digest not in (None, digests[1]):
            raise InputError(
                "the images, face boxes or eye centres are not those that this run began with; "
                "start a new run with --init"
            )

    world.on_each(compare)


def _runs_before(config: Config, data: Dataset, pictures: np.ndarray, standings: list[Standing]) -> Runs:
    """The runs behind the starting checkpoint. That file is needed only until every fold has begun."""
    if config.settings.init is None:
        return []
    origins = [s.saved.origin for s in standings if s.saved and "seen" in s.saved.origin]
    recorded = origins[0]["seen"][:-1] if origins else []
    runs = runs_behind({"seen": recorded}, data, pictures)
    all_begun = all(standing.begun for standing in standings)
    if all_begun and (origins or not Path(config.settings.init).exists()):
        return runs or [None]
    start = read_model(config.settings.init).origin
    return (
        runs
        if "seen" in start and listed_runs(start) == recorded
        else runs + runs_behind(start, data, pictures)
    )


def _framing(config: Config, data: Dataset, standings: list[Standing]) -> Framing:
    """A resumed run keeps what it measured: this machine may have another detector, or none."""
    saved = (s.saved.framing for s in standings if s.saved and s.saved.framing.placement)
    return next(saved, None) or measured_framing(data, config.options.image_size)


def _announce(plan: FoldPlan, data: Dataset, world: World) -> None:
    fold = plan.fold
    world.say(
        data.layout
        + ("" if fold.name == "split" else f", fold {plan.index} ({fold.name})")
        + f": {len(plan.schedule.rows):,} train, {len(fold.val):,} val, {len(fold.test):,} test"
    )
    for note in plan.notes:
        world.say(note)
