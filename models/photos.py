"""Reads a photo upright and whole, or says why not. Training and prediction both come through here.

Pillow reads each header. The pixels come from the library that best notices damage in that format.
"""

import io
import re
import struct
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image
from PIL.AvifImagePlugin import AvifImageFile
from PIL.BmpImagePlugin import BmpImageFile
from PIL.GifImagePlugin import GifImageFile
from PIL.ImageFile import ImageFile
from PIL.Jpeg2KImagePlugin import Jpeg2KImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.PpmImagePlugin import PpmImageFile
from PIL.TiffImagePlugin import TiffImageFile
from PIL.WebPImagePlugin import WebPImageFile

from gazeops.errors import InputError
from gazeops.models import jpeg

MAX_PIXELS = 250_000_000  # the largest phone cameras have 200 million
ZEROED_SECTOR = bytes(512)  # how a lost part of a disk, or of a download, reads
FORMAT_NAMES = "JPEG, PNG, WebP, AVIF, HEIC, TIFF, BMP, GIF, JPEG 2000 or PPM"
# What Pillow and its plugins raise for a file that makes no sense.
MALFORMED = (OSError, SyntaxError, ValueError, EOFError, RuntimeError, TypeError, struct.error, zlib.error)


class Turn(NamedTuple):
    """What makes a picture upright, in this order."""

    transpose: bool = False
    flip_x: bool = False
    flip_y: bool = False

    def __call__(self, image: np.ndarray) -> np.ndarray:
        if self.transpose:
            image = cv2.transpose(image)
        if self.flip_x or self.flip_y:
            image = cv2.flip(image, -1 if self.flip_x and self.flip_y else int(self.flip_x))
        return image


EXIF_TURNS = {
    2: Turn(flip_x=True),
    3: Turn(flip_x=True, flip_y=True),
    4: Turn(flip_y=True),
    5: Turn(transpose=True),
    6: Turn(transpose=True, flip_x=True),
    7: Turn(transpose=True, flip_x=True, flip_y=True),
    8: Turn(transpose=True, flip_y=True),
}


def _heic_file(file: BinaryIO) -> ImageFile:
    from pillow_heif import HeifImageFile

    return HeifImageFile(file)


# By a file's first bytes. `Image.open` would choose too, but it stops at 179 million pixels.
HEADER_READERS: dict[bytes, Callable[[BinaryIO], ImageFile]] = {
    rb"\xff\xd8\xff": JpegImageFile,
    rb"\x89PNG": PngImageFile,
    rb"RIFF....WEBP": WebPImageFile,
    rb"....ftyp(....){0,8}?avi[fs]": AvifImageFile,
    rb"....ftyp(hei[cxms]|mif1)": _heic_file,
    rb"II[*+]\0|MM\0[*+]": TiffImageFile,
    rb"BM": BmpImageFile,
    rb"GIF8": GifImageFile,
    rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51": Jpeg2KImageFile,
    rb"P[1-6]\s": PpmImageFile,
}


def read_image(path: str | Path) -> np.ndarray:
    """The picture as upright 8-bit RGB. Transparency is ignored; of several pictures, the first is read."""
    with _opened(path) as (header, content):
        if isinstance(header, JpegImageFile):
            image = _decode_jpeg(content, header)
        elif header.format in ("TIFF", "JPEG2000", "HEIF"):
            if isinstance(header, TiffImageFile) and "deflate" in header.info.get("compression", ""):
                _check_deflated_strips(content, header)
            if header.format == "HEIF" and ZEROED_SECTOR in content:
                _check_hevc_tiles(content)
            return _decode_upright(header)
        else:
            image = _decode_with_opencv(content)
        return _turn_of(header, content)(image)


def photo_size(path: str | Path) -> tuple[int, int]:
    """The upright width and height, without decoding."""
    with _opened(path) as (header, content):
        return (header.height, header.width) if _turn_of(header, content).transpose else header.size


def is_photo(path: str | Path) -> bool:
    """Whether the file starts as a photo does."""
    try:
        with open(path, "rb") as file:
            return _format_of(file) is not None
    except OSError:
        return False


def _format_of(file: BinaryIO) -> bytes | None:
    start = file.read(48)
    file.seek(0)
    return next((pattern for pattern in HEADER_READERS if re.match(pattern, start, re.DOTALL)), None)


_pillows_limit = threading.Lock()


