"""A whole run: settle the settings, check the data, then train each fold of the protocol."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gazeops.errors import InputError
from gazeops.models import load_model
from gazeops.train import folder
from gazeops.train.data import Dataset, load_crops, make_folds, open_dataset
from gazeops.train.evaluation import digest_of, find_fold
from gazeops.train.fold import FoldPlan, plan_fold, train_fold
from gazeops.train.outputs import write_protocol_outputs
from gazeops.train.recipes import read_recipe
from gazeops.train.settings import Config, with_defaults
from gazeops.train.world import World, join_world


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
    They override the recipe's.
    """
    return train_with(Path(out), (read_recipe(recipe) if recipe else {}) | settings, resume, device, quiet)


def train_with(
    out: Path, given: Mapping[str, Any], resume: bool, device: str | None, quiet: bool
) -> dict[str, Any]:
    given = {key: _absolute(value) if key in ("data", "init") else value for key, value in given.items()}
    with join_world(device, quiet) as world, contextlib.ExitStack() as held:
        earlier = world.on_main(lambda: folder.find_earlier(out, resume, given))
        config, data = _settle(given, earlier, world)
        plans = _plan(config, data, world)
        rows = np.unique(np.concatenate([r for p in plans for r in (p.fold.train, p.fold.val, p.fold.test)]))
        crop_size = data.framing(config.options.image_size).crop_size
        crops = load_crops(data, crop_size, eyes=config.settings.model == "cta", rows=rows)

        def claim() -> None:
            held.callback(folder.lock(out).release)
            folder.find_earlier(out, resume, given)  # again: another run may have ended there meanwhile
            folder.write_settings(out, config, digest_of(data))

        world.on_main(claim)
        for note in data.notes:
            world.say(note)
        places = [out / folder.FOLD.format(plan.index) for plan in plans] if len(plans) > 1 else [out]
        results = []
        for plan, place in zip(plans, places, strict=True):
            _announce(plan, data, world)
            try:
                results.append(train_fold(config, plan, crops, world, place))
            except torch.OutOfMemoryError:
                raise InputError(
                    f"{world.device} is out of memory at {plan.schedule.pass_size} images a pass. "
                    f"--set accumulate={2 * config.settings.accumulate} keeps the batch in half the memory."
                ) from None
        if len(plans) == 1:
            return results[0]
        folds = {plan.fold.name: place for plan, place in zip(plans, places, strict=True)}
        return world.on_main(lambda: write_protocol_outputs(out, config, data, folds, results))


def _absolute(value: Any) -> Any:
    """Paths are kept absolute, so that `--resume` works from any folder."""
    if isinstance(value, Path | str) and str(value).partition(":")[0] != "generated":
        return str(Path(value).expanduser().absolute())
    return value


def _settle(given: dict[str, Any], earlier: folder.Earlier | None, world: World) -> tuple[Config, Dataset]:
    if earlier is not None:
        config = folder.resumed_config(earlier.settings, given)
        data = open_dataset(config.settings.data)
        if digest_of(data) != earlier.data_digest:
            raise InputError("the labels are not those that this run began with; start a new run with --init")
        return config, data
    start = world.on_main(lambda: load_model(str(given["init"]))) if given.get("init") else None
    if start is not None:
        given = {"model": start.name} | given
    data = open_dataset(Config.of(given).settings.data)  # a mistyped key is caught before the data is read
    return with_defaults(given, data.family, start), data


def _plan(config: Config, data: Dataset, world: World) -> list[FoldPlan]:
    settings = config.settings
    folds = make_folds(data, settings.protocol, settings.allow_shared_people)
    chosen = range(len(folds)) if settings.fold is None else [find_fold(folds, settings.fold)]
    return [plan_fold(config, data, index, folds[index], world.size) for index in chosen]


def _announce(plan: FoldPlan, data: Dataset, world: World) -> None:
    fold = plan.fold
    world.say(
        data.layout
        + ("" if fold.name == "split" else f", fold {plan.index} ({fold.name})")
        + f": {len(plan.schedule.rows):,} train, {len(fold.val):,} val, {len(fold.test):,} test"
    )
    for note in plan.notes:
        world.say(note)
