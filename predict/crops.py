"""Cuts the faces of a picture as the model's training crops were cut, with the training reader's code."""

import warnings

import numpy as np

from gazeops.errors import InputError
from gazeops.models import Framing, GazeModel
from gazeops.models.cutting import Cut, cut_photo
from gazeops.models.detector import Detection, Detector
from gazeops.models.framing import SAME, Placement
from gazeops.models.regions import cut_rectangle, face_in_crop, face_in_image, whole
from gazeops.predict.faces import Face

# A face whose angles are still to come, and the crops to get them from.
type Located = list[tuple[Face, Cut]]


def ready_crop(model: GazeModel, detector: Detector, image: np.ndarray, track: int | None) -> Located:
    inside = face_in_crop(detector, image) if model.needs_eyes else None
    if model.needs_eyes and inside is None:
        return []  # a model that needs the eyes sees no face where they cannot be found
    eyes = inside[1] if inside else None
    cut = cut_photo(image, None, eyes, model.framing.crop_size, model.framing.eye_aspect)
    return [(_without_angles(whole(image), None, eyes, track), cut)]


def cut_faces(
    model: GazeModel,
    detector: Detector,
    image: np.ndarray,
    found: list[Detection],
    tracks: list[int] | None = None,
) -> Located:
    framing, located = model.framing, []
    as_it_is = framing.cut == "image" and _is_like_training_images(framing, detector, image, found)
    placement = framing.placement or Placement()
    # Boxes that lie about where the detector's do are the detector's own.
    moved = Placement().distance(placement) > SAME
    for index, (box, centres, confidence) in enumerate(found):
        how = (centres if model.needs_eyes else None, framing.crop_size, framing.eye_aspect)
        if as_it_is:
            cut = cut_photo(image, None, *how)
        elif moved:
            cut = cut_rectangle(image, placement.crop_about(box), *how)
        else:
            cut = cut_photo(image, box, *how)
        located.append((_without_angles(box, confidence, centres, tracks[index] if tracks else None), cut))
    return located


def _without_angles(
    box: tuple[int, int, int, int], confidence: float | None, centres: np.ndarray | None, track: int | None
) -> Face:
    eyes = None if centres is None else (tuple(centres[0].tolist()), tuple(centres[1].tolist()))
    return Face(box, np.nan, np.nan, confidence, eyes, track, box, np.nan, np.nan, eyes)


def _is_like_training_images(
    framing: Framing, detector: Detector, image: np.ndarray, found: list[Detection]
) -> bool:
    """For a model trained without boxes. Raises if such an image cannot be cut from this one either."""
    trained = framing.placement
    assert trained is not None
    face = face_in_image(detector, image, found) if len(found) == 1 else None
    here = None if face is None else Placement.of(face, whole(image))
    alike = here is not None and trained.admits(here)
    if found and not alike and not trained.steady:
        raise InputError(
            f"the model was trained on whole photos of one person, in which {trained.describe()}; here "
            + (here.describe() if here else f"there are {len(found)} faces")
            + ". Train with face boxes to predict on any photo."
        )
    return alike


def check_framing(framing: Framing, cropped: bool) -> None:
    """Says at once where the model cannot be given crops like those that it learnt from."""
    if framing.drawn:
        warnings.warn(
            "this model was trained on generated drawings, so its angles on real faces mean nothing. "
            "Train one on photos, or use an L2CS-Net checkpoint.",
            stacklevel=3,
        )
    if cropped:
        return
    if framing.camera_normalised:
        raise InputError(
            "this model was trained on camera-normalised faces, which take a calibrated camera and the "
            "head's pose to make; on plain crops its angles would be wrong. Use a model trained on "
            "Gaze360, RT-GENE or your own photos, or give it normalised crops with --cropped."
        )
    if framing.cut == "image" and framing.placement is None:
        raise InputError(
            "this model was trained on images without face boxes, and the detector could not tell how they "
            "frame the face. Give it images cut like those, with --cropped; or, if training had no "
            "detector, measure them with: gazeops train --out RUN --resume"
        )
    if framing.cut == "unknown":
        warnings.warn(
            "this model's file does not say how its training crops were cut. It gets the detector's crops, "
            "which are wrong if it was trained on whole photos or on drawings. To add that to the file, "
            "with no training: gazeops train --out RUN --resume",
            stacklevel=3,
        )
