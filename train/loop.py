"""The training loop for one fold: epochs, validation and saving."""

import math
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gazeops.errors import InputError
from gazeops.models import save_model
from gazeops.models.checkpoint import MODEL_FILE
from gazeops.models.inference import Precision, autocast
from gazeops.train import folder
from gazeops.train.batches import images_of, jitter, mirror
from gazeops.train.data import Batch, Crops
from gazeops.train.evaluation import predict_rows
from gazeops.train.logs import write_logs
from gazeops.train.metrics import errors_deg
from gazeops.train.norms import measure_statistics
from gazeops.train.offsets import PersonOffsets
from gazeops.train.schedule import Schedule
from gazeops.train.signals import DeferredSignals, Stopped
from gazeops.train.state import Position, State, save_state
from gazeops.train.step import TrainStep
from gazeops.train.world import World

# Reading the loss makes the host wait for an accelerator, so there it is read only this often.
STEPS_PER_CHECK = 20
NORM_IMAGES = 2048  # for `measure_norms`


class Loop:
    def __init__(
        self,
        step: TrainStep,
        schedule: Schedule,
        crops: Crops,
        val: np.ndarray,
        world: World,
        out: Path,
        before_saving: Callable[[Path], None],
        offsets: PersonOffsets | None,
    ) -> None:
        self.step, self.schedule, self.crops, self.val = step, schedule, crops, val
        self.world, self.out, self.before_saving = world, out, before_saving
        self.model, self.settings, self.offsets = step.model, schedule.settings, offsets
        self.saved_at = time.monotonic()
        # A user's model may hold a mask of -inf.
        self.masks = {name for name, buffer in self.model.named_buffers() if buffer.isinf().any()}

    def run(self, position: Position) -> list[dict[str, Any]]:
        """Train from `position` to the last epoch; returns one record for each epoch."""
        with DeferredSignals() as signals:
            while position.epoch < self.settings.epochs:
                self._train_epoch(position, signals)
                if self.settings.measure_norms and position.epoch + 1 == self.settings.epochs:
                    self._measure_norms(position.epoch)
                position = self._finish_epoch(position)
                if stop := self._agree(signals, torch.zeros((), device=self.world.device))[1]:
                    raise Stopped(stop)
        return position.history

    def measure_start(self, splits: Mapping[str, np.ndarray]) -> Position:
        """Scores the checkpoint that the run starts from, and saves it if it may be the one to keep."""
        errors = {name: self._error_on(rows, "float32") for name, rows in splits.items()}
        if not np.isfinite(list(errors.values())).all():
            raise InputError(f"{self.settings.init} gives angles that are not finite")
        self.world.say("start  " + "  ".join(f"{name} {error:.2f}°" for name, error in errors.items()))
        position = Position(start_errors=errors)
        if position.kept_epoch(self.settings.keep) == 0:
            self._save(position, with_model=True)
        return position

    def _train_epoch(self, at: Position, signals: DeferredSignals) -> None:
        device, steps = self.world.device, self.schedule.steps
        losses = torch.zeros((), device=device)
        self.step.train_mode()
        title = f"Epoch {at.epoch + 1}/{self.settings.epochs}"
        with self.world.progress(title, steps, at.step) as advance:
            clock = time.perf_counter()
            for drawn in self._batches(at.epoch, at.step, steps):
                at.waited_seconds += time.perf_counter() - clock
                losses += self._train_batch(at, *drawn)
                at.step += 1
                advance()
                if device.type == "cpu" or at.step % STEPS_PER_CHECK == 0 or at.step == steps:
                    self._check(at, signals, losses)
                now = time.perf_counter()
                at.seconds, clock = at.seconds + now - clock, now

    def _train_batch(self, at: Position, batch: Batch, chosen: Tensor, draws: Tensor) -> Tensor:
        batch, mirrored = self._augmented(batch, chosen, draws), chosen & self.settings.mirror
        labels = self.offsets.labels(batch, mirrored) if self.offsets else batch.angles
        with self.world.seeded(self.settings.seed, at.epoch, at.step, self.world.rank):
            loss = self.step(images_of(batch), labels, self.schedule.lr(at.epoch, at.step))
        if self.offsets and at.epoch > 0:  # at first, all of the error is the network's
            self.offsets.learn(batch, mirrored, labels - self.step.predicted)
        return loss

    def _batches(self, epoch: int, start: int, stop: int) -> Iterator[tuple[Batch, Tensor, Tensor]]:
        """This process's batch for each of these steps, with its draws for mirroring and for jitter."""
        device = self.world.device
        rows, *draws = (x[start:stop] for x in self.schedule.epoch(epoch, self.world.rank))
        chosen, jitters = (torch.from_numpy(x).to(device) for x in draws)
        return zip(self.crops.batches(rows, pin=device.type == "cuda"), chosen, jitters, strict=True)

    def _augmented(self, batch: Batch, chosen: Tensor, draws: Tensor) -> Batch:
        batch = batch.to(self.world.device)
        if self.settings.mirror:
            batch = mirror(batch, chosen)
        return jitter(batch, draws, self.settings.jitter_zoom) if self.settings.jitter else batch

    def _measure_norms(self, epoch: int) -> None:
        def passes() -> Iterator[tuple[Tensor, ...]]:
            size = self.schedule.pass_size
            steps = math.ceil(NORM_IMAGES / (size * self.settings.accumulate))
            for drawn in self._batches(epoch, 0, steps):
                yield from zip(*(x.split(size) for x in images_of(self._augmented(*drawn))), strict=True)

        with self.world.seeded(self.settings.seed), autocast(self.world.device, self.step.bfloat16):
            measure_statistics(self.model, passes())

    def _check(self, at: Position, signals: DeferredSignals, losses: Tensor) -> None:
        """Collect the losses since the last check, and save if it is time or a signal has come."""
        loss, stop, due = self._agree(signals, losses)
        losses.zero_()
        if not np.isfinite(loss):
            raise self._diverged(at, "the loss is")
        at.loss_sum += loss
        if stop or due:
            self._save(at, with_model=not at.history and at.kept_epoch(self.settings.keep) is None)
        if stop:
            raise Stopped(stop)

    def _agree(self, signals: DeferredSignals, losses: Tensor) -> tuple[float, int, bool]:
        """The mean loss, a signal that any process has had, and whether a save is due: alike in all."""
        due = time.monotonic() - self.saved_at >= 60 * self.settings.checkpoint_minutes
        number = signals.received
        votes = torch.cat([losses[None], losses.new_tensor([number == signal.SIGINT, number > 0, due])])
        loss, interrupted, stopped, any_due = self.world.sum(votes).tolist()
        stop = signal.SIGINT if interrupted else signal.SIGTERM if stopped else 0
        return loss / self.world.size, stop, any_due > 0

    def _finish_epoch(self, at: Position) -> Position:
        record: dict[str, Any] = {
            "epoch": at.epoch + 1,
            "loss": at.loss_sum / at.step,
            "val_error_deg": self._validate(),
            "lr": self.schedule.lr(at.epoch, at.step - 1),
            "seconds": at.seconds,
            "images_per_second": at.step * self.schedule.batch_size / at.seconds,
            "data_wait_fraction": at.waited_seconds / at.seconds,
        }
        error = record["val_error_deg"]
        if error is not None and not np.isfinite(error):
            raise self._diverged(at, "the validation error is")
        after = Position(at.epoch + 1, history=[*at.history, record], start_errors=at.start_errors)
        self._save(after, with_model=after.kept_epoch(self.settings.keep) in (None, after.epoch))
        self.world.on_main(lambda: write_logs(self.out, after.history))
        self.world.say(
            f"epoch {after.epoch}/{self.settings.epochs}  loss {record['loss']:.4f}"
            + ("" if error is None else f"  val {error:.2f}°")
            + f"  {record['images_per_second']:,.0f} images/s  {at.seconds:.0f} s"
        )
        return after

    def _validate(self) -> float | None:
        if not len(self.val):
            return None
        for buffer in self.model.buffers():  # each process has its own running statistics
            self.world.copy_from_main(buffer)
        # An epoch is compared with the start as `eval` would compare them.
        return self._error_on(self.val, "float32" if self.settings.init else self.settings.precision)

    def _error_on(self, rows: np.ndarray, precision: Precision) -> float:
        predicted = predict_rows(self.model, self.crops, rows, self.world, self.schedule.pass_size, precision)
        return float(errors_deg(predicted, self.crops.data.angles[rows]).mean())

    def _save(self, at: Position, with_model: bool) -> None:
        self._require_finite_weights(at)

        def write() -> None:
            self.before_saving(self.out)
            # The model goes first: a kill between the two then repeats these steps, and loses nothing.
            if with_model:
                self.model.origin |= at.as_origin()
                save_model(self.model, self.out / MODEL_FILE)
            offsets = self.offsets.values if self.offsets else None
            state = State(at, self.model.state_dict(), self.step.optimiser_state(), offsets)
            save_state(self.out / folder.STATE, state)

        self.world.on_main(write)
        self.saved_at = time.monotonic()

    def _require_finite_weights(self, at: Position) -> None:
        weights = self.model.state_dict()
        total = torch.stack([x.sum().float() for key, x in weights.items() if key not in self.masks]).sum()
        if not self.world.sum(total).isfinite():
            raise self._diverged(at, "the weights are")

    def _diverged(self, at: Position, subject: str) -> InputError:
        return InputError(
            f"{subject} not finite at step {at.step} of epoch {at.epoch + 1}, so training has stopped. "
            f"Whatever was saved in {self.out} is from before that. Try a lower --lr."
        )
