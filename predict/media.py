"""What reading and writing video share: opening a file with FFmpeg, and time."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

import av
from av.container import InputContainer

from gazeops.errors import InputError

MAX_FRAME_PIXELS = 70_000_000  # 8K has 33 million, and 59 million for both eyes of a panorama
# Formats that hold their own pictures. FFmpeg also knows playlists, which open the files and hosts they name.
FORMATS = (
    "mov,matroska,avi,mpeg,mpegts,asf,flv,live_flv,gif,apng,ogg,mxf,dv,rm,wtv,nut,ivf,dhav,cine,ser,swf,"
    "yuv4mpegpipe,h263,h264,hevc,vc1,av1,obu,m4v,mpegvideo,mjpeg,mpjpeg,jpeg_pipe"
)
# In these, joined recordings each bring their own clock, so a long pause is only a jump.
RESTARTING_FORMATS = ("mpegts", "mpeg")
LONGEST_PAUSE_S = 10
LEAST_STEP_S = 0.001


def file_url(path: str | Path) -> str:
    """A name that FFmpeg cannot take for a protocol, as it would `concat:a.mp4`."""
    return f"file:{os.path.abspath(path)}"


def open_media(path: str | Path) -> InputContainer:
    try:
        return av.open(
            file_url(path),
            "r",
            options={"max_pixels": str(MAX_FRAME_PIXELS)},
            container_options={"protocol_whitelist": "file", "format_whitelist": FORMATS},
        )
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(f"cannot open {path}: {error.strerror}") from None
    except av.FFmpegError:
        raise InputError(f"{path} is damaged, or is neither a photo nor a video") from None


def start_of(container: InputContainer) -> float:
    """The stamp, in seconds, at which a player's clock shows 0."""
    return max(container.start_time or 0, 0) / av.time_base


@dataclass
class Clock:
    """Turns one stream's stamps into seconds since the file began, which only ever go forward."""

    origin: float
    restarts: bool
    last: float = -math.inf
    end: float = 0

    @classmethod
    def of(cls, container: InputContainer) -> "Clock":
        return cls(start_of(container), container.format.name in RESTARTING_FORMATS)

    def time_of(self, stamp: float | None, duration: float) -> float:
        time = self.end if stamp is None else stamp - self.origin
        back, ahead = (2 * duration, LONGEST_PAUSE_S) if self.restarts else (1, math.inf)
        if self.last > -math.inf and not self.last - back < time < self.end + ahead:
            self.origin += time - self.end
            time = self.end
        elif time <= self.last:
            time = self.last + LEAST_STEP_S
        self.last, self.end = time, time + duration
        return time
