"""Crops decoded once into memory-mapped files.

A cache is a folder named `<slot>-<state>`. The slot says which data set and crops it is for; the state is a
digest of all that decides their pixels, so a row never changes once it is written. `done` has one byte for
each row, set only after the row is on disk: an interrupted build goes on where it stopped, and an evaluation
decodes only its own split.
"""

import errno
import hashlib
import math
import mmap
import os
import re
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from gazeops.cache import cache_folder
from gazeops.errors import InputError
from gazeops.models.preprocess import EYE_SIZE
from gazeops.models.workers import cores, progress_bar
from gazeops.train.data.dataset import Dataset, Source

VERSION = 3  # raise it when a reader or the cutting gives other pixels
KEEP_SECONDS = 30 * 24 * 3600
ROWS_PER_COMMIT = 1024
FOLDER_NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]{16}")

type Shapes = dict[str, tuple[int, ...]]  # of one row, by file
type MakeRow = Callable[[int], list[np.ndarray]]  # one uint8 array for each file


def cache_root() -> Path:
    return cache_folder() / "crops"


class RowFile:
    """A read-only mapped array that keeps none of its pages in this process, however many rows are read."""

    def __init__(self, file: Path | int, shape: tuple[int, ...]) -> None:
        with open(file, "rb", closefd=isinstance(file, Path)) as stream:
            self.map = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        self.map.madvise(mmap.MADV_RANDOM)
        self.rows = np.frombuffer(self.map, np.uint8).reshape(-1, *shape)

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        stride = self.rows.strides[0]
        # On a cold disk this asks for all the rows at once, in place of one page at a time.
        for start in (rows * stride).tolist():
            self.map.madvise(
                mmap.MADV_WILLNEED, start - start % mmap.PAGESIZE, stride + start % mmap.PAGESIZE
            )
        np.take(self.rows, rows, axis=0, out=out, mode="clip")
        self.map.madvise(mmap.MADV_DONTNEED)


def open_cache(data: Dataset, size: int, eyes: bool, rows: np.ndarray) -> list[RowFile]:
    """The faces, then the eyes if asked for, with at least `rows` decoded."""
    shapes: Shapes = {"faces": (size, size, 3)}
    if eyes:
        shapes["eyes"] = (2, EYE_SIZE, EYE_SIZE)

    def decode(row: int) -> list[np.ndarray]:
        return [crop for crop in data.cut(row, size, eyes) if crop is not None]

    return open_rows(data, shapes, rows, decode, "Decoding images")


def open_rows(data: Dataset, shapes: Shapes, rows: np.ndarray, make: MakeRow, title: str) -> list[RowFile]:
    """One cached file for each shape, with at least `rows` made."""
    origin = str(data.path.resolve()) if data.path else ""
    slot = hashlib.sha256(repr((origin or len(data), shapes)).encode()).hexdigest()[:16]
    folder = cache_root() / f"{slot}-{state_of(data.source, 'eyes' in shapes)}"

    def build() -> list[RowFile]:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds people's faces
        with lock_of(folder), ExitStack() as stack:
            remove_stale(keep=folder)
            folder.mkdir(exist_ok=True)
            (folder / "origin").write_bytes(os.fsencode(origin))
            os.utime(folder)
            # From here on only descriptors are used, so that deleting the cache does not disturb the work.
            files = {}
            for name in (*shapes, "done"):
                files[name] = os.open(folder / name, os.O_RDWR | os.O_CREAT, 0o666)
                stack.callback(os.close, files[name])
            fill(files, shapes, len(data), rows, make, title)
            return [RowFile(files[name], shape) for name, shape in shapes.items()]

    try:
        with suppress(FileNotFoundError):  # deleted before its files were open
            return build()
        return build()
    except OSError as error:
        raise InputError(
            f"cannot write the crop cache in {folder.parent}: {error.strerror}. "
            "Set GAZEOPS_CACHE to a folder with room."
        ) from None


def lock_of(folder: Path) -> FileLock:
    # Lock files can never be removed safely, so there is a fixed set of 256.
    return FileLock(folder.parent / "locks" / folder.name[:2], is_singleton=True)


def state_of(source: Source, eyes: bool) -> str:
    digest = hashlib.sha256(f"{VERSION} {type(source).__name__}".encode())
    for value in vars(source).values():
        digest.update(value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode())
    for file in source.files(eyes):
        # A missing file is reported, with its line, if its row is wanted.
        with suppress(OSError):
            stat = os.stat(file)
            # ctime also moves when a copy keeps the old file's size and mtime.
            digest.update(b"%d %d %d" % (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
        digest.update(b";")
    return digest.hexdigest()[:16]


def remove_stale(keep: Path) -> None:
    """Removes caches that `keep` replaces, whose data is gone, or that nothing has opened for a month.

    A run that still reads one is not disturbed: its mapping outlives the file's name.
    """
    for folder in keep.parent.iterdir():
        if folder == keep or not FOLDER_NAME.fullmatch(folder.name):
            continue
        with suppress(Timeout, FileNotFoundError), lock_of(folder).acquire(blocking=False):
            origin = folder / "origin"
            if (
                folder.name[:16] == keep.name[:16]
                or time.time() - folder.stat().st_mtime > KEEP_SECONDS
                or not origin.exists()
                or not os.path.exists(origin.read_bytes() or "/")
            ):
                (folder / "done").unlink(missing_ok=True)  # first, in case the removal is cut short
                shutil.rmtree(folder, ignore_errors=True)


def fill(
    files: dict[str, int], shapes: Shapes, count: int, rows: np.ndarray, make: MakeRow, title: str
) -> None:
    """Makes those of `rows` that the open files lack."""
    strides = {name: math.prod(shape) for name, shape in shapes.items()} | {"done": 1}
    if any(os.fstat(files[name]).st_size != stride * count for name, stride in strides.items()):
        os.ftruncate(files["done"], 0)
        for name, stride in strides.items():
            os.ftruncate(files[name], stride * count)
    done = np.frombuffer(os.pread(files["done"], count, 0), np.bool_).copy()
    missing = np.unique(rows[~done[rows]])
    if not len(missing):
        return
    disk = os.fstatvfs(files["done"])
    needed, free = len(missing) * sum(strides.values()), disk.f_bavail * disk.f_frsize
    if needed > free:
        raise OSError(errno.ENOSPC, f"it needs {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free")

    # Written with pwrite, not through a mapping: a full disk is then an error and not a SIGBUS.
    def write(name: str, array: np.ndarray, row: int) -> None:
        if os.pwrite(files[name], array.tobytes(), row * strides[name]) != array.nbytes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def store(row: int) -> None:
        for name, array in zip(shapes, make(row), strict=True):
            write(name, array, row)

    with ExitStack() as stack:
        progress = stack.enter_context(progress_bar())
        task = progress.add_task(title, total=len(missing))
        pool = ThreadPoolExecutor(cores())
        stack.callback(pool.shutdown, cancel_futures=True)
        for start in range(0, len(missing), ROWS_PER_COMMIT):
            chunk = missing[start : start + ROWS_PER_COMMIT].tolist()
            for _ in pool.map(store, chunk):
                progress.advance(task)
            for name in shapes:
                os.fsync(files[name])
            done[chunk] = True
            write("done", done[chunk[0] : chunk[-1] + 1], chunk[0])
