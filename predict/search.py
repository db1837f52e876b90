"""Joins the sweeps for new faces and the close looks at known ones, for a recorded and for a live video."""

from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from gazeops.models.detector import Detection, Detector, Region
from gazeops.models.regions import whole
from gazeops.predict.follow import Follower
from gazeops.predict.pipeline import stage, stage_threads
from gazeops.predict.sources import Frame, noting_problem
from gazeops.predict.sweeps import Planner, Sweep, sweep

type Found = tuple[Frame, list[Detection], list[int]]  # with the track number of each face
type Swept = tuple[Frame, Sweep | None]  # None where no sweep was due


def search_video(
    frames: Generator[Frame, None, None], detector: Detector, every: int, live: bool
) -> Generator[Found, None, None]:
    """A live video's next frame is not taken until this one's faces have been."""
    plan = Planner(detector, every)

    def planned() -> Generator[tuple[Frame, Region | None], None, None]:
        with closing(frames):
            for frame in frames:
                yield frame, None if frame.problem else plan(frame.image, frame.time_s or 0)

    with closing(planned()) as plans, ThreadPoolExecutor(stage_threads()) as pool:
        follow = Follower(detector, pool, close_looks=every > 1)
        if live:
            swept = (_swept(detector, *item) for item in plans)
        else:
            swept = stage(lambda item: _swept(detector, *item), plans, ahead=2 * min(every, 4))
        with closing(swept):
            for frame, seen in swept if live else _with_hindsight(swept, detector):
                found: Found = frame, [], []
                if not frame.problem:
                    with noting_problem(frame):
                        found = frame, *follow(frame.image, frame.time_s or 0, seen or Sweep())
                yield found


def _swept(detector: Detector, frame: Frame, region: Region | None) -> Swept:
    if region is not None:
        with noting_problem(frame):
            return frame, sweep(detector, frame.image, region)
    return frame, None


def _with_hindsight(swept: Iterator[Swept], detector: Detector) -> Iterator[Swept]:
    """Frames wait for the next sweep and take its hints, so that a new face has rows from its first frame."""
    waiting: list[Frame] = []

    def release(last: Swept) -> Iterator[Swept]:
        hints = Sweep(hints=last[1].hints if last[1] else ())
        yield from ((frame, hints) for frame in waiting)
        waiting.clear()
        yield last

    def release_unswept() -> Iterator[Swept]:
        if waiting:
            last = waiting.pop()
            yield from release(_swept(detector, last, whole(last.image)))

    for frame, seen in swept:
        if frame.problem:
            yield from release_unswept()
            yield frame, None
        elif seen is None:
            waiting.append(frame)
        else:
            yield from release((frame, seen))
    yield from release_unswept()
