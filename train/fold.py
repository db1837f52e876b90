"""One fold, from its first weights to its results."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gazeops.errors import InputError
from gazeops.models import Framing, GazeModel, load_model, save_model
from gazeops.models.checkpoint import MODEL_FILE, read_model
from gazeops.models.options import L2CSOptions
from gazeops.models.own import OwnModel
from gazeops.train import folder
from gazeops.train.data import Crops, Dataset, Fold
from gazeops.train.evaluation import predict_rows
from gazeops.train.held_out import without_leaks
from gazeops.train.initialise import initialise
from gazeops.train.logs import write_logs
from gazeops.train.loop import Loop
from gazeops.train.metrics import summarise
from gazeops.train.offsets import PersonOffsets
from gazeops.train.outputs import write_fold_outputs
from gazeops.train.schedule import Schedule
from gazeops.train.seen import Runs, Seen, labels_digest, stored_runs
from gazeops.train.settings import Config
from gazeops.train.standing import Standing
from gazeops.train.state import Position, State, load_state
from gazeops.train.step import TrainStep
from gazeops.train.world import World


@dataclass(frozen=True, eq=False)
class FoldPlan:
    index: int
    fold: Fold
    schedule: Schedule
    notes: list[str]
    origin: dict[str, Any]  # for the model file


@dataclass(frozen=True, eq=False)
class Run:
    """What the folds of a run have in common."""

    config: Config
    framing: Framing
    crops: Crops
    world: World
    before_saving: Callable[[Path], None]  # called in the first process, with the fold's folder


def plan_fold(
    config: Config, data: Dataset, pictures: np.ndarray, earlier: Runs, index: int, fold: Fold, processes: int
) -> FoldPlan:
    """Choose the rows, and refuse now what would fail later."""
    settings, rows, notes = config.settings, fold.train, [fold.note] if fold.note else []
    if not len(rows):
        raise InputError(f"{data.path} has no training rows")
    fold, leaks = without_leaks(fold, data, pictures, earlier, settings)
    notes += leaks
    if not len(fold.val) and not len(fold.test):
        notes.append("No rows are held out, so the error is that on the training rows, and far too good.")
    elif not len(fold.val) and settings.keep == "best":
        notes.append("There are no validation rows, so the last epoch is kept.")
    if isinstance(config.options, L2CSOptions):
        limit = config.options.range_deg
        rows = rows[(np.abs(data.angles[rows]) <= np.radians(limit) + 1e-6).all(1)]
        if not len(rows):
            raise InputError(f"no training row lies within the bins' range of ±{limit:g}°; set more bins")
        if dropped := len(fold.train) - len(rows):
            notes.append(
                f"{dropped:,} of {len(fold.train):,} training rows are dropped: outside ±{limit:g}°."
            )
    schedule = Schedule(settings, rows, processes)
    if schedule.pass_size == 1 and config.network is None and config.options.image_size <= 32:
        raise InputError(
            "BatchNorm needs two images in a pass at 32 px or less; raise the batch or image size"
        )
    seen = stored_runs([*earlier, Seen.of(data, pictures, fold, settings.allow_shared_people)])
    origin = {"data_digest": labels_digest(data), "protocol": settings.protocol, "fold": index, "seen": seen}
    return FoldPlan(index, fold, schedule, notes, origin)


def train_fold(run: Run, plan: FoldPlan, standing: Standing, out: Path) -> dict[str, Any]:
    """Train or resume in `out`, test the model that was kept, and return the results."""
    world, crops = run.world, run.crops
    history = None if standing.results else standing.history or _fit(run, plan, standing, out)
    if standing.saved and ("seen" not in standing.saved.origin or standing.saved.framing != run.framing):
        world.on_main(lambda: _upgrade(run, plan, out))
    if standing.results:
        world.say(f"{out} is finished already")
        world.on_main(lambda: _drop_state(run, out))
        return standing.results
    assert history is not None
    model = world.on_main(lambda: read_model(out / MODEL_FILE)).build(run.config.network).to(world.device)
    split = next(name for name in ("test", "val", "train") if len(getattr(plan.fold, name)))
    rows = getattr(plan.fold, split)
    predicted = predict_rows(model, crops, rows, world, plan.schedule.pass_size)
    protocol = run.config.settings.protocol
    results = summarise(model.name, crops.data, split, rows, predicted, protocol, model.options)
    results["notes"] += plan.notes
    results |= {"epochs": len(history), "kept_epoch": model.origin["epoch"]}
    if start := model.origin.get("start_errors_deg"):
        results["start_error_deg"] = start[split]
        results["notes"].append(f"Before this training, the error on these rows was {start[split]:.2f}°.")
        if results["kept_epoch"] == 0:
            results["notes"].append(
                "No epoch beat the start on the validation rows, so its weights are kept."
            )

    def write() -> None:
        write_logs(out, history)  # a kill may have come between the last save and its logs
        write_fold_outputs(out, run.config, model, crops, rows, predicted, history, results)
        _drop_state(run, out)

    world.on_main(write)
    return results


def _drop_state(run: Run, out: Path) -> None:
    if not run.config.settings.keep_state:
        (out / folder.STATE).unlink(missing_ok=True)


def _upgrade(run: Run, plan: FoldPlan, out: Path) -> None:
    """Add to a model file what format 1, or a machine with no detector, did not record. The weights stay."""
    model = load_model(out / MODEL_FILE, model=run.config.network)
    # Format 1's digest leaves out the boxes and images; another crop size shows that they have changed.
    if model.framing.crop_size == run.framing.crop_size:
        model.framing, model.origin = run.framing, model.origin | plan.origin
        save_model(model, out / MODEL_FILE)


def _fit(run: Run, plan: FoldPlan, standing: Standing, out: Path) -> list[dict[str, Any]]:
    config, world, settings = run.config, run.world, run.config.settings
    state = world.on_main(lambda: load_state(out / folder.STATE))
    position = Position() if state is None else state.position
    model = _first_model(config, state, world, out)
    model.framing, model.origin = run.framing, plan.origin | position.as_origin()
    if state is not None and standing.saved is None:
        world.on_main(lambda: save_model(model, out / MODEL_FILE))
        world.say(f"{out / MODEL_FILE} was missing or damaged, and is written again from the saved state")
    if not settings.pretrained_trunk and settings.init is None:  # frozen random layers would stay useless
        settings = settings.model_copy(update={"freeze_stem": False, "freeze_norms": False})
    steps = max(0, (settings.epochs - position.epoch) * plan.schedule.steps - position.step)
    step = TrainStep(model, settings, world.device, distributed=world.size > 1, steps=steps, say=world.say)
    offsets = PersonOffsets(run.crops.data, plan.schedule.rows, world) if settings.person_offsets else None
    if offsets and len(offsets.values) < 2:  # they average to zero, so each step would work on zeros
        offsets = None
    if state is not None:
        step.load_optimiser_state(state.optimiser)
        if offsets and state.offsets is not None:
            offsets.values.copy_(state.offsets)
        world.say(f"resuming after epoch {position.epoch}, step {position.step}")
    state_is_new = state is None
    del state
    world.say(
        f"{model.name}: {sum(p.numel() for p in model.parameters()) / 1e6:.1f} M parameters, "
        f"{config.options.image_size} px, {'bfloat16' if step.bfloat16 else 'float32'} on {world.device}"
        + (f" in {world.size} processes" if world.size > 1 else "")
    )
    if settings.init is not None:
        norms = {"all": "fixed", True: "partly fixed", False: "live"}[settings.freeze_norms]
        head_lr = settings.lr * settings.head_lr_factor
        world.say(
            f"fine-tuning at lr={settings.lr:g} ({head_lr:g} for the heads), with {norms} norm statistics"
        )
    loop = Loop(step, plan.schedule, run.crops, plan.fold.val, world, out, run.before_saving, offsets)
    if state_is_new and settings.init is not None:
        splits = [name for name in ("val", "test") if len(getattr(plan.fold, name))] or ["train"]
        position = loop.measure_start({name: getattr(plan.fold, name) for name in splits})
    return loop.run(position)


def _first_model(config: Config, state: State | None, world: World, out: Path) -> GazeModel:
    settings = config.settings
    download = settings.pretrained_trunk and settings.init is None and state is None
    model = world.on_each(lambda: config.create_model(download))
    if isinstance(model, OwnModel):
        with world.seeded(settings.seed):
            model.try_out(world.device)
    if state is not None:
        try:
            model.load_state_dict(state.weights)
        except RuntimeError:
            raise InputError(
                f"{out / folder.STATE} is the state of another network than this run's"
            ) from None
    elif (init := settings.init) is not None:
        fresh = initialise(model, world.on_main(lambda: read_model(init)))
        world.say(f"starting from {init}" + (f"; new: {', '.join(fresh)}" if fresh else ""))
    return model
