"""Each training person's constant error in the labels, which is learnt beside the network and left out of it.

No photo shows the angle between an eye's axis and its line of sight, or how a person was seated. A network
that has to fit them learns to tell its training people apart, and then gives a stranger the offset of
whomever they resemble.
"""

import numpy as np
import torch
from torch import Tensor

from gazeops.train.batches import mirror_angles
from gazeops.train.data import Batch, Dataset
from gazeops.train.world import World

LEAST_ROWS = 50
# If a person's labels vary much less than everyone's, an offset would swallow what they have to teach.
LEAST_SPREAD = 0.5
RATE = 0.06  # each sample moves its person's offset by this share of its error
LARGEST_ERROR = 0.2  # radians; past it, a bad label or crop counts no more


class PersonOffsets:
    """`values` is [people, 2], in radians. It stays at zero for as long as `learn` is not called."""

    def __init__(self, data: Dataset, rows: np.ndarray, world: World) -> None:
        _, person, counts = np.unique(data.identity[rows], return_inverse=True, return_counts=True)
        labels = data.angles[rows].astype(float)
        mean, square = (np.stack([np.bincount(person, x) / counts for x in y.T]) for y in (labels, labels**2))
        varied = (square - mean**2 >= LEAST_SPREAD**2 * labels.var(0)[:, None]).all(0)
        chosen = varied & (counts >= LEAST_ROWS)
        place = np.full(len(data), -1)
        place[rows] = np.where(chosen, chosen.cumsum() - 1, -1)[person]
        self.world = world
        self.place = torch.from_numpy(place).to(world.device)  # of each row's person in `values`, or -1
        self.shares = (
            torch.from_numpy(counts[chosen] / counts[chosen].sum()).float()[:, None].to(world.device)
        )
        self.values = torch.zeros(len(self.shares), 2, device=world.device)

    def labels(self, batch: Batch, mirrored: Tensor) -> Tensor:
        """The batch's labels as the average person would have them."""
        return batch.angles - mirror_angles((self._members(batch) * self.values).sum(1), mirrored)

    def learn(self, batch: Batch, mirrored: Tensor, errors: Tensor) -> None:
        """`errors` is `labels` minus the network's predictions. Every process ends with the same values."""
        errors = errors.float().clamp(-LARGEST_ERROR, LARGEST_ERROR)
        # The error of the whole batch is the network's to correct.
        errors = errors - self.world.sum(errors.mean(0)) / self.world.size
        with_count = torch.cat([mirror_angles(errors, mirrored), torch.ones_like(errors[:, :1])], 1)
        sums, counts = self.world.sum((self._members(batch) * with_count[:, None]).sum(0)).split(2, 1)
        # As if the samples came one by one, so that a large batch does not overshoot.
        self.values += (1 - (1 - RATE) ** counts) * sums / counts.clamp(min=1)
        # What all people share stays in the labels, for the network to learn.
        self.values -= (self.shares * self.values).sum(0)

    def _members(self, batch: Batch) -> Tensor:
        """[B, people, 1]: whether the sample is that person's. Sums over it need no atomic adds on a GPU."""
        people = torch.arange(len(self.values), device=self.values.device)
        return (self.place[batch.rows, None] == people)[..., None]
