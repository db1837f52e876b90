"""A batch as a model's arguments, and its mirror image."""

import torch
from torch import Tensor

from gazeops.train.data import Batch


def images_of(batch: Batch) -> tuple[Tensor, ...]:
    return tuple(x for x in (batch.face, batch.left_eye, batch.right_eye) if x is not None)


def mirror(batch: Batch, chosen: Tensor) -> Batch:
    """Flip the chosen samples: the eyes change places and yaw changes sign."""
    where = chosen[:, None, None, None]
    yaw, pitch = batch.angles.unbind(1)
    batch = batch._replace(
        face=torch.where(where, batch.face.flip(3), batch.face),
        angles=torch.stack([torch.where(chosen, -yaw, yaw), pitch], 1),
    )
    left, right = batch.left_eye, batch.right_eye
    if left is None or right is None:
        return batch
    return batch._replace(
        left_eye=torch.where(where, right.flip(3), left), right_eye=torch.where(where, left.flip(3), right)
    )
