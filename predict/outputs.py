"""Runs a predictor over its inputs, and writes `gaze.csv` and the copies with arrows."""

import csv
import os
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain, groupby
from pathlib import Path

import cv2
import numpy as np

from gazeops.errors import InputError
from gazeops.models import GazeModel
from gazeops.models.own import Network
from gazeops.models.workers import progress_bar
from gazeops.predict.pipeline import stage
from gazeops.predict.predictor import Predictor
from gazeops.predict.preview import Preview, WindowClosedError
from gazeops.predict.sources import COPY_MARK, Frame, Inputs, Source, find_sources
from gazeops.report.arrows import draw_gaze
from gazeops.report.tables import as_text

COLUMNS = (
    *("source", "frame", "face", "box_x", "box_y", "box_w", "box_h"),
    *("yaw_deg", "pitch_deg", "confidence", "time_s"),
    *("track", "smooth_yaw_deg", "smooth_pitch_deg"),
    *("smooth_box_x", "smooth_box_y", "smooth_box_w", "smooth_box_h"),
    *("left_eye_x", "left_eye_y", "right_eye_x", "right_eye_y"),
)


@dataclass
class Summary:
    table: Path | None  # None where there was only a window
    frames: int = 0
    faces: int = 0
    frames_without_faces: int = 0
    problems: list[str] = field(default_factory=list)  # what could not be read or written, and why


def predict(
    checkpoint: str | Path | GazeModel | Predictor,
    inputs: Inputs,
    out: str | Path | None = None,
    draw: bool = True,
    max_frames: int | None = None,
    overwrite: bool = False,
    *,
    show: bool = False,
    model: Network | None = None,
) -> Summary:
    """Writes `out/gaze.csv`, with a row for each face, and a copy of each input with arrows.

    `show` plays the copies in a window, whose closing ends the run; with no `out`, nothing is written.
    A file that cannot be read is listed in the summary and does not stop the others. Ctrl-C is how a camera's
    run ends; for files it is raised again. Either way the table and the video are whole up to that frame.
    """
    if max_frames is not None and max_frames < 1:
        raise InputError(f"the frame limit must be 1 or more; got {max_frames}")
    if out is None and not show:
        raise InputError("give --out for the results, or --show for a window, or both")
    sources = find_sources(inputs)
    summary = Summary(None if out is None else Path(out, "gaze.csv"))
    copies = name_copies(sources, Path(out)) if draw and out is not None else {}
    for file in () if overwrite else (summary.table, *copies.values()):
        if file and os.path.exists(file):
            raise InputError(f"{file} exists already. Choose another --out, or pass --overwrite.")
    predictor = checkpoint if isinstance(checkpoint, Predictor) else Predictor(checkpoint, model=model)
    live, boxes = any(source.kind == "camera" for source in sources), not predictor.cropped

    def prepare(frame: Frame) -> Frame:
        if not frame.problem and (copies or (show and frame.source.kind != "photo")):
            with noting_problems(summary):
                image = with_arrows(frame, boxes)
                if frame.source.kind == "photo":
                    save_photo(image, copies[frame.source])
        return frame

    with ExitStack() as stack:
        preview = stack.enter_context(closing(Preview())) if show else None
        if out is not None:
            Path(out).mkdir(parents=True, exist_ok=True)
        stack.enter_context(suppress(WindowClosedError, *[KeyboardInterrupt] * live))
        answered = stack.enter_context(closing(predictor.run(sources, max_frames)))
        # A camera's frames would grow old in a queue.
        frames = (prepare(f) for f in answered) if live else stage(prepare, answered, predictor.batch_size)
        stack.enter_context(closing(frames))
        frames = stack.enter_context(closing(with_progress(frames, sources)))
        record(shown(frames, preview, boxes) if preview else frames, copies, summary, max_frames)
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


def with_arrows(frame: Frame, boxes: bool) -> np.ndarray:
    """A video's frame gets them in place, and a photo on a fresh decoding."""
    image = frame.image
    for face in frame.faces:
        eyes = face.smooth_eye_centres
        draw_gaze(
            image,
            np.radians([face.smooth_yaw_deg, face.smooth_pitch_deg]),
            face.smooth_box if boxes else None,
            origin=np.mean(eyes, axis=0) if eyes else None,
            label=str(face.track) if boxes and face.track is not None else "",
        )
    return image


