"""Runs a predictor over its inputs, and writes `gaze.csv` and the copies with arrows."""

import csv
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import chain, groupby
from pathlib import Path

import cv2
import numpy as np

from gazeops.errors import InputError
from gazeops.models import GazeModel
from gazeops.predict.pipeline import stage
from gazeops.predict.predictor import Predictor
from gazeops.predict.sources import COPY_MARK, Frame, Inputs, Source, find_sources, frame_count, native
from gazeops.report.arrows import draw_gaze
from gazeops.report.tables import as_text
from gazeops.train.data.workers import progress_bar

COLUMNS = (
    *("source", "frame", "face", "box_x", "box_y", "box_w", "box_h"),
    *("yaw_deg", "pitch_deg", "confidence", "time_s"),
)


@dataclass
class Summary:
    table: Path
    frames: int = 0
    faces: int = 0
    frames_without_faces: int = 0
    problems: list[str] = field(default_factory=list)  # files that could not be read, with the cause


def predict(
    model: str | Path | GazeModel | Predictor,
    inputs: Inputs,
    out: str | Path,
    draw: bool = True,
    max_frames: int | None = None,
    overwrite: bool = False,
) -> Summary:
    """Writes `out/gaze.csv`, with a row for each face, and a copy of each input with arrows.

    A file that cannot be read is listed in the summary and does not stop the others. Ctrl-C is how a camera's
    run ends; for files it is raised again. Either way the table and the video are whole up to that frame.
    """
    if max_frames is not None and max_frames < 1:
        raise InputError(f"the frame limit must be 1 or more; got {max_frames}")
    sources = find_sources(inputs)
    summary = Summary(Path(out, "gaze.csv"))
    copies = name_copies(sources, Path(out)) if draw else {}
    for file in () if overwrite else (summary.table, *copies.values()):
        if file.exists():
            raise InputError(f"{file} exists already. Choose another --out, or pass --overwrite.")
    predictor = model if isinstance(model, Predictor) else Predictor(model)

    def prepare(frame: Frame) -> Frame:
        if draw and not frame.problem:
            draw_copy(frame, copies[frame.source], boxes=not predictor.cropped)
        return frame

    Path(out).mkdir(parents=True, exist_ok=True)
    frames = stage(prepare, predictor.run(sources, max_frames), ahead=predictor.batch_size)
    try:
        with closing(frames):
            record(frames, copies, summary, expected_frames(sources, max_frames))
    except KeyboardInterrupt:
        if not any(source.kind == "camera" for source in sources):
            raise
    if not summary.frames and summary.problems:
        raise InputError("\n  ".join(summary.problems[:10]))
    return summary


def name_copies(sources: list[Source], out: Path) -> dict[Source, Path]:
    """`a.jpg` becomes `a.gaze.jpg`. A number is added where a name is an input's or an earlier copy's."""
    taken = {Path(source.name).resolve() for source in sources}
    copies, repeats = {}, dict[Path, int]()
    for source in sources:
        name = source.short_name
        suffix = ".mp4" if source.kind != "photo" else ".png" if name.suffix.lower() == ".png" else ".jpg"
        first = copy = out / name.with_name(f"{name.stem}{COPY_MARK}{suffix}")
        while copy.resolve() in taken:
            repeats[first] = repeats.get(first, 1) + 1
            copy = first.with_name(f"{name.stem}-{repeats[first]}{COPY_MARK}{suffix}")
        taken.add(copy.resolve())
        copies[source] = copy
    return copies


def expected_frames(sources: list[Source], max_frames: int | None) -> int | None:
    """For the progress bar; None where that is unknown."""
    total = 0
    for source in sources:
        frames = frame_count(source.name) if source.kind == "video" else int(source.kind == "photo")
        if not (frames or max_frames):
            return None
        total += min(filter(None, (frames, max_frames)))
    return total


def draw_copy(frame: Frame, copy: Path, boxes: bool) -> None:
    """Saves a photo with its arrows. A video's frame gets them in place, in BGR for the encoder."""
    image = frame.image
    for face in frame.faces:
        draw_gaze(image, np.radians([face.yaw_deg, face.pitch_deg]), face.box if boxes else None)
    cv2.cvtColor(image, cv2.COLOR_RGB2BGR, dst=image)
    if frame.source.kind == "photo":
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(cv2.imencode(copy.suffix, image)[1].tobytes())


def record(frames: Iterator[Frame], copies: dict[Source, Path], summary: Summary, total: int | None) -> None:
    with ExitStack() as stack:
        progress = stack.enter_context(progress_bar())
        good = without_problems(iter(progress.track(frames, total, description="Frames")), summary)
        # The table is opened only now, so that a run that could read nothing leaves nothing.
        if (first := next(good, None)) is None:
            return
        file = stack.enter_context(summary.table.open("w", newline="", encoding="utf-8", errors="replace"))
        table = csv.writer(file)
        table.writerow(COLUMNS)
        for source, group in groupby(chain([first], good), lambda frame: frame.source):
            with closing(VideoCopy(copies.get(source) if source.kind != "photo" else None)) as video:
                for frame in group:
                    video.write(frame)
                    table.writerows(rows_of(frame))
                    file.flush()
                    summary.frames += 1
                    summary.faces += len(frame.faces)
                    summary.frames_without_faces += not frame.faces


def without_problems(frames: Iterator[Frame], summary: Summary) -> Iterator[Frame]:
    for frame in frames:
        if frame.problem:
            summary.problems.append(frame.problem)
        else:
            yield frame


def rows_of(frame: Frame) -> Iterator[list[object]]:
    for number, (box, yaw, pitch, confidence) in enumerate(frame.faces):
        measures = [
            "" if value is None else round(value, 3) for value in (yaw, pitch, confidence, frame.time_s)
        ]
        yield [as_text(frame.source.name), frame.index, number, *box, *measures]


class VideoCopy:
    """An MPEG-4 file, sized by its first frame. With no path it writes nothing."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.writer: cv2.VideoWriter | None = None
        self.size = (0, 0)
        self.frames = 0

    def write(self, frame: Frame) -> None:
        if self.path is None:
            return
        image = frame.image
        if self.writer is None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.size = (image.shape[1], image.shape[0])
            codec = cv2.VideoWriter.fourcc(*"mp4v")
            self.writer = cv2.VideoWriter(native(self.path), cv2.CAP_FFMPEG, codec, frame.fps, self.size)
            if not self.writer.isOpened():
                raise InputError(f"cannot write the video {self.path}; --no-draw gives the table alone")
        self.frames += 1
        # The encoder silently drops a frame of another size.
        self.writer.write(image if image.shape[1::-1] == self.size else cv2.resize(image, self.size))

    def close(self) -> None:
        if self.path and self.writer:
            self.writer.release()
            # OpenCV raises no error when a write fails. Ctrl-C may have cost the last frame.
            if frame_count(self.path) < self.frames - 1:
                raise InputError(f"could not write all of {self.path}; is the disk full?")
