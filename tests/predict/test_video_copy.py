"""The copy of a video: what browsers play, with the input's times and sound."""

import struct
from fractions import Fraction

import av
import numpy as np
import pytest

from gazeops.predict import Predictor, predict
from tests.predict.clips import beep, difference, pictures, read_clip, sound_in, write_clip
from tests.predict.tiny import rows_in, scene, tiny_model

IMAGES = pictures(25)


@pytest.fixture(scope="module")
def copy_of():
    predictor = Predictor(tiny_model("l2cs"))

    def copy_of(path, **options):
        assert predict(predictor, path, path.parent / "out", **options).problems == []
        return path.parent / "out" / f"{path.stem}.gaze.mp4"

    return copy_of


def test_it_is_h264_and_aac_with_its_index_first(tmp_path, copy_of):
    copy = copy_of(
        write_clip(tmp_path / "a.avi", IMAGES, "mjpeg", sound=beep(1, 0.5), sound_codec="pcm_s16le")
    )
    with av.open(copy) as clip:
        assert [stream.codec_context.name for stream in clip.streams] == ["h264", "aac"]
        assert clip.streams.video[0].codec_context.pix_fmt == "yuv420p"
        assert clip.duration / av.time_base == pytest.approx(1, abs=0.03)
    assert copy.read_bytes().index(b"moov") < copy.read_bytes().index(b"mdat")
    assert max(map(difference, read_clip(copy)[0], IMAGES)) < 7


@pytest.mark.parametrize(
    ("name", "codec", "picture_from_s", "sound_from_s"),
    [("a.mp4", "aac", 0, 0), ("a.mkv", "libopus", 0, 0.3), ("a.mov", "aac", 0.3, 0), ("a.ts", "mp2", 7, 7.2)],
)
def test_the_sound_keeps_in_step(tmp_path, copy_of, name, codec, picture_from_s, sound_from_s):
    times = picture_from_s + np.arange(25) / 25
    sound = {"sound": beep(2, 0.4), "sound_codec": codec, "sound_from_s": sound_from_s}
    copy = copy_of(write_clip(tmp_path / name, IMAGES, times=times, **sound))
    first, (tone, end) = read_clip(copy)[1][0], sound_in(copy)
    assert tone - first == pytest.approx(sound_from_s + 0.4 - picture_from_s, abs=0.025)
    assert end - tone == pytest.approx(1.6, abs=0.05)


def test_a_trim_and_a_frame_limit_hold_for_the_sound(tmp_path, copy_of):
    path = write_clip(
        tmp_path / "a.mp4", IMAGES, times=np.arange(25) / 25 - 0.4, sound=beep(3, 0.6), sound_from_s=-0.4
    )
    copy = copy_of(path, max_frames=10)
    assert difference(read_clip(copy)[0][0], IMAGES[10]) < 7
    np.testing.assert_allclose(sound_in(copy), [0.2, 0.4], atol=0.045)
    assert sound_in(copy)[0] == pytest.approx(0.2, abs=0.005)


def test_uneven_times_are_kept(tmp_path, copy_of):
    times = [0, 0.01, 0.05, 0.3, 0.31, 1.5, 1.54, 1.6]
    np.testing.assert_allclose(
        read_clip(copy_of(write_clip(tmp_path / "a.mkv", IMAGES[:8], times=times)))[1], times
    )


@pytest.mark.parametrize("rate", [Fraction(211_222, 1000), Fraction(240_000, 1001), Fraction(1, 3), 960])
def test_any_frame_rate(tmp_path, copy_of, rate):
    copy = copy_of(write_clip(tmp_path / "a.avi", IMAGES[:8], "mjpeg", rate))
    np.testing.assert_allclose(read_clip(copy)[1], np.arange(8) / float(rate), atol=2e-5)


def test_odd_sides_gain_a_line(tmp_path, copy_of):
    images = pictures(2, 97, 65)
    shown = read_clip(copy_of(write_clip(tmp_path / "a.mov", images, "png")))[0]
    assert shown[0].shape == (66, 98, 3)
    assert difference(shown[1][:65, :97], images[1]) < 5


def test_a_later_size_goes_between_bars(tmp_path, copy_of):
    wide = pictures(5, 192, 64)
    parts = [write_clip(tmp_path / "a.ts", part).read_bytes() for part in (IMAGES[:5], wide)]
    (tmp_path / "a.ts").write_bytes(b"".join(parts))
    last = read_clip(copy_of(tmp_path / "a.ts"))[0][9]
    assert max(last[:14].max(), last[50:].max()) < 16
    assert difference(last[16:48], wide[4][::2, ::2]) < 10


def test_a_copy_that_cannot_be_written_costs_no_rows_and_no_other_file(tmp_path):
    (tmp_path / "in").mkdir()
    for name in "ab":
        write_clip(tmp_path / f"in/{name}.mp4", [scene(1)] * 3)
    av.VideoFrame.from_ndarray(scene(1), "rgb24").to_image().save(tmp_path / "in/a.png")
    for blocked in ("a.gaze.mp4", "a.gaze.png"):
        (tmp_path / "out" / blocked).mkdir(parents=True)
    summary = predict(Predictor(tiny_model("l2cs")), tmp_path / "in", tmp_path / "out", overwrite=True)
    assert sorted(summary.problems) == [
        f"could not write {tmp_path}/out/a.gaze.{suffix}: Is a directory" for suffix in ("mp4", "png")
    ]
    assert len(rows_in(tmp_path / "out")) == 7
    assert len(read_clip(tmp_path / "out/b.gaze.mp4")[0]) == 3


def test_sound_that_cannot_be_decoded_is_reported(tmp_path):
    path = write_clip(tmp_path / "a.avi", IMAGES, "mjpeg", sound=beep(1, 0), sound_codec="mp3")
    content = bytearray(path.read_bytes())
    struct.pack_into("<H", content, content.index(b"strf", content.index(b"auds")) + 8, 0x7777)
    path.write_bytes(content)
    summary = predict(Predictor(tiny_model("l2cs")), path, tmp_path / "out")
    (problem,) = summary.problems
    assert f"the sound of {path}" in problem
    assert len(read_clip(tmp_path / "out/a.gaze.mp4")[0]) == summary.frames == 25
