"""Stages that run side by side, with bounded queues between them."""

from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import count

from gazeops.models.workers import cores, map_ahead

MAX_THREADS = 8  # each may hold a decoded photo of 150 MB


def stage_threads() -> int:
    return min(cores(), MAX_THREADS)


def stage[Item, Result](
    function: Callable[[Item], Result], items: Generator[Item, None, None], ahead: int
) -> Generator[Result, None, None]:
    """`map`, in order, with `items` running on one other thread and `function` on several.

    Closing the stage stops its threads and closes `items`.
    """
    threads = stage_threads()
    pool = ThreadPoolExecutor(threads)

    def start_next(_: int) -> Future[Result] | None:
        return next((pool.submit(function, item) for item in items), None)

    try:
        with closing(items), closing(map_ahead(start_next, count(), max(ahead, threads))) as started:
            while future := next(started):
                yield future.result()
    finally:
        pool.shutdown(cancel_futures=True)
