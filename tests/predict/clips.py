"""Small videos, written and read back with PyAV alone."""

from fractions import Fraction

import av
import cv2
import numpy as np

SOUND_RATE = 44_100


def pictures(count, width=96, height=64):
    """Smooth and all different."""
    coarse = np.random.default_rng(0).integers(30, 226, (count, 4, 6, 3), np.uint8)
    return [cv2.resize(picture, (width, height)) for picture in coarse]


def beep(length_s, at_s):
    """Silence, with a tone of 0.1 s."""
    time = np.arange(round(length_s * SOUND_RATE)) / SOUND_RATE
    return np.float32(0.5 * np.sin(2 * np.pi * 880 * time) * (time >= at_s) * (time < at_s + 0.1))


def write_clip(
    file,
    images,
    codec="libx264",
    rate=25,
    times=None,
    sound=None,
    sound_codec="aac",
    sound_from_s=0,
    prepare=lambda stream: None,
    convert=None,
    options=None,
    **container,
):
    """`prepare` may change the video stream, and `convert` holds arguments for each frame's `reformat`."""
    with av.open(file if hasattr(file, "write") else f"file:{file}", "w", **container) as clip:
        video = clip.add_stream(codec, rate, options or {})
        encoder = video.codec_context
        encoder.height, encoder.width = images[0].shape[:2]
        encoder.pix_fmt = {"mjpeg": "yuvj420p", "gif": "rgb8", "png": "rgb24"}.get(codec, "yuv420p")
        encoder.gop_size, encoder.thread_count, encoder.bit_rate = 10, 1, 600_000
        tick = 1 / Fraction(rate) if times is None else Fraction(1, 1000)
        encoder.time_base = tick
        prepare(video)
        audio = None if sound is None else clip.add_stream(sound_codec, 48_000, layout="mono")
        for index, image in enumerate(images):
            frame = av.VideoFrame.from_ndarray(image, "rgb24")
            frame = frame.reformat(format=encoder.pix_fmt, **convert or {})
            frame.pts, frame.time_base = index if times is None else round(times[index] / tick), tick
            clip.mux(video.encode(frame))
        clip.mux(video.encode(None))
        if audio:
            frame = av.AudioFrame.from_ndarray(sound[None], "fltp", "mono")
            frame.sample_rate, frame.time_base = SOUND_RATE, Fraction(1, SOUND_RATE)
            frame.pts = round(sound_from_s * SOUND_RATE)
            clip.mux([*audio.encode(frame), *audio.encode(None)])
    return file


def read_clip(path):
    """The RGB pictures and their times."""
    with av.open(f"file:{path}") as clip:
        frames = list(clip.decode(video=0))
    return [frame.to_ndarray(format="rgb24") for frame in frames], [frame.time for frame in frames]


def sound_in(path):
    """The times at which the first tone starts and the sound ends."""
    with av.open(f"file:{path}") as clip:
        frames = list(clip.decode(audio=0))
    times = np.concatenate([frame.time + np.arange(frame.samples) / frame.sample_rate for frame in frames])
    loud = np.concatenate([np.abs(frame.to_ndarray()[0]) > 0.25 for frame in frames])
    return times[loud][0], times[-1]


def difference(image, other):
    return np.abs(image.astype(int) - other).mean()
