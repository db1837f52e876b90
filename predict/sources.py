"""Photos, folders, videos and cameras as one stream of frames."""

import os
import re
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple, TypeGuard

import numpy as np

from gazeops.errors import InputError
from gazeops.models.photos import is_photo, read_image
from gazeops.predict.camera import newest_pictures
from gazeops.predict.faces import Face

PHOTOS = re.compile(r"\.(jpe?g|jpe|jfif|png|bmp|tiff?|webp|avif|hei[cf]|hif|jp2|p[bgpn]m)", re.IGNORECASE)
VIDEOS = re.compile(
    r"\.(mp4|m4v|mov|3gp|avi|mkv|webm|mpe?g|m2?ts|ts|vob|wmv|asf|flv|ogv|mxf|dv|y4m|gif)", re.IGNORECASE
)
COPY_MARK = ".gaze"
CAMERA = re.compile(r"(?:camera|webcam)(?::(\d{1,3}))?|/dev/video(\d{1,3})")

type Inputs = str | Path | int | Iterable[str | Path | int]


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
    duration_s: float = 0  # for which a player shows it
    length_s: float | None = None  # of the whole video, where its header says

    @property
    def image(self) -> np.ndarray:
        """The picture in RGB. A photo is decoded each time, so that queues of large ones take no memory."""
        return read_image(self.source.name) if self.pixels is None else self.pixels


@contextmanager
def noting_problem(frame: Frame) -> Iterator[None]:
    """For the work on one frame, whose failure does not stop the others."""
    try:
        yield
    except InputError as error:
        frame.problem = f"{frame.source.name}: {error}"


def is_name(given: object) -> TypeGuard[str | Path | int]:
    return isinstance(given, str | os.PathLike | int)


def find_sources(inputs: Inputs) -> list[Source]:
    sources = []
    for given in [inputs] if isinstance(inputs, str | os.PathLike | int) else inputs:
        if not is_name(given):
            raise InputError(
                f"an input must be a path or a camera; got {type(given).__name__}. "
                "Pictures in memory go to Predictor.stream, with no paths among them."
            )
        name = f"camera:{given}" if isinstance(given, int) else str(given)
        path = Path(name if os.path.lexists(name) else os.path.expanduser(name))
        if name and path.is_dir():
            sources += in_folder(path)
        elif path.is_file():
            sources.append(file_source(path, Path(path.name)))
        elif camera := CAMERA.fullmatch(name):
            number = int(camera[1] or camera[2] or 0)
            sources.append(Source("camera", f"camera:{number}", Path(f"camera{number}")))
        else:
            # A mistyped folder, such as 12, must not start a recording.
            hint = f"; for a camera, write camera:{name}" if name.isdecimal() else ""
            raise InputError(f"there is no file or folder {name!r}{hint}")
    return list({source.name: source for source in sources}.values())


def file_source(path: Path, short_name: Path) -> Source:
    photo = PHOTOS.fullmatch(path.suffix) or (not VIDEOS.fullmatch(path.suffix) and is_photo(path))
    return Source("photo" if photo else "video", str(path), short_name)


def in_folder(folder: Path) -> list[Source]:
    """Photos and videos at any depth, 2.jpg before 10.jpg, without hidden files and our own copies."""
    names = [
        path.relative_to(folder)
        for path in files_in(folder, set())
        if (PHOTOS.fullmatch(path.suffix) or VIDEOS.fullmatch(path.suffix))
        and not path.stem.endswith(COPY_MARK)
    ]
    if not names:
        raise InputError(f"{folder} holds no photos or videos")
    names.sort(key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(name)))
    return [file_source(folder / name, name) for name in names]


def files_in(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """Unlike `rglob`, follows links to folders, keeps broken links, and fails on a folder it cannot list."""
    visited.add(folder.resolve())
    for path in sorted(folder.iterdir(), key=lambda path: (path.is_symlink(), path)):
        if path.name.startswith(".") or path.name == "__MACOSX":
            continue
        if path.is_dir():
            # A link to a folder above would bring in files from outside.
            if path.resolve() not in visited and path.resolve() not in folder.resolve().parents:
                yield from files_in(path, visited)
        elif path.is_file() or not path.exists():
            yield path


def frames_of(source: Source, max_frames: int | None) -> Generator[Frame, None, None]:
    """Of a video or a camera. If it fails, the last frame says why."""
    try:
        yield from (camera_frames if source.kind == "camera" else video_frames)(source, max_frames)
    except InputError as error:
        yield Frame(source, problem=str(error))


def video_frames(source: Source, max_frames: int | None) -> Iterator[Frame]:
    from gazeops.predict.video import read_video

    with closing(read_video(source.name, max_frames)) as pictures:
        for index, (pixels, time_s, duration_s, fps, length_s) in enumerate(pictures):
            yield Frame(source, index, time_s, fps, pixels, duration_s=duration_s, length_s=length_s)


def camera_frames(source: Source, max_frames: int | None) -> Iterator[Frame]:
    with closing(newest_pictures(int(source.name.removeprefix("camera:")))) as pictures:
        for index, (pixels, time_s, fps) in enumerate(islice(pictures, max_frames)):
            yield Frame(source, index, time_s, fps, pixels, duration_s=1 / fps)
