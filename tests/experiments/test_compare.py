import csv
import json
import shutil

import numpy as np
import pytest
import torch
from torch import nn

from gazeops.errors import InputError
from gazeops.models import create_model
from gazeops.report.latex import escape
from gazeops.train import outputs
from gazeops.train.compare import compare, compare_errors, writing
from gazeops.train.compare.costs import count_flops
from gazeops.train.evaluation import evaluate
from gazeops.train.metrics import ERROR
from gazeops.train.run import train
from gazeops.train.sweep import sweep
from tests.data import layouts
from tests.experiments.nets import small
from tests.train.tiny import TINY, TINY_VIT, gazeops

NAME = r"=[a]<i>$\b$ 5% & β_1 {--} ^~#"
NET = "tests.experiments.nets:small"
RUN = {"data": "generated:200", "epochs": 2, "batch_size": 80, "image_size": 32, "quiet": True}


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    out = tmp_path_factory.mktemp("sweep")
    rows = {"thin": {"model": NET, "width": 2}, NAME: {"model": "cta"} | TINY | TINY_VIT}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(outputs, "render_page", lambda *arguments: "</html>")
        for plot in ("learning_curves", "error_plot", "map_section"):
            patch.setattr(outputs, plot, lambda *arguments: None)
        rows[NAME].pop("image_size")
        return out, sweep(out, rows, seeds=2, **RUN)


@pytest.fixture
def no_drawing(monkeypatch, no_plots):
    for name in ("figure_png", "figure_pdf"):
        monkeypatch.setattr(writing, name, lambda *arguments, **options: b"")


def test_the_tables_and_figures(swept, tmp_path):
    out, outcomes = swept
    assert NAME in gazeops("compare", out, "--out", tmp_path, "--model", NET, "--pixel", "0.5,0.5")
    thin, cta = csv.DictReader((tmp_path / "table.csv").read_text().splitlines())
    errors = np.array([outcome.results[ERROR] for outcome in outcomes]).reshape(2, 2)  # [seed, row]
    assert float(cta["error_deg"]) == pytest.approx(errors[:, 1].mean(), abs=1e-3)
    assert float(cta["error_sd_deg"]) == pytest.approx(abs(errors[0, 1] - errors[1, 1]) / 2**0.5, abs=1e-3)
    assert float(cta["difference_deg"]) == pytest.approx(np.diff(errors.mean(0))[0], abs=1e-3)
    assert float(cta["interval_low_deg"]) < float(cta["difference_deg"]) < float(cta["interval_high_deg"])
    assert (int(thin["parameters"]), int(thin["flops"])) == (2 * 193 + 2 * 33, 2 * (32 * 192 + 32 * 2))
    assert float(thin["latency_ms"]) > 0
    assert (cta["name"], thin["difference_deg"]) == (f"'{NAME}", "")

    page = (tmp_path / "comparison.html").read_text()
    assert "<i>" not in page
    assert page.count("data:image/png;base64,iVBOR") == 5
    assert "ACFusion" in page
    assert all(
        (tmp_path / f"{name}.pdf").read_bytes().startswith(b"%PDF") and (tmp_path / f"{name}.png").exists()
        for name in ("differences", "curves", "people", "arrows", "maps")
    )
    assert f"\n{escape(NAME)} & 2 & " in (tmp_path / "table.tex").read_text()


def test_names_stay_text_in_latex():
    assert escape(r"[\input{x}] 5% a--b λΔ") == (
        r"{[}\textbackslash{}input\{x\}] 5\% a-{}-b $\lambda$$\Delta$"
    )
    assert escape("a\n\nb^^5c") == r"a  b\textasciicircum{}\textasciicircum{}5c"


def test_what_is_missing_costs_only_its_own_columns_and_figures(swept, tmp_path, no_drawing):
    labels = layouts.table(tmp_path / "data") / "labels.csv"
    train(tmp_path / "run", model=NET, **RUN | {"data": labels})
    out = tmp_path / "out"
    compare(swept[0], out, model="tests.experiments.other:small")  # never imported: it is not this sweep's
    assert json.loads((out / "comparison.json").read_text())["rows"][0]["flops"] is None
    assert (out / "arrows.pdf").exists()
    (tmp_path / "data").rename(tmp_path / "moved")
    notes = " ".join(compare(tmp_path / "run", out)["notes"])
    assert "run has no costs and no maps" in notes
    assert "--data says where" in notes
    assert not (out / "arrows.pdf").exists()
    assert compare(tmp_path / "run", out, data=tmp_path / "moved", model=small)["rows"][0]["flops"]
    assert (out / "maps.pdf").exists()


