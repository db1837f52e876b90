"""Gaze directions as angles and as vectors.

Angles are (yaw, pitch) in radians: +yaw looks toward the image's left, +pitch up, (0, 0) into the camera.
Vectors are in the camera's frame: x to the image's right, y down, z away from the camera.
"""

import torch
from torch import Tensor


def angles_to_vectors(angles: Tensor) -> Tensor:
    """[..., 2] angles -> [..., 3] unit vectors."""
    yaw, pitch = angles.unbind(-1)
    return -torch.stack([pitch.cos() * yaw.sin(), pitch.sin(), pitch.cos() * yaw.cos()], -1)


def vectors_to_angles(vectors: Tensor) -> Tensor:
    """[..., 3] vectors of any length -> [..., 2] angles."""
    x, y, z = vectors.unbind(-1)
    return torch.stack([torch.atan2(-x, -z), torch.atan2(-y, torch.hypot(x, z))], -1)


def angular_error_deg(predicted: Tensor, target: Tensor) -> Tensor:
    """The angle between two gaze directions: [..., 2] angles each -> [...] degrees."""
    a, b = angles_to_vectors(predicted), angles_to_vectors(target)
    # Unlike arccos of the dot product, this is exact at 0° and 180° and cannot give NaN.
    return torch.rad2deg(2 * torch.atan2((a - b).norm(dim=-1), (a + b).norm(dim=-1)))
