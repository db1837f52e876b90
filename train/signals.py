"""Ctrl-C and SIGTERM, put off until the loop has saved."""

import signal
import threading
from typing import Any, Self


class Stopped(KeyboardInterrupt):
    """Training was stopped by a signal, and has been saved."""

    def __init__(self, number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name} and saved; continue with --resume")
        self.exit_code = 128 + number


class DeferredSignals:
    """Inside the block, `received` holds the signal's number. A second Ctrl-C is not put off."""

    def __enter__(self) -> Self:
        self.received = 0
        self.handlers: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():  # no other thread may set handlers
            self.handlers = {n: signal.signal(n, self._note) for n in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self.handlers.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: object) -> None:
        if number == self.received == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number
