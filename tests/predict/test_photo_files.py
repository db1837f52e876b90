"""The photo reader that training and `predict` share."""

import io
import re
import struct
import zlib

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageOps

from gazeops.errors import InputError
from gazeops.models.photos import photo_size, read_image

pillow_heif.register_heif_opener()

PICTURE = cv2.resize(np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8), (256, 192))
END = b"\xff\xd9"


def encoded(kind, mode="RGB", picture=PICTURE, **options):
    stream = io.BytesIO()
    Image.fromarray(picture).convert(mode).save(stream, kind, **options)
    return stream.getvalue()


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def orientation_tag(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "photo.x").write_bytes(content)
        return read_image(tmp_path / "photo.x")

    return read


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF"])
def test_every_orientation_comes_upright(read, tmp_path, kind):
    stored = cv2.resize(PICTURE[:32, :32], (96, 64))
    for orientation in range(1, 9):
        expected = Image.fromarray(stored)
        expected.info["exif"] = tag = orientation_tag(orientation).tobytes()
        expected = ImageOps.exif_transpose(expected)
        image = read(encoded(kind, picture=stored, exif=tag))
        assert photo_size(tmp_path / "photo.x") == image.shape[1::-1] == expected.size
        assert np.abs(image - np.asarray(expected, int)).mean() < 5


def test_a_pngs_tag_may_follow_its_pixels_and_a_broken_tag_is_ignored(read):
    content = encoded("PNG")
    late = content[:-12] + chunk(b"eXIf", orientation_tag(8).tobytes()[6:]) + content[-12:]
    np.testing.assert_array_equal(read(late), np.rot90(PICTURE))
    np.testing.assert_array_equal(read(encoded("JPEG", exif=b"Exif\0\0nonsense")), read(encoded("JPEG")))


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        *(("JPEG", mode, {}) for mode in ("RGB", "L", "CMYK")),
        ("JPEG", "RGB", {"progressive": True}),
        ("JPEG", "RGB", {"subsampling": 1, "restart_marker_rows": 1}),
        *(("PNG", mode, {}) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")),
        *(("TIFF", mode, {"compression": "tiff_lzw"}) for mode in ("RGB", "RGBA", "L")),
        ("TIFF", "RGB", {"compression": "tiff_adobe_deflate"}),
        *((kind, "RGB", {}) for kind in ("BMP", "PPM", "GIF", "WEBP", "JPEG2000")),
    ],
)
def test_the_pixels_are_opencvs(read, kind, mode, options):
    content = encoded(kind, mode, PICTURE[:99, :77], **options)
    image = read(content)
    np.testing.assert_array_equal(image, cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR_RGB))
    assert image.flags.writeable


@pytest.mark.parametrize("suffix", [".png", ".tif", ".pnm"])
@pytest.mark.parametrize("channels", [1, 3])
def test_16_bits_are_scaled_to_8(read, suffix, channels):
    grey = PICTURE[..., :1].repeat(3, axis=2)
    content = cv2.imencode(suffix, grey[..., :channels].astype(np.uint16) * 257)[1].tobytes()
    np.testing.assert_array_equal(read(content), grey)


def test_a_rare_sampling_of_colours_is_read(read):
    content = bytearray(encoded("JPEG", picture=np.full((16, 48, 3), 128, np.uint8)))
    # The first component's 2×2 blocks become 3×1. Flat grey is the same in any layout.
    content[content.index(b"\xff\xc0") + 11] = 0x31
    assert read(content).shape == (16, 48, 3)


def with_quirk(content, quirk):
    scan = content.index(b"\xff\xda")
    match quirk:
        case "none":
            return content
        case "bytes between segments":
            return content[:scan] + b"\0\1\2" * 20 + content[scan:]
        case "unknown JFIF version":
            return content.replace(b"JFIF\0\1", b"JFIF\0\2", 1)
        case "zeros for the scan's range":
            return content[: scan + 11] + bytes(3) + content[scan + 14 :]
        case "padding before the end":
            return content[:-2] + bytes(3000) + END
        case "spare bytes before the end":
            return content[:-2] + b"\x55" * 12 + END
        case "spare bytes before each restart":
            return content[:scan] + re.sub(rb"(?=\xff[\xd0-\xd7])", b"\x55" * 9, content[scan:])
        case "no end marker":
            return content[:-2]
        case "a second picture after the end":
            return content + content[:2000]


@pytest.mark.parametrize(
    "quirk",
    [
        "none",
        "bytes between segments",
        "unknown JFIF version",
        "zeros for the scan's range",
        "padding before the end",
        "spare bytes before the end",
        "spare bytes before each restart",
        "no end marker",
        "a second picture after the end",
    ],
)
def test_a_cameras_quirk_is_harmless_and_hides_no_damage(read, quirk):
    whole = encoded("JPEG", quality=95, restart_marker_rows=int("restart" in quirk))
    np.testing.assert_array_equal(read(with_quirk(whole, quirk)), read(whole))
    start, stop = len(whole) // 3, len(whole) // 2
    for damaged in (
        whole[:stop] + END,
        whole[:start] + whole[stop:],
        whole[:start] + bytes(stop - start) + whole[stop:],
        whole[:stop] + bytes(len(whole) - stop) + END,
    ):
        with pytest.raises(InputError, match=r"photo\.x is damaged"):
            read(with_quirk(damaged, quirk))


def test_a_progressive_jpeg_without_its_last_scans_is_refused(read):
    whole = encoded("JPEG", progressive=True)
    with pytest.raises(InputError, match="cut short"):
        read(whole[: whole.rindex(b"\xff\xc4")])


@pytest.mark.parametrize(
    "kind", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF", "JPEG2000", "PPM"]
)
def test_a_file_cut_short_is_named(read, kind):
    whole = encoded(kind)
    for length in (0, 12, 40, len(whole) // 2, len(whole) * 19 // 20):
        with pytest.raises(InputError, match=r"photo\.x is damaged"):
            read(whole[:length])


@pytest.mark.parametrize(
    ("kind", "options"),
    [("PNG", {}), ("AVIF", {}), ("HEIF", {}), ("GIF", {}), ("TIFF", {"compression": "tiff_adobe_deflate"})],
)
def test_a_zeroed_block_is_named(read, kind, options):
    content = bytearray(encoded(kind, **options))
    content[len(content) // 2 : len(content) // 2 + 1024] = bytes(1024)
    with pytest.raises(InputError, match=r"photo\.x is damaged"):
        read(content)


def test_the_limit_is_checked_on_the_header(read, tmp_path):
    def png(side):
        header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 1, 0, 0, 0, 0))
        return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b"") + chunk(b"IEND", b"")

    jpeg = bytearray(encoded("JPEG"))
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, 16_000, 16_000)
    for content in (png(16_000), jpeg, b"P5 16000 16000 255\n"):
        with pytest.raises(InputError, match="16,000×16,000 pixels; the limit is 250 million"):
            read(content)
    (tmp_path / "large.png").write_bytes(png(15_000))
    assert photo_size(tmp_path / "large.png") == (15_000, 15_000)
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, 12_240, 16_320)  # a phone's 200 megapixels
    (tmp_path / "large.jpg").write_bytes(jpeg)
    limit = Image.MAX_IMAGE_PIXELS
    assert photo_size(tmp_path / "large.jpg") == (16_320, 12_240)
    assert limit == Image.MAX_IMAGE_PIXELS < 100_000_000


def test_a_missing_file_is_not_called_damaged(tmp_path):
    with pytest.raises(InputError, match=r"cannot open the image .*a\.jpg: No such file"):
        read_image(tmp_path / "a.jpg")
