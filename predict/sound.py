"""Carries a video's sound over to its copy, in step with the pictures."""

from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction

import av
import numpy as np
from av.container import InputContainer, OutputContainer

from gazeops.predict.media import Clock

RATE = 48_000
LONGEST_SILENCE = 3600 * RATE  # a longer gap is a wrong stamp, and could take days to fill
SLACK = RATE // 40  # samples by which a stamp may be off before silence is put in or sound left out


class SoundCopy:
    """The main sound track as AAC, which every browser plays."""

    def __init__(self, source: InputContainer, track: av.AudioStream, target: OutputContainer) -> None:
        self.target = target
        self.layout = "mono" if track.codec_context.channels == 1 else "stereo"
        self.stream = target.add_stream("aac", RATE, layout=self.layout)
        self.stream.codec_context.bit_rate = 160_000
        self.damaged = False
        self.written = 0
        self.blocks = self._blocks(source, track)
        self.waiting = next(self.blocks, None)

    def write_until(self, time_s: float) -> None:
        while self.waiting and self.written < time_s * RATE:
            start, samples = self.waiting
            if start > self.written + LONGEST_SILENCE:
                self.damaged, self.waiting = True, None
                return
            if start > self.written + SLACK:
                self._write(np.zeros((len(samples), min(start - self.written, RATE)), np.float32))
                continue
            self._write(samples[:, self.written - start :] if start < self.written - SLACK else samples)
            self.waiting = next(self.blocks, None)

    def flush(self) -> None:
        self.target.mux(self.stream.encode(None))

    def _write(self, samples: np.ndarray) -> None:
        if samples.size:
            frame = av.AudioFrame.from_ndarray(np.nan_to_num(samples).clip(-1, 1), "fltp", self.layout)
            frame.sample_rate, frame.time_base, frame.pts = RATE, Fraction(1, RATE), self.written
            self.target.mux(self.stream.encode(frame))
            self.written += frame.samples

    def _blocks(self, source: InputContainer, track: av.AudioStream) -> Iterator[tuple[int, np.ndarray]]:
        """Samples [channels, n], each with the number of its first."""
        clock, resampler, kind = Clock.of(source), av.AudioResampler(), None
        for frame in self._decoded(source, track):
            if kind != (kind := (frame.format.name, frame.layout.name, frame.sample_rate)):
                resampler = av.AudioResampler("fltp", self.layout, RATE)
            start = round(clock.time_of(frame.time, frame.samples / frame.sample_rate) * RATE)
            frame.pts = None
            for part in resampler.resample(frame):
                yield start, part.to_ndarray()

    def _decoded(self, source: InputContainer, track: av.AudioStream) -> Iterator[av.AudioFrame]:
        # A broadcast's first and last packets are often partial, so only a failure between good ones counts.
        begun = failed = False
        with suppress(av.FFmpegError):  # the reader of the pictures reports a broken container
            for packet in source.demux(track):
                try:
                    frames = packet.decode()
                except av.FFmpegError:
                    failed = begun
                    continue
                for frame in frames:
                    begun, self.damaged = True, failed
                    yield frame
