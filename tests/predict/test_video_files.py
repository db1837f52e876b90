"""Videos are read as a player shows them, and called damaged only if they are."""

import io
import struct
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest

from gazeops.errors import InputError
from gazeops.predict.video import read_video
from tests.predict.clips import beep, difference, pictures, write_clip

IMAGES = pictures(40)
FASTSTART = {"container_options": {"movflags": "faststart"}}
X265 = {"preset": "ultrafast", "x265-params": "log-level=none:pools=none"}
KINDS = {
    "h264.mp4": FASTSTART,
    "fragments.mp4": {"container_options": {"movflags": "frag_keyframe+empty_moov+delay_moov"}},
    "hevc.mov": {"codec": "libx265", "options": X265} | FASTSTART,
    "h264.mkv": {},
    "vp9.webm": {"codec": "libvpx-vp9", "options": {"deadline": "realtime", "cpu-used": "8"}},
    "h264.flv": {},
    "h264.avi": {},
    "mjpeg.avi": {"codec": "mjpeg"},
    "mpeg4.avi": {"codec": "mpeg4", "options": {"bf": "2"}},
    "h264.ts": {},
    "mpeg2.mpg": {"codec": "mpeg2video"},
}


class Pipe(io.BytesIO):
    def seekable(self):
        return False


def assert_shows(path, images, times=None, within=6):
    shown = list(read_video(path))
    assert [picture.pixels.shape for picture in shown] == [image.shape for image in images]
    assert (
        max(difference(picture.pixels, image) for picture, image in zip(shown, images, strict=True)) < within
    )
    if times is not None:
        np.testing.assert_allclose([picture.time_s for picture in shown], times, atol=1e-3)


@pytest.mark.parametrize("name", KINDS)
def test_a_whole_file_is_read_and_a_damaged_one_named(tmp_path, name):
    path = write_clip(tmp_path / name, IMAGES, **KINDS[name])
    assert_shows(path, IMAGES, np.arange(40) / 25, within=8)
    whole = path.read_bytes()
    half, most = len(whole) // 2, len(whole) * 4 // 5
    damaged = [whole[:half] + bytes(4096) + whole[half + 4096 :], whole[:half] + bytes(len(whole) - half)]
    if path.suffix not in (".ts", ".mpg"):  # a broadcast may end anywhere
        damaged += [whole[:half], whole[:most]]
    for content in damaged:
        path.write_bytes(content)
        shown = []
        with pytest.raises(InputError, match=f"{name} is damaged"):
            shown.extend(read_video(path))
        assert len(shown) >= 10
        assert len(list(read_video(path, max_frames=3))) == 3


@pytest.mark.parametrize("name", ["h264.mp4", "h264.mkv", "vp9.webm", "mjpeg.avi"])
def test_a_file_cut_between_two_frames_is_named(tmp_path, name):
    path = write_clip(tmp_path / name, IMAGES, **KINDS[name])
    with av.open(path) as clip:
        last = [packet for packet in clip.demux() if packet.size][29]
    path.write_bytes(path.read_bytes()[: last.pos + last.size + 4 * (path.suffix in (".mkv", ".webm"))])
    with pytest.raises(InputError, match="cut short"):
        list(read_video(path))


