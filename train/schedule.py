"""What each step sees and how fast it learns: functions of the settings alone, so a run resumes anywhere."""

import math

import numpy as np

from gazeops.errors import InputError
from gazeops.train.batches import JITTER_DRAWS
from gazeops.train.settings import Settings


class Schedule:
    def __init__(self, settings: Settings, rows: np.ndarray, processes: int) -> None:
        self.settings, self.rows, self.processes = settings, rows, processes
        parts = processes * settings.accumulate
        if settings.batch_size % parts:
            raise InputError(
                f"batch_size={settings.batch_size} must be a multiple of {parts}: "
                f"accumulate={settings.accumulate} passes in each of {processes} process(es)"
            )
        self.pass_size = min(settings.batch_size // parts, max(2, math.ceil(len(rows) / parts)))
        self.batch_size = self.pass_size * parts
        self.steps = math.ceil(len(rows) / self.batch_size)

    def epoch(self, epoch: int, rank: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """One process's rows for each step, [steps, its share], which to mirror, and their jitter."""
        random = np.random.default_rng([self.settings.seed, epoch])
        # The last batch is topped up from the first: every row is seen, and no batch is short.
        rows = np.resize(
            random.permutation(self.rows), (self.steps, self.processes, self.batch_size // self.processes)
        )
        mirrored = np.asarray(random.choice([False, True], rows.shape))
        draws = random.random((*rows.shape, JITTER_DRAWS), np.float32) * 2 - 1
        return rows[:, rank], mirrored[:, rank], draws[:, rank]

    def lr(self, epoch: int, step: int) -> float:
        s = self.settings
        lr = s.lr
        if s.warmup_epochs:
            lr *= min(1.0, (epoch + (step + 1) / self.steps) / s.warmup_epochs)
        if s.schedule == "cosine":
            lr *= (1 + math.cos(math.pi * (epoch + step / self.steps) / s.epochs)) / 2
        if s.schedule == "step" and epoch >= s.decay_epoch:
            lr *= s.decay_factor
        return lr
