"""Photos, folders, videos and cameras as one stream of frames."""

import os
import re
import time
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import cv2
import numpy as np

from gazeops.errors import InputError
from gazeops.train.data.cutting import read_image

# Formats that OpenCV cannot decode, such as HEIC, are listed too: they get a message, not silence.
PHOTOS = {
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".tif",
    ".tiff",
    ".webp",
    ".avif",
    ".heic",
    ".pgm",
    ".ppm",
}
VIDEOS = {
    ".mp4",
    ".m4v",
    ".mov",
    ".avi",
    ".mkv",
    ".webm",
    ".mpg",
    ".mpeg",
    ".mts",
    ".ts",
    ".wmv",
    ".flv",
    ".gif",
}
COUNTED_VIDEOS = {".mp4", ".m4v", ".mov", ".avi"}  # the others only estimate their number of frames
COPY_MARK = ".gaze"
CAMERA = re.compile(r"(?:camera|webcam)(?::(\d{1,3}))?|(?:/dev/video)?(\d{1,3})")

Inputs = str | Path | int | Iterable[str | Path | int]


class Face(NamedTuple):
    box: tuple[int, int, int, int]  # x, y, width, height in the upright image
    yaw_deg: float
    pitch_deg: float
    confidence: float | None  # the detector's; None for a ready crop


class Source(NamedTuple):
    kind: Literal["photo", "video", "camera"]
    name: str  # the path, or "camera:N"
    short_name: Path  # within the folder that was given


@dataclass(eq=False)
class Frame:
    source: Source
    index: int = 0
    time_s: float | None = None
    fps: float = 0
    pixels: np.ndarray | None = field(default=None, repr=False)
    faces: list[Face] = field(default_factory=list)
    problem: str | None = None  # why there is no picture

    @property
    def image(self) -> np.ndarray:
        """The picture in RGB. A photo is decoded each time, so that queues of large ones take no memory."""
        return read_image(self.source.name) if self.pixels is None else self.pixels


def find_sources(inputs: Inputs) -> list[Source]:
    sources = []
    for given in [inputs] if isinstance(inputs, str | Path | int) else inputs:
        path = Path(str(given)).expanduser()
        if path.is_dir() and not isinstance(given, int):
            sources += in_folder(path)
        elif path.is_file() and not isinstance(given, int):
            sources.append(file_source(path, Path(path.name)))
        elif camera := CAMERA.fullmatch(str(given)):
            number = int(camera[1] or camera[2] or 0)
            sources.append(Source("camera", f"camera:{number}", Path(f"camera{number}")))
        else:
            raise InputError(f"there is no file or folder {given}")
    return list({source.name: source for source in sources}.values())


def file_source(path: Path, short_name: Path) -> Source:
    suffix = path.suffix.lower()
    is_photo = suffix in PHOTOS or (suffix not in VIDEOS and cv2.haveImageReader(native(path)))
    return Source("photo" if is_photo else "video", str(path), short_name)


def in_folder(folder: Path) -> list[Source]:
    """Photos and videos at any depth, 2.jpg before 10.jpg, without hidden files and our own copies."""
    names = [
        name
        for name in (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
        if name.suffix.lower() in PHOTOS | VIDEOS
        and not name.stem.endswith(COPY_MARK)
        and not any(part.startswith(".") for part in name.parts)
    ]
    if not names:
        raise InputError(f"{folder} holds no photos or videos")
    names.sort(key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(name)))
    return [file_source(folder / name, name) for name in names]


def native(path: str | Path) -> str:
    """A file's name for OpenCV. It is absolute, since FFmpeg takes `a:b.mp4` for a protocol."""
    name = os.path.abspath(path)
    if name != name.encode(errors="replace").decode():
        raise InputError(f"OpenCV cannot open {name!r}: rename it in UTF-8")
    return name


def frame_count(video: str | Path) -> int:
    """What the file's header says; 0 if it does not."""
    try:
        capture = cv2.VideoCapture(native(video), cv2.CAP_FFMPEG)
    except InputError:  # reported when its frames are read
        return 0
    count = capture.get(cv2.CAP_PROP_FRAME_COUNT)
    capture.release()
    return max(0, int(count))


def frames_of(sources: list[Source], max_frames: int | None) -> Generator[Frame, None, None]:
    for source in sources:
        if source.kind == "photo":
            yield Frame(source)
            continue
        try:
            yield from film(source, max_frames)
        except InputError as error:
            yield Frame(source, problem=str(error))


def film(source: Source, max_frames: int | None) -> Iterator[Frame]:
    live = source.kind == "camera"
    if live:
        capture = cv2.VideoCapture(int(source.name.removeprefix("camera:")))
    else:
        capture = cv2.VideoCapture(native(source.name), cv2.CAP_FFMPEG)
        capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)  # phones store upright video on its side
    try:
        fps, promised = capture.get(cv2.CAP_PROP_FPS), capture.get(cv2.CAP_PROP_FRAME_COUNT)
        index, began = 0, time.monotonic()
        while index != max_frames and (image := capture.read()[1]) is not None:
            seconds = time.monotonic() - began if live else capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
            rgb = cv2.cvtColor(image, cv2.COLOR_BGR2RGB, dst=image)
            yield Frame(source, index, seconds, fps if 0 < fps < 1000 else 30, rgb)
            index += 1
    finally:
        capture.release()
    if not index:
        cause = (
            "is absent or in use" if live else "is damaged, or neither a photo nor a video that OpenCV reads"
        )
        raise InputError(f"{source.name} {cause}")
    if index != max_frames and Path(source.name).suffix.lower() in COUNTED_VIDEOS and index < 0.9 * promised:
        raise InputError(f"{source.name} is damaged: it ends after {index:,} of its {promised:,.0f} frames")