@pytest.mark.parametrize(("name", "codec"), [("a.gif", "gif"), ("a.y4m", "rawvideo"), ("a.wmv", "wmv2")])
def test_other_formats_cut_short(tmp_path, name, codec):
    path = write_clip(tmp_path / name, IMAGES, codec)
    assert len(list(read_video(path))) == 40
    whole = path.read_bytes()
    cut = whole[: len(whole) * 5 // 7]
    for content in [cut] if codec == "gif" else [cut, cut.ljust(len(whole), b"\0")]:
        path.write_bytes(content)
        with pytest.raises(InputError, match="is damaged"):
            list(read_video(path))


def test_an_edit_list_hides_frames_at_both_ends(tmp_path):
    path = write_clip(tmp_path / "a.mp4", IMAGES, options={"bf": "0"})
    content = bytearray(path.read_bytes())
    per_second, movie = (
        struct.unpack_from(">I", content, content.rindex(box) + 16)[0] for box in (b"mdhd", b"mvhd")
    )
    struct.pack_into(">Ii", content, content.rindex(b"elst") + 12, movie * 12 // 25, per_second * 13 // 25)
    path.write_bytes(content)
    assert_shows(path, IMAGES[13:25], np.arange(12) / 25)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.flv", "a.ts"])
def test_uneven_times_and_a_longer_sound_are_no_damage(tmp_path, name):
    times = [0, 0.01, 0.05, 0.3, 0.31, 1.5, 1.54, 1.6]
    shown = list(read_video(write_clip(tmp_path / name, IMAGES[:8], times=times, sound=beep(3, 1))))
    assert shown[0].time_s < 0.03  # the sound's encoder starts a little earlier
    np.testing.assert_allclose([picture.time_s - shown[0].time_s for picture in shown], times, atol=1e-3)


@pytest.mark.parametrize("kind", ["matroska", "flv", "avi"])
def test_a_file_that_states_no_length_is_no_damage(tmp_path, kind):
    pipe = write_clip(Pipe(), IMAGES, sound=beep(1.6, 1), sound_codec="mp3", format=kind)
    (tmp_path / "a").write_bytes(pipe.getvalue())
    assert_shows(tmp_path / "a", IMAGES)


def test_a_broadcast_may_start_anywhere_and_change_its_size_and_clock(tmp_path):
    larger = pictures(10, 128, 48)
    first, second = (write_clip(Pipe(), part, format="mpegts").getvalue() for part in (IMAGES, larger))
    (tmp_path / "a.ts").write_bytes(first + second)
    assert_shows(tmp_path / "a.ts", IMAGES + larger, np.arange(50) / 25)
    (tmp_path / "a.ts").write_bytes(first[188 * 20 :])
    count = len(list(read_video(tmp_path / "a.ts")))
    assert 20 <= count < 40
    assert_shows(tmp_path / "a.ts", IMAGES[-count:])


def test_a_bare_stream_gets_times_from_its_rate(tmp_path):
    assert_shows(write_clip(tmp_path / "a.h264", IMAGES[:9], rate=50), IMAGES[:9], np.arange(9) / 50)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("quarters", range(4))
def test_turned_and_mirrored(tmp_path, quarters, mirrored):
    path = write_clip(
        tmp_path / "a.mp4",
        IMAGES[:2],
        prepare=lambda video: video.set_display_rotation(90 * quarters, mirrored),
    )
    assert_shows(path, [np.rot90(image, quarters)[:, :: -1 if mirrored else 1] for image in IMAGES[:2]])


def test_wide_pixels_are_made_square_before_the_turn(tmp_path):
    def prepare(video):
        video.codec_context.sample_aspect_ratio = Fraction(4, 3)
        video.set_display_rotation(90)

    path = write_clip(tmp_path / "a.mp4", IMAGES[:2], prepare=prepare)
    assert_shows(path, [np.rot90(cv2.resize(image, (128, 64))) for image in IMAGES[:2]])


@pytest.mark.parametrize("codec", ["libx264", "mpeg2video"])
def test_interlaced_frames_have_no_combs(tmp_path, codec):
    woven = np.full((6, 64, 96, 3), 40, np.uint8)
    for moment in range(12):  # a bar that moves between the two halves of each frame
        woven[moment // 2, moment % 2 :: 2, 7 * moment : 7 * moment + 14] = 220
    path = write_clip(tmp_path / "a.mkv", woven, codec, options={"flags": "+ildct+ilme"})
    shown = list(read_video(path))
    np.testing.assert_allclose([picture.time_s for picture in shown], np.arange(6) / 25)
    for picture in shown:
        assert picture.pixels.max() > 200
        assert (
            difference(picture.pixels[::2], picture.pixels[1::2])
            < 5
            < difference(woven[0, ::2], woven[0, 1::2])
        )


@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize(("matrix", "number"), [("itu601", 6), ("itu709", 1)])
@pytest.mark.parametrize("pixels", ["yuv420p", "yuv420p10le"])
def test_colours_follow_the_files_tags(tmp_path, pixels, matrix, number, full_range):
    def prepare(video):
        encoder = video.codec_context
        encoder.pix_fmt, encoder.colorspace, encoder.color_range = pixels, number, 1 + full_range

    images = [
        np.full((32, 32, 3), colour, np.uint8) for colour in ((220, 30, 30), (20, 20, 20), (40, 230, 90))
    ]
    convert = {"dst_colorspace": matrix, "dst_color_range": 1 + full_range}
    assert_shows(write_clip(tmp_path / "a.mkv", images, prepare=prepare, convert=convert), images, within=2.5)


def test_hdr_is_brought_to_an_ordinary_screen(tmp_path):
    def prepare(video):
        encoder = video.codec_context
        encoder.pix_fmt = "yuv420p10le"
        encoder.colorspace, encoder.color_trc, encoder.color_primaries = 9, 18, 9

    # HLG puts the white of paper, 203 nits, at 75% of its range, and mid grey, 26 nits, at 38%.
    images = [np.full((32, 32, 3), level, np.uint8) for level in (191, 97)]
    path = write_clip(tmp_path / "a.mkv", images, prepare=prepare, convert={"dst_colorspace": "bt2020"})
    white, grey = (picture.pixels.mean() for picture in read_video(path))
    assert white > 235
    assert grey == pytest.approx(255 * (26 / 203) ** (1 / 2.4), abs=4)


@pytest.mark.parametrize("name", ["concat:a.mp4", "a%d.mp4", "pipe:0", "-", "caf\udce9.mp4", "a?b#c|d.mp4"])
def test_a_name_is_only_a_name(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    write_clip(tmp_path / "a.mp4", IMAGES[:2])
    write_clip(tmp_path / "b.mp4", IMAGES[5:8]).rename(name)
    assert_shows(name, IMAGES[5:8])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.mp4", "ffconcat version 1.0\nfile other.ts\n"),
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nother.ts\n#EXT-X-ENDLIST\n"),
        ("notes.txt", "FFmpeg can show text as a film.\n" * 300),
    ],
)
def test_a_playlist_opens_no_other_file(tmp_path, name, text):
    write_clip(tmp_path / "other.ts", IMAGES[:5])
    (tmp_path / name).write_text(text)
    with av.open(tmp_path / name) as unguarded:
        assert next(unguarded.decode(video=0))
    with pytest.raises(InputError, match="neither a photo nor a video"):
        next(read_video(tmp_path / name))


def test_frames_past_the_limit_and_files_of_sound_alone(tmp_path):
    path = tmp_path / "a.y4m"
    path.write_bytes(b"YUV4MPEG2 W10000 H8000 F25:1 Ip A1:1 C420\nFRAME\n")
    with pytest.raises(InputError, match="70 million"):
        next(read_video(path))
    path.write_bytes(b"YUV4MPEG2 W2000 H2000 F25:1 Ip A50:1 Cmono\nFRAME\n" + bytes(2000 * 2000))
    with pytest.raises(InputError, match="100,000×2,000 pixels; the limit is 70 million"):
        next(read_video(path))
    with av.open(tmp_path / "a.mp4", "w") as song:
        frame = av.AudioFrame.from_ndarray(beep(0.2, 0)[None], "fltp", "mono")
        frame.sample_rate = 44_100
        song.mux(song.add_stream("aac").encode(frame))
    with pytest.raises(InputError, match="holds no video"):
        next(read_video(tmp_path / "a.mp4"))


def test_a_title_that_is_not_utf8_does_no_harm(tmp_path):
    path = write_clip(
        tmp_path / "a.mkv", IMAGES[:3], prepare=lambda video: video.metadata.update(title="cafe")
    )
    assert path.read_bytes().count(b"cafe") == 1
    path.write_bytes(path.read_bytes().replace(b"cafe", "café".encode("latin-1")))
    assert_shows(path, IMAGES[:3])
