"""Lets processes compile side by side and still time alone: the one that times stops the others meanwhile.

`python -m tests.gpu.runner.turns ...` is the `gazeops` command in such a process.
"""

import contextlib
import fcntl
import os
import signal
import time
from pathlib import Path

FOLDER = "GPU_TURNS"  # the variable that names the folder in which the processes meet
DRAIN_SECONDS = 0.05  # for what the others have queued on the GPU

_kept_open = []


def _is_locked(path):
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _tell_the_others(folder, number):
    # A member holds the lock of its file, so a process that got a dead member's number is left alone.
    for path in folder.glob("*.member"):
        if int(path.stem) != os.getpid() and _is_locked(path):
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(path.stem), number)


@contextlib.contextmanager
def _turn(folder, flags=0):
    with (folder / "turn").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX | flags)
        try:
            yield
        finally:
            _tell_the_others(folder, signal.SIGCONT)


def join(folder):
    with _turn(folder):
        _kept_open.append((folder / f"{os.getpid()}.member").open("a"))
        fcntl.flock(_kept_open[-1], fcntl.LOCK_EX)


@contextlib.contextmanager
def alone(folder):
    with _turn(folder):
        _tell_the_others(folder, signal.SIGSTOP)
        time.sleep(DRAIN_SECONDS)
        yield


def wake_if_abandoned(folder):
    """For when a process has died in its turn."""
    with contextlib.suppress(BlockingIOError), _turn(folder, fcntl.LOCK_NB):
        pass


def time_alone():
    """From here on, all that gazeops times in this process has the GPU to itself."""
    folder = Path(os.environ[FOLDER])
    join(folder)
    from gazeops import timing
    from gazeops.select import trial

    timing.time_in_turns = trial.time_in_turns = alone(folder)(timing.time_in_turns)


if __name__ in ("__main__", "__mp_main__"):  # the second is the worker of `gazeops tune`
    time_alone()
if __name__ == "__main__":
    from gazeops.cli.main import main

    main()
