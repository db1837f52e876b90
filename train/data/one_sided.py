"""Labels whose yaw lies on one side of 0. Mirroring negates yaw, which is right only if 0 means ahead."""

import numpy as np

from gazeops.errors import InputError
from gazeops.train.data.dataset import Dataset

LEAST_ROWS = 20
FEW = 0.1


def one_sided_yaw(data: Dataset) -> str | None:
    """Describes the yaws, if nearly all of a user's have one sign."""
    yaw = np.degrees(data.angles[:, 0])
    if (
        data.public
        or len(yaw) < LEAST_ROWS
        or not min((yaw > 0).sum(), (yaw < 0).sum()) < FEW * (yaw != 0).sum()
    ):
        return None
    return f"yaw runs from {yaw.min():.0f}° to {yaw.max():.0f}°, nearly all on one side of 0"


def refuse_shifted_yaw(data: Dataset) -> None:
    """A face is not seen from behind, so many yaws past 90° on one side show that 0 is not ahead."""
    behind = np.flatnonzero(np.abs(data.angles[:, 0]) > np.radians(90.01)).tolist()
    if (yaws := one_sided_yaw(data)) and len(behind) > FEW * len(data):
        raise InputError(
            f"{data.where(behind[0])}: this yaw is past 90°, and {yaws}. Here 0 looks into the camera; if "
            "yours is 90 or 180, subtract that. To keep the angles as they are, pass --set mirror=false."
        )


def yaw_notes(data: Dataset, mirror: bool | None = None) -> list[str]:
    if not (yaws := one_sided_yaw(data)):
        return []
    mirrored = {True: " Mirroring, which was asked for, relies on it.", False: " No sample is mirrored."}
    return [f"The {yaws}. Check that 0 looks into the camera.{'' if mirror is None else mirrored[mirror]}"]