def shown(frames: Iterator[Frame], preview: Preview, boxes: bool) -> Iterator[Frame]:
    """Passes the frames on until the window is closed."""
    for frame in frames:
        if not frame.problem:
            preview.show(frame, with_arrows(frame, boxes) if frame.source.kind == "photo" else frame.image)
        yield frame
        if preview.closed:
            raise WindowClosedError
    preview.wait()


def save_photo(image: np.ndarray, copy: Path) -> None:
    encoded, content = cv2.imencode(copy.suffix, cv2.cvtColor(image, cv2.COLOR_RGB2BGR, dst=image))
    if not encoded:
        raise InputError(f"could not write {copy}: the picture is too long for its format")
    try:
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(content.data)
    except OSError as error:
        raise InputError(f"could not write {copy}: {error.strerror}") from None


@contextmanager
def noting_problems(summary: Summary) -> Iterator[None]:
    """For the work on one copy, whose failure costs neither its rows nor the other files."""
    try:
        yield
    except InputError as error:
        summary.problems.append(str(error))


def with_progress(frames: Iterator[Frame], sources: list[Source]) -> Generator[Frame, None, None]:
    """Counts inputs; a video counts by the share of its time that is done."""
    places = {source: place for place, source in enumerate(sources)}
    with progress_bar() as bar:
        task = bar.add_task("Inputs", total=len(sources))
        for frame in frames:
            share = min((frame.time_s or 0) / frame.length_s, 1) if frame.length_s else 0
            label = f"Frame {frame.index:,}" if frame.index else "Inputs"
            bar.update(task, completed=places[frame.source] + share, description=label)
            yield frame


def record(frames: Iterator[Frame], copies: dict[Source, Path], summary: Summary, limit: int | None) -> None:
    good = without_problems(frames, summary)
    # The table is opened only now, so that a run that could read nothing leaves nothing.
    if (first := next(good, None)) is None:
        return
    with open(
        summary.table or os.devnull, "w", newline="", encoding="utf-8", errors="backslashreplace"
    ) as file:
        table = csv.writer(file)
        table.writerow(COLUMNS)
        for source, group in groupby(chain([first], good), lambda frame: frame.source):
            with ExitStack() as stack:
                if source.kind != "photo" and source in copies:
                    group = stack.enter_context(
                        closing(through_video_copy(group, copies[source], summary, limit))
                    )
                for frame in group:
                    table.writerows(rows_of(frame))
                    file.flush()
                    summary.frames += 1
                    summary.faces += len(frame.faces)
                    summary.frames_without_faces += not frame.faces


def through_video_copy(
    frames: Iterator[Frame], path: Path, summary: Summary, limit: int | None
) -> Generator[Frame, None, None]:
    """Passes every frame on, and writes it to `path` for as long as that works."""
    from gazeops.predict.video_copy import VideoCopy

    copy, failed, whole = None, False, False
    try:
        for frame in frames:
            try:
                if not failed:
                    sound_from = frame.source.name if frame.source.kind == "video" else None
                    copy = copy or VideoCopy(path, frame.image, frame.fps, sound_from)
                    copy.write(frame.image, frame.time_s or 0, frame.duration_s)
            except InputError as error:
                summary.problems.append(str(error))
                failed = True
            yield frame
        whole = frame.index + 1 != limit
    finally:
        if copy:
            with suppress(InputError) if failed else noting_problems(summary):
                copy.close(whole)


def without_problems(frames: Iterator[Frame], summary: Summary) -> Iterator[Frame]:
    """A cause that holds for many frames of a video is listed once."""
    listed = set()
    for frame in frames:
        if not frame.problem:
            yield frame
        elif (kind := (frame.source, frame.pixels is None)) not in listed:
            listed.add(kind)
            summary.problems.append(frame.problem)


def rows_of(frame: Frame) -> Iterator[list[object]]:
    for number, face in enumerate(frame.faces):
        raw = *face.box, face.yaw_deg, face.pitch_deg, face.confidence, frame.time_s
        smooth = face.track, face.smooth_yaw_deg, face.smooth_pitch_deg, *face.smooth_box
        eyes = chain(*face.eye_centres) if face.eye_centres else [None] * 4
        measures = ["" if value is None else round(value, 3) for value in (*raw, *smooth, *eyes)]
        yield [as_text(frame.source.name), frame.index, number, *measures]
