"""A batch as a model's arguments, and its augmentations."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gazeops.train.data import Batch, Faces

JITTER_ZOOM = 0.075
JITTER_DRAWS = 9  # for each sample: zoom, x, y; three channel gains; brightness, contrast, saturation


def images_of(batch: Batch | Faces) -> tuple[Tensor, ...]:
    """The face and, if the batch has them, the eyes: `model(*images_of(batch))`."""
    return tuple(x for x in (batch.face, batch.left_eye, batch.right_eye) if x is not None)


def mirror[AnyBatch: (Batch, Faces)](batch: AnyBatch, chosen: Tensor | None = None) -> AnyBatch:
    """Flip the chosen samples, by default a random half: the eyes change places and yaw changes sign."""
    if chosen is None:
        chosen = torch.rand(len(batch.face), device=batch.face.device) < 0.5
    where = chosen[:, None, None, None]
    batch = batch._replace(
        face=torch.where(where, batch.face.flip(3), batch.face),
        angles=mirror_angles(batch.angles, chosen),
    )
    left, right = batch.left_eye, batch.right_eye
    if isinstance(batch, Faces) or left is None or right is None:
        return batch
    return batch._replace(
        left_eye=torch.where(where, right.flip(3), left), right_eye=torch.where(where, left.flip(3), right)
    )


def mirror_angles(angles: Tensor, chosen: Tensor) -> Tensor:
    yaw, pitch = angles.unbind(1)
    return torch.stack([torch.where(chosen, -yaw, yaw), pitch], 1)


def jitter[AnyBatch: (Batch, Faces)](
    batch: AnyBatch, draws: Tensor | None = None, zoom: float = JITTER_ZOOM
) -> AnyBatch:
    """Change the framing and colours, but not the gaze: at random, or by [B, JITTER_DRAWS] numbers in ±1.

    The image is zoomed by up to `zoom`, and shifted by up to half that share of its side.
    """
    if draws is None:
        draws = torch.rand(len(batch.face), JITTER_DRAWS, device=batch.face.device) * 2 - 1
    framing, gains, brightness, contrast, saturation = draws[..., None, None].split([3, 3, 1, 1, 1], 1)
    framing = zoom * framing
    face = _reframed(batch.face, framing)
    face = face.lerp(face.mean(1, keepdim=True), 0.5 * saturation)
    face = face.lerp(face.mean((1, 2, 3), keepdim=True), 0.4 * contrast)
    face = face * (1 + 0.1 * gains) * (1 + 0.3 * brightness)
    batch = batch._replace(face=_as_bytes(face).contiguous(memory_format=torch.channels_last))
    if isinstance(batch, Faces) or batch.left_eye is None or batch.right_eye is None:
        return batch
    # The model equalises the eyes, which would undo a change of brightness.
    left, right = (_as_bytes(_reframed(eye, framing)) for eye in (batch.left_eye, batch.right_eye))
    return batch._replace(left_eye=left, right_eye=right)


def _reframed(images: Tensor, framing: Tensor) -> Tensor:
    zoom, x, y = framing.flatten(1).unbind(1)
    zero = torch.zeros_like(zoom)
    affine = torch.stack([1 + zoom, zero, x, zero, 1 + zoom, y], 1).view(-1, 2, 3)
    grid = F.affine_grid(affine, list(images.shape), align_corners=False)
    return F.grid_sample(images.float(), grid, padding_mode="border", align_corners=False)


def _as_bytes(images: Tensor) -> Tensor:
    return images.round().clamp(0, 255).to(torch.uint8)