def _read_header(reader: Callable[[BinaryIO], ImageFile], file: BinaryIO) -> ImageFile:
    """Pillow's own limit, which it applies to some headers, is below ours and is one for the process."""
    with _pillows_limit:
        before = Image.MAX_IMAGE_PIXELS
        # A JPEG's header allocates nothing, whatever size it claims.
        Image.MAX_IMAGE_PIXELS = None if reader is JpegImageFile else MAX_PIXELS
        try:
            return reader(file)
        finally:
            Image.MAX_IMAGE_PIXELS = before


@contextmanager
def _opened(path: str | Path) -> Iterator[tuple[ImageFile, bytes]]:
    """The header and bytes of a photo within the limit. Failures, in the block too, name the file."""
    try:
        with open(path, "rb") as file:
            if (pattern := _format_of(file)) is None:
                raise InputError(f"the image {path} is damaged, or is not {FORMAT_NAMES}")
            content = file.read()
            file.seek(0)
            header = _read_header(HEADER_READERS[pattern], file)
            if header.width * header.height > MAX_PIXELS:
                raise InputError(
                    f"the image {path} has {header.width:,}×{header.height:,} pixels; "
                    f"the limit is {MAX_PIXELS // 10**6} million"
                )
            yield header, content
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"the image {path} is too large. {error}") from None
    except MALFORMED as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"cannot open the image {path}: {error.strerror}") from None
        raise InputError(f"the image {path} is damaged: {str(error).strip()}") from None


def _turn_of(header: ImageFile, content: bytes) -> Turn:
    exif = _png_exif(content) if header.format == "PNG" else header.info.get("exif")
    if not exif:
        return Turn()
    tags = Image.Exif()
    try:
        tags.load(exif)
        return EXIF_TURNS.get(tags.get(ExifTags.Base.Orientation, 1), Turn())
    except MALFORMED:  # viewers ignore broken tags too
        return Turn()


def _png_exif(content: bytes) -> bytes | None:
    """The tags may follow the pixels, where Pillow finds them only by decoding those."""
    start = 8
    while start + 8 <= len(content):
        length, kind = struct.unpack_from(">I4s", content, start)
        if kind in (b"eXIf", b"IEND"):
            return content[start + 8 : start + 8 + length]
        start += length + 12
    return None


def _decode_jpeg(content: bytes, header: JpegImageFile) -> np.ndarray:
    import simplejpeg

    try:
        return simplejpeg.decode_jpeg(content, strict=True)
    except ValueError:
        if cause := jpeg.lost_data(content, header):
            raise ValueError(cause) from None
    return _decode_with_opencv(content + jpeg.END)


def _decode_with_opencv(content: bytes) -> np.ndarray:
    flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION
    try:
        image = cv2.imdecode(np.frombuffer(content, np.uint8), flags)
    except cv2.error as error:
        raise ValueError(error.err) from None
    if image is None:
        raise ValueError("its picture data is cut short or corrupt")
    return image


def _check_deflated_strips(content: bytes, header: TiffImageFile) -> None:
    """libtiff stops when it has enough pixels, before a strip's checksum."""
    tags, names = header.tag_v2, ExifTags.Base
    starts = tags.get(names.TileOffsets) or tags.get(names.StripOffsets, ())
    lengths = tags.get(names.TileByteCounts) or tags.get(names.StripByteCounts, ())
    room = 16 * (header.width + 1024) * (header.height + 1024)  # for any pixels, and tiles past the edge
    for start, length in zip(starts, lengths, strict=False):
        strip = zlib.decompressobj()
        room -= len(strip.decompress(content[start : start + length], max(room, 1)))
        if length and not strip.eof:
            raise ValueError("a strip of it is corrupt")


def _check_hevc_tiles(content: bytes) -> None:
    """libheif patches a tile that holds zeros, which whole HEVC data never does. Its tags may."""
    import av

    with suppress(av.FFmpegError), av.open(io.BytesIO(content), "r", "mov") as tiles:
        for packet in tiles.demux(tiles.streams.video):
            if ZEROED_SECTOR in bytes(packet):
                raise ValueError("a part of it is overwritten with zeros")


def _decode_upright(picture: ImageFile) -> np.ndarray:
    """For the formats that Pillow turns as it decodes."""
    picture.load()
    if picture.mode in ("I", "F"):
        raise ValueError("its 32-bit values have no fixed range; save it with 8 or 16 bits")
    if picture.mode.startswith("I;16"):  # `convert` would clip these to white
        return cv2.cvtColor((np.asarray(picture) >> 8).astype(np.uint8), cv2.COLOR_GRAY2RGB)
    return np.array(picture if picture.mode == "RGB" else picture.convert("RGB"))
