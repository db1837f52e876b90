"""The benchmarks measure the right things. How fast anything is, no test says."""

import json

import pytest
import torch
from typer.testing import CliRunner

from gazeops.benchmarks.cases import Case, Workload, find_cases
from gazeops.benchmarks.contenders import OURS
from gazeops.benchmarks.memory import peak_bytes
from gazeops.benchmarks.ops import Field
from gazeops.cli import demo
from gazeops.cli.main import app
from gazeops.train import demo as demo_training

CPU = torch.device("cpu")


@pytest.mark.parametrize("case", find_cases(), ids=lambda case: case.name)
def test_every_eager_peer_runs_and_agrees(case):
    shape = (2, *(min(n, 16) for n in case.shapes[0][1:]))
    field = Field(case.build(shape, CPU, torch.float32))
    assert not field.unavailable
    assert len({contender.name for contender in field.contenders}) > 1


def test_a_contender_with_another_result_is_not_timed():
    workload = Workload([torch.randn(8)], lambda x: x * 2.1, {"double": lambda x: x * 2}, 1, 1)
    with pytest.raises(AssertionError, match="another result"):
        Field(workload)


def test_peak_memory_is_the_most_held_at_once():
    def twice():
        for _ in range(2):
            torch.empty(1000)

    assert peak_bytes(twice, CPU) == 4000


def test_fused_criss_cross_never_holds_the_weights():
    (case,) = find_cases(["criss_cross_attention"])
    ours = [c for c in Field(case.build((8, 16, 96, 96), CPU, torch.float32)).contenders if c.name == OURS]
    weights = 8 * 96 * 96 * 191 * 4
    assert all(peak_bytes(contender.step, CPU) < weights / 2 for contender in ours)


@pytest.fixture
def tiny_shapes(monkeypatch):
    monkeypatch.setattr(Case, "shapes_for", lambda self, device, quick: [(2, 16, 16, 16)])


def test_bench_writes_a_table_json_and_a_plot(tiny_shapes, tmp_path):
    arguments = ["bench", "ops", "--quick", "--only", "criss_cross_affinity", "--device", "cpu"]
    result = CliRunner().invoke(app, [*arguments, "--json", str(tmp_path / "new/run.json")])
    assert result.exit_code == 0, result.exception
    (row,) = json.loads((tmp_path / "new/run.json").read_text())["rows"]
    peers = {(e["name"], e["layout"]): e["step"]["median_ms"] for e in row["entries"] if e["name"] != OURS}
    assert any(name.endswith("compiled") for name, _ in peers)
    assert row["speedup"] == pytest.approx(min(peers.values()) / row["ours"]["step"]["median_ms"])
    assert f"{row['speedup']:.2f}×" in result.output
    assert (tmp_path / "new/run.png").read_bytes().startswith(b"\x89PNG")


def test_bench_names_the_cases_when_one_is_unknown():
    assert "criss_cross_attention" in str(CliRunner().invoke(app, ["bench", "--only", "nothing"]).exception)


def test_demo_writes_its_page_beside_earlier_ones(tiny_shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs/demo").mkdir(parents=True)
    monkeypatch.setattr(Field, "add_compiled_peers", lambda self: None)
    for key, value in {"epochs": 1, "data": "generated:96", "image_size": 32}.items():
        monkeypatch.setitem(demo_training.SETTINGS, key, value)
    result = CliRunner().invoke(app, ["demo"])
    assert result.exit_code == 0, result.exception
    page = (tmp_path / "runs/demo-2/demo.html").read_text()
    assert page.count("<img") == 3
    assert all(text in page for text in ("faces are generated", *demo.CASES))
