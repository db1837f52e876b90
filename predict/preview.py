"""The window of `--show`. It is Tk's, because the OpenCV that servers can install has no windows."""

import time

import numpy as np
from PIL import Image

from gazeops.errors import InputError
from gazeops.models.resize import scaled
from gazeops.predict.sources import Frame

PHOTO_S = 1.0
SCREEN_SHARE = 0.9


class WindowClosedError(Exception):
    """Ends a run early, as Ctrl-C does."""


class Preview:
    """Use from one thread. `closed` turns true when the user closes the window, or presses Q or Escape."""

    def __init__(self) -> None:
        try:
            import tkinter
        except ImportError as error:
            raise InputError(f"--show needs Python's tkinter (on Debian, python3-tk): {error}") from None
        try:
            self.window = tkinter.Tk(className="gazeops")
        except tkinter.TclError as error:
            raise InputError(f"--show cannot open a window: {error}") from None
        self.closed = False
        self.due = 0.0  # when the picture on show has had its time
        self.label = tkinter.Label(self.window, borderwidth=0)
        self.label.pack()
        self.window.protocol("WM_DELETE_WINDOW", self._note_closing)
        for key in ("q", "Q", "<Escape>"):
            self.window.bind(key, self._note_closing)

    def show(self, frame: Frame, image: np.ndarray) -> None:
        """A file is shown no faster than a player would, and a camera's picture at once."""
        from PIL import ImageTk

        room = np.array([self.window.winfo_screenheight(), self.window.winfo_screenwidth()]) * SCREEN_SHARE
        fitted = scaled(image, (room / image.shape[:2]).min())
        picture = ImageTk.PhotoImage(Image.fromarray(fitted), master=self.window)
        self.wait()
        stay_s = {"photo": PHOTO_S, "video": frame.duration_s, "camera": 0}[frame.source.kind]
        self.due = time.monotonic() + stay_s
        self.label.configure(image=picture)
        self.picture = picture  # Tk does not keep it alive
        self.window.title(frame.source.name.encode(errors="replace").decode())
        self.window.update()

    def wait(self) -> None:
        while not self.closed and (left_s := self.due - time.monotonic()) > 0:
            time.sleep(min(left_s, 0.02))
            self.window.update()

    def close(self) -> None:
        self.window.destroy()

    def _note_closing(self, _event: object = None) -> None:
        self.closed = True
