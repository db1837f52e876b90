"""Tells a JPEG that has lost picture data from one that only bends the standard, as many cameras do.

libjpeg warns of both, but passes on only its first warning. So the harmless quirks are taken out of a copy,
and what it says of that copy decides.
"""

import math
import re
import struct
from collections.abc import Iterator

from PIL.JpegImagePlugin import JpegImageFile

START, END = b"\xff\xd8", b"\xff\xd9"
SCAN, RESTART_INTERVAL, COMMENT = 0xDA, 0xDD, 0xFE
METADATA = {*range(0xE0, 0xF0), COMMENT}
# Inside a scan, 0xFF is followed by 0 or by the number of a restart marker, 0xD0 to 0xD7.
MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")
RESTART = re.compile(rb"(\xff[\xd0-\xd7])")
SPARE_BYTES = re.compile(r"(\d+) extraneous bytes")
MAX_SPARE_BYTES = 16  # encoders round their output up to a word or two; more is data that was misread
KEPT_ZEROS = 8  # a scan's own last bytes may be zeros

# The marker's number, the segment, and what follows it up to the next.
type Segment = tuple[int, bytes, bytes]


def lost_data(content: bytes, header: JpegImageFile) -> str | None:
    """What is wrong with the picture of a file that libjpeg has warned of; None if nothing is."""
    import simplejpeg

    segments = list(_segments(content))
    progressive = "progressive" in header.info
    ended = bool(segments) and segments[-1][1] == END
    if progressive and not ended:
        return "it is cut short"
    try:
        tidy = b"".join([START, *(_tidy(segment, progressive) for segment in segments), END])
        simplejpeg.decode_jpeg(tidy, min_height=1, min_width=1)
    except ValueError as warning:
        if "subsampling" in str(warning):  # a rare layout of colours, which simplejpeg cannot judge
            return None if ended else "it is cut short"
        spare = SPARE_BYTES.search(str(warning))
        if not spare or int(spare[1]) > MAX_SPARE_BYTES:
            return str(warning)
        # Spare bytes before an early restart marker hide every warning after it.
        if _lacks_restarts(segments, header):
            return "a part of it is missing"
    return None


def _segments(content: bytes) -> Iterator[Segment]:
    """Up to the end marker, after which phones keep previews and video."""
    marker = MARKER.search(content)
    while marker:
        start = marker.start()
        if marker[0] == END:
            yield END[1], END, b""
            return
        stop = start + 2 + int.from_bytes(content[start + 2 : start + 4])
        marker = MARKER.search(content, stop)
        yield content[start + 1], content[start:stop], content[stop : marker.start() if marker else None]


def _tidy(segment: Segment, progressive: bool) -> bytes:
    kind, head, rest = segment
    if kind in METADATA or head == END:
        return b""
    if kind != SCAN:
        return head
    if not progressive:
        head = head[:-3] + bytes([0, 63, 0])  # all 64 coefficients, whatever the camera wrote here
    return head + b"".join(part[: len(part.rstrip(b"\0")) + KEPT_ZEROS] for part in RESTART.split(rest))


def _lacks_restarts(segments: list[Segment], header: JpegImageFile) -> bool:
    intervals = [head for kind, head, _ in segments if kind == RESTART_INTERVAL]
    scans = [rest for kind, _, rest in segments if kind == SCAN]
    interval = struct.unpack(">H", intervals[0][-2:])[0] if intervals else 0
    if not interval or len(scans) != 1:
        return False
    sampling = [layer[1:3] for layer in header.layer] if len(header.layer) > 1 else [(1, 1)]
    units = math.prod(math.ceil(header.size[i] / (8 * max(both[i] for both in sampling))) for i in (0, 1))
    return len(RESTART.findall(scans[0])) < math.ceil(units / interval) - 1
