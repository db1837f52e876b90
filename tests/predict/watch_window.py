"""Runs `gazeops predict --show` on FOLDER/a.avi. At the third frame it saves the screen and presses Q."""

import os
import sys

from PIL import ImageGrab

from gazeops.cli.main import app
from gazeops.models import save_model
from gazeops.predict.preview import Preview
from tests.predict.tiny import tiny_model


def show_and_quit(self, frame, image, show=Preview.show):
    show(self, frame, image)
    if frame.index == 2:
        self.window.focus_force()
        self.window.update()
        ImageGrab.grab().save("screen.png")
        self.window.event_generate("q")


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    save_model(tiny_model("l2cs"), "model")
    Preview.show = show_and_quit
    for out in ([], ["--out", "out"]):
        app(["predict", "model", "a.avi", "--show", *out], standalone_mode=False)
