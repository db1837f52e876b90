"""A detector and a gaze model, for one image or as a pipeline over many."""

import os
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gazeops.devices import choose_device
from gazeops.errors import InputError
from gazeops.models import GazeModel, Inference
from gazeops.models.detector import Detector
from gazeops.models.exported import ExportedModel, open_model
from gazeops.models.inference import Precision
from gazeops.models.own import Network
from gazeops.models.photos import read_image
from gazeops.predict.arrays import Picture, Pictures, as_rgb, given_frames, is_one_picture
from gazeops.predict.crops import Located, check_framing, cut_faces, ready_crop
from gazeops.predict.faces import Face
from gazeops.predict.pipeline import stage
from gazeops.predict.search import Found, search_video
from gazeops.predict.smoothing import Smoother, Smoothing
from gazeops.predict.sources import Frame, Inputs, Source, find_sources, frames_of, is_name, noting_problem

type Frames = Generator[Frame, None, None]


class Predictor:
    """Gives the gaze of every face in an image or a video.

    `checkpoint` is a file, a run's folder, an `hf://` address or a loaded model. For a run of your own
    network, `model` is that module again. With `cropped`, each image is one ready face crop. In video, new
    faces are sought on every `search_every`th frame.
    """

    def __init__(
        self,
        checkpoint: str | Path | GazeModel,
        device: str | torch.device | None = None,
        cropped: bool = False,
        detector: Detector | None = None,
        batch_size: int | None = None,
        precision: Precision = "float32",
        *,
        model: Network | None = None,
        search_every: int = 3,
        smoothing: Smoothing | None = None,
    ) -> None:
        if batch_size is not None and not 1 <= batch_size <= 1024:
            raise InputError(f"the batch size must be from 1 to 1024; got {batch_size}")
        if not 1 <= search_every <= 30:
            raise InputError(f"new faces can be sought on every 1 to 30 frames; got {search_every}")
        if isinstance(checkpoint, str | os.PathLike):
            self.model = open_model(checkpoint, choose_device(device), model)
        elif isinstance(checkpoint, GazeModel) and model is None:
            self.model = checkpoint if device is None else checkpoint.to(choose_device(device))
        else:
            raise InputError(
                "give a checkpoint, or a model from load_model or create_model. For a run of your own "
                "network, call Predictor(run, model=module)"
            )
        if isinstance(self.model, ExportedModel) and str(device) not in ("None", "auto", "cpu"):
            raise InputError(f"an ONNX file runs on the CPU; for {device}, give the checkpoint itself")
        check_framing(self.model.framing, cropped)
        self.infer = Inference(self.model, precision)
        self.cropped, self.search_every, self.smoothing = cropped, search_every, smoothing or Smoothing()
        self.batch_size = batch_size or best_batch_size(self.model.options.image_size, self.infer.device)
        self.detector = detector or Detector()
        if self.model.needs_eyes or not cropped:
            self.detector(np.zeros((32, 32, 3), np.uint8))  # opens it, before any threads or output

    def __call__(self, image: str | Path | Picture) -> list[Face]:
        """The faces of a photo, or of a uint8 RGB or grey array, from left to right."""
        return self.estimate(
            self.locate(read_image(image) if isinstance(image, str | Path) else as_rgb(image))
        )

    def stream(self, inputs: Inputs | Pictures, max_frames: int | None = None, fps: float = 30) -> Frames:
        """Every frame of photos, folders, videos and cameras, in order and with its faces.

        `inputs` may also be any iterable of one video's pictures, `fps` to the second, or of (seconds,
        picture) pairs. Unless it is a list or an array, each is answered before the next is taken.
        """
        if is_one_picture(inputs):
            raise InputError("stream takes many frames; for one picture, call the predictor itself")
        items: Any = iter([inputs] if is_name(inputs) else inputs)  # type: ignore[arg-type]
        first = list(islice(items, 1))
        if first and is_name(first[0]):
            frames = self.run(find_sources(chain(first, items)), max_frames)
        else:
            pictures = given_frames(islice(chain(first, items), max_frames), fps)
            frames = self._video(pictures, live=not isinstance(inputs, Sequence | np.ndarray))
        with closing(frames):
            for frame in frames:
                if frame.problem:
                    raise InputError(frame.problem)
                yield frame

    def run(self, sources: list[Source], max_frames: int | None) -> Frames:
        """Like `stream`, but a file that cannot be read gives a frame with a `problem`."""
        for kind, group in groupby(sources, lambda source: source.kind):
            if kind == "photo":
                photos = (Frame(source) for source in list(group))
                yield from self._in_batches(stage(self._locate_frame, photos, self.batch_size))
            else:
                for source in group:
                    yield from self._video(frames_of(source, max_frames), live=kind == "camera")

    def locate(self, image: np.ndarray) -> Located:
        """Finds the faces of a photo, and cuts them with the code that cut the training faces."""
        if self.cropped:
            return ready_crop(self.model, self.detector, image, None)
        return cut_faces(self.model, self.detector, image, self.detector(image))

    def estimate(self, located: Located) -> list[Face]:
        """The located faces with their angles."""
        faces = []
        for start in range(0, len(located), self.batch_size):
            found, cuts = zip(*located[start : start + self.batch_size], strict=True)
            inputs = [torch.from_numpy(np.stack([cut.face for cut in cuts])).permute(0, 3, 1, 2)]
            if self.model.needs_eyes:
                inputs += torch.from_numpy(np.stack([cut.eyes for cut in cuts])).split(1, dim=1)
            degrees = self.infer(*inputs).rad2deg().cpu()
            if not degrees.isfinite().all():
                raise InputError("the model gives angles that are not finite")
            for face, (yaw, pitch) in zip(found, degrees.tolist(), strict=True):
                faces.append(
                    face._replace(yaw_deg=yaw, pitch_deg=pitch, smooth_yaw_deg=yaw, smooth_pitch_deg=pitch)
                )
        return faces

    def _video(self, frames: Frames, live: bool) -> Frames:
        """A live video has no queues and no batches: a frame would grow old in them."""
        found: Generator[Found, None, None]
        if self.cropped:
            found = ((frame, [], []) for frame in frames)
        else:
            found = search_video(frames, self.detector, self.search_every, live)
        if live:
            answered = (frame for item in found for frame in self._finish([self._cut_frame(item)]))
        else:
            answered = self._in_batches(stage(self._cut_frame, found, self.batch_size))
        smooth = Smoother(self.smoothing)
        with closing(frames), closing(found), closing(answered):
            for frame in answered:
                frame.faces = smooth(frame.faces, frame.time_s or 0)
                yield frame

    def _locate_frame(self, frame: Frame) -> tuple[Frame, Located]:
        with noting_problem(frame):
            return frame, self.locate(frame.image)
        return frame, []

    def _cut_frame(self, found: Found) -> tuple[Frame, Located]:
        frame, faces, tracks = found
        if not frame.problem:
            with noting_problem(frame):
                if self.cropped:
                    return frame, ready_crop(self.model, self.detector, frame.image, 0)
                return frame, cut_faces(self.model, self.detector, frame.image, faces, tracks)
        return frame, []

    def _in_batches(self, located: Generator[tuple[Frame, Located], None, None]) -> Frames:
        with closing(located):
            waiting: list[tuple[Frame, Located]] = []
            for item in located:
                waiting.append(item)
                if max(len(waiting), sum(len(faces) for _, faces in waiting)) >= self.batch_size:
                    yield from self._finish(waiting)
                    waiting = []
            yield from self._finish(waiting)

    def _finish(self, waiting: list[tuple[Frame, Located]]) -> Iterable[Frame]:
        faces = iter(self.estimate([face for _, located in waiting for face in located]))
        for frame, located in waiting:
            frame.faces = [next(faces) for _ in located]
            yield frame


def best_batch_size(image_size: int, device: torch.device) -> int:
    # A CPU slows down once a batch's feature maps leave its caches.
    return min(16, max(1, 448**2 // image_size**2)) if device.type == "cpu" else 16