def test_runs_that_differ_only_in_their_seed_are_one_row(swept, tmp_path, no_plots):
    for name, seed, width in (("net2-s0", 0, 2), ("net3-s1", 1, 3), ("net2-s1", 1, 2), ("again", 0, 2)):
        train(tmp_path / name, model=small(width), seed=seed, **RUN)
    runs = [tmp_path / name for name in ("net2-s0", "net3-s1", "net2-s1", "again")]
    result = compare_errors([*runs, swept[0] / "thin"], baseline="thin")
    rows = [(row["name"], len(row["runs"])) for row in result["rows"]]
    assert rows == [("net2", 2), ("net3-s1", 1), ("again", 1), ("thin", 2)]
    assert result["rows"][3]["difference_deg"] is None
    assert "too narrow" in result["notes"][0]
    assert (
        "more than their seeds: model, width" in compare_errors({"a": [runs[0], swept[1][2].out]})["notes"][0]
    )
    assert compare_errors({"a": runs[:3], "b": runs[3]}, names=["x", "y"], baseline="y")["baseline"] == "y"


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda lines: lines[::-1], None),
        (lambda lines: lines[:-1], "4 and 3 faces"),
        (lambda lines: [line.replace(",p3,", ",p9,") for line in lines], "another person"),
    ],
)
def test_evaluations_compare_only_on_the_same_rows(swept, tmp_path, no_drawing, edit, cause):
    labels = layouts.table(tmp_path / "data") / "labels.csv"
    header, *lines = labels.read_text().splitlines()
    (tmp_path / "data/other.csv").write_text("\n".join([header, *edit(lines)]))
    for seed, data in enumerate((labels, tmp_path / "data/other.csv")):
        evaluate(swept[0] / f"thin/seed-{seed}", data, cropped=True, model=NET, out=tmp_path / f"e{seed}")
    runs = [tmp_path / "e0", tmp_path / "e1"]
    if cause is None:
        assert len(compare(runs, tmp_path / "out", model=NET)["rows"][0]["runs"]) == 2
        assert "thin/seed-1: own/small on other.csv" in (tmp_path / "e1/report.html").read_text()
        with pytest.raises(InputError, match="already holds"):
            evaluate(swept[0] / "thin/seed-0", labels, model=NET, out=tmp_path / "e0")
    else:
        with pytest.raises(InputError, match=f"tested on different rows .*{cause}"):
            compare(runs, tmp_path / "out")
        assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("column", "value", "cause"),
    [(1, "a.jpg", "only one has 'a.jpg'"), (5, "1.5", "other labels"), (7, "x", "damaged")],
)
def test_one_other_row_is_found(swept, tmp_path, column, value, cause):
    run = shutil.copytree(swept[0] / "thin/seed-0", tmp_path / "run")
    lines = [line.split(",") for line in (run / "predictions.csv").read_text().splitlines()]
    lines[3][column] = value
    (run / "predictions.csv").write_text("".join(",".join(line) + "\n" for line in lines))
    with pytest.raises(InputError, match=cause):
        compare_errors([swept[0], run])


def test_folds_are_joined(tmp_path, no_drawing):
    data = layouts.gazehub_mpii(tmp_path / "data", rows=3)
    sweep(tmp_path / "sweep", vary={"width": [2, 3]}, seeds=1, model=NET, **RUN | {"data": data, "epochs": 1})
    assert not list(tmp_path.rglob("state.safetensors"))
    result = compare(tmp_path / "sweep", tmp_path / "out", model=NET)
    assert result["people"] == {"p00": 3, "p01": 3, "p02": 3}
    assert (tmp_path / "out/maps.png").exists()


def test_mistakes_are_named_and_a_users_table_is_kept(swept, tmp_path):
    for options, message in (
        ({"baseline": "x"}, "choose from thin"),
        ({"names": ["x"]}, "each of the 2 rows"),
        ({"names": ["x", "x"]}, "one name"),
        ({"face": "x.jpg"}, "such as 'generated/"),
        ({"runs": [swept[0], swept[0] / "thin/seed-0"]}, "given twice"),
        ({"runs": tmp_path}, "not the folder of a run"),
    ):
        with pytest.raises(InputError, match=message):
            compare(**{"runs": swept[0], "out": tmp_path} | options)
    (tmp_path / "table.tex").write_text("mine")
    with pytest.raises(InputError, match="would be overwritten"):
        compare(swept[0], tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["table.tex"]


def test_flops_include_a_users_attention():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(16, 2, batch_first=True)

        def forward(self, face):
            x = face.flatten(1, 2)
            return self.attention(x, x, x, need_weights=False)[0][:, 0, :2]

    with torch.no_grad():
        flops = count_flops(create_model(Net(), image_size=16).eval(), [torch.zeros(1, 3, 16, 16)])
    assert flops == 2 * (4 * 48 * 16 * 16 + 2 * 48 * 48 * 16)


def test_the_maps_command(swept, tmp_path):
    words = ["maps", swept[1][1].out, "--data", "generated:200", "--out", tmp_path / "new/maps.pdf"]
    with pytest.raises(InputError, match="such as 'generated/000000'"):
        gazeops(*words, "--face", "x")
    assert "ViT rollout: " in gazeops(*words, "--face", "generated/000003", "--pixel", "0,1")
    assert (tmp_path / "new/maps.pdf").read_bytes().startswith(b"%PDF")
    with pytest.raises(InputError, match="would be overwritten"):
        gazeops(*words)
