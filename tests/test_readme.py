"""Runs the examples under the README's "Use", in order, and checks the links of all pages."""

import re
import shlex
from pathlib import Path

import cv2

from tests.data import layouts
from tests.models.l2cs_original import original_l2cs
from tests.predict.test_video import write_video
from tests.predict.tiny import rows_in, scene
from tests.train.tiny import TINY, as_flags, gazeops

ROOT = Path(__file__).parents[1]


def test_examples(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    layouts.table(tmp_path / "faces")
    original_l2cs("L2CSNet_gaze360.pkl")
    cv2.imwrite("photo.jpg", scene(2)[..., ::-1])
    write_video(tmp_path / "talk.mp4", [1, 0, 1])
    small = as_flags(TINY | {"epochs": 1})  # no download, and seconds in place of minutes

    use = (ROOT / "README.md").read_text().partition("## Use")[2]
    for language, code in re.findall(r"```(\w+)\n(.*?)```", use, re.DOTALL):
        if language == "python":
            exec(code, {})
            continue
        for _, *words in map(shlex.split, code.splitlines()):
            gazeops(*words, *small * (words[0] == "train"))

    assert (len(rows_in(tmp_path / "results")), len(rows_in(tmp_path / "results-l2cs"))) == (4, 2)
    assert (tmp_path / "model.onnx").exists()
    printed = capsys.readouterr().out
    assert "swapped 25" in printed
    assert len(re.findall(r"^\(\d+, \d+, \d+, \d+\) ", printed, re.MULTILINE)) == 2


def test_links():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
