"""The script for a real GPU, with stand-ins for its steps and its build."""

import json
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest
import torch
import typer

from gazeops.benchmarks.cases import find_cases
from gazeops.benchmarks.models import find_jobs
from gazeops.cli.main import app
from gazeops.train.settings import Config
from tests.gpu import run
from tests.gpu.runner import libraries, losses, stages, steps, turns
from tests.gpu.runner.steps import Run, Step


def shell(name, script, seconds=60, **more):
    return Step(name, ["sh", "-c", script], seconds, **more)


def contents(archive):
    with zipfile.ZipFile(archive) as opened:
        return {name: opened.read(name).decode() for name in opened.namelist()}


def verdicts(archive):
    return {name: entry["verdict"] for name, entry in json.loads(contents(archive)["summary.json"]).items()}


@pytest.fixture
def run_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(steps, "GRACE_SECONDS", 0.2)

    def start(*groups, seconds=600):
        environment = run.environment_for(tmp_path, tmp_path)
        return Run(groups, tmp_path, tmp_path / "out.zip", environment).run(time.monotonic() + seconds)

    return start


def test_no_step_stops_the_later_ones(run_steps, tmp_path):
    assert not run_steps(
        [shell("fails", "echo broken; exit 3"), Step("absent", ["no-such-program"], 60)],
        [shell("hangs", "sleep 600", 0.2), shell("deaf", "trap '' INT; sleep 600", 0.2)],
        [shell("works", f"echo $WORD > {tmp_path}/works.json", environment={"WORD": 7})],
    )
    expected = {"fails": "FAILED", "absent": "FAILED", "hangs": "OUT OF TIME", "deaf": "OUT OF TIME"}
    assert verdicts(tmp_path / "out.zip") == expected | {"works": "ok"}
    assert contents(tmp_path / "out.zip").items() >= {"fails.log": "broken\n", "works.json": "7\n"}.items()


def test_a_missing_tool_and_a_warm_up_are_no_failure(run_steps, tmp_path):
    tools = [
        shell("without", "exit 1", requires=["no-such-program"]),
        shell("with", "true", requires=["true"]),
    ]
    assert run_steps([*tools, shell("warm", "exit 1", warms_up=True)])
    assert verdicts(tmp_path / "out.zip") == {"without": "unavailable", "with": "ok", "warm": "warmed up"}


def test_a_group_runs_side_by_side(run_steps, tmp_path):
    waits = shell("waits", f"until [ -e {tmp_path}/sign ]; do sleep 0.05; done")
    assert run_steps([waits, shell("signs", f"touch {tmp_path}/sign")])


def state_of(process):
    return Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[0]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_the_process_that_times_stops_the_others_and_its_death_does_not_leave_them_so(tmp_path):
    start = f"import pathlib; from tests.gpu.runner import turns; folder = pathlib.Path({str(tmp_path)!r})"

    def member(script):
        command = [sys.executable, "-c", f"{start}; turns.join(folder)\n{script}"]
        return subprocess.Popen(command, cwd=run.ROOT, stdin=subprocess.PIPE)

    with member("input()") as other:
        try:
            wait_until(lambda: any(tmp_path.glob("*.member")))
            with turns.alone(tmp_path):
                wait_until(lambda: state_of(other) == "T")
            wait_until(lambda: state_of(other) != "T")
            with member("with turns.alone(folder): input()") as timing:
                wait_until(lambda: state_of(other) == "T")
                turns.wake_if_abandoned(tmp_path)
                assert state_of(other) == "T"
                timing.kill()
            turns.wake_if_abandoned(tmp_path)
            wait_until(lambda: state_of(other) != "T")
        finally:
            other.kill()


def test_the_deadline_ends_the_stage(run_steps, tmp_path):
    assert not run_steps([shell("long", "sleep 600", 600)], [shell("late", "true")], seconds=2)
    assert verdicts(tmp_path / "out.zip") == {"long": "OUT OF TIME", "late": "NOT RUN"}


def test_a_long_log_keeps_its_ends(run_steps, tmp_path):
    run_steps([shell("talks", "echo first; seq 1000000; echo last")])
    log = contents(tmp_path / "out.zip")["talks.log"]
    assert (log[:5], log[-5:]) == ("first", "last\n")
    assert len(log) < steps.LOG_BYTES + 10


def test_the_archive_is_whole_after_a_kill(tmp_path):
    # The step outlives the runner, so it also ends once its file is gone.
    step = f"echo 1 > {tmp_path}/rows.json; while [ -e {tmp_path}/rows.json ]; do sleep 0.05; done"
    script = f"""
import os, pathlib, time
from tests.gpu.runner import steps
steps.SAVE_SECONDS, folder = 0, pathlib.Path({str(tmp_path)!r})
groups = [[steps.Step("done", ["true"], 60)], [steps.Step("busy", ["sh", "-c", {step!r}], 60)]]
steps.Run(groups, folder, folder / "out.zip", dict(os.environ)).run(time.monotonic() + 600)
"""
    archive = tmp_path / "out.zip"
    with subprocess.Popen([sys.executable, "-c", script], cwd=run.ROOT) as runner:
        while runner.poll() is None and not (archive.exists() and contents(archive).get("rows.json")):
            time.sleep(0.02)
        runner.kill()
    (tmp_path / "rows.json").unlink()
    assert verdicts(archive) == {"done": "ok", "busy": "CUT SHORT"}
    assert contents(archive)["rows.json"] == "1\n"


@pytest.fixture
def built(tmp_path):
    """A small checkout, and its build."""
    root, site, folder = tmp_path / "checkout", tmp_path / "installed", tmp_path / "build"
    sources = ["setup.py", "csrc/cuda/a.cu", "gazeops/__init__.py", "train/__init__.py", "tests/__init__.py"]
    installed = ["gazeops/_C_cuda.abi3.so", "gazeops/old.py", "gazeops-1.dist-info/METADATA"]
    for path in [root / name for name in [*sources, "gazeops/_C_cuda.abi3.so"]] + [
        site / n for n in installed
    ]:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(str(path))
    libraries.keep(site, folder, libraries.fingerprints(root))
    return root, folder


def test_the_package_is_the_built_libraries_and_todays_python(built, tmp_path):
    root, folder = built
    (root / "train/__init__.py").write_text("edited")
    libraries.assemble(root, folder, site := tmp_path / "site")
    package = {str(path.relative_to(site / "gazeops")) for path in site.glob("gazeops/**/*.*")}
    assert package == {"__init__.py", "train/__init__.py", "_C_cuda.abi3.so"}
    assert (site / "gazeops/train/__init__.py").read_text() == "edited"
    assert "installed" in (site / "gazeops/_C_cuda.abi3.so").read_text()
    assert (site / "gazeops-1.dist-info/METADATA").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda root, _: (root / "csrc/cuda/a.cu").write_text("edited"), "stale: csrc/cuda/a.cu changed"),
        (lambda root, _: (root / "csrc/new.h").touch(), "stale: csrc/new.h changed"),
        (lambda _, folder: (folder / "gazeops/_C_cuda.abi3.so").unlink(), "lacks gazeops/_C_cuda"),
        (lambda _, folder: (folder / libraries.MANIFEST).unlink(), "holds no build"),
    ],
)
def test_a_stale_or_missing_build_is_named(built, change, message):
    change(*built)
    with pytest.raises(libraries.BuildError, match=message):
        libraries.check(*built)


def test_loss_curves_must_be_whole_and_close(tmp_path):
    curves = {
        "reference": [10, 5],
        "close": [10.5, 5.2],
        "far": [10, 7],
        "short": [10],
        "nan": [10, torch.nan],
    }
    for name, curve in curves.items():
        (tmp_path / name).mkdir()
        records = ({"epoch": n, "loss": loss, "val_error_deg": None} for n, loss in enumerate(curve, 1))
        (tmp_path / name / "metrics.jsonl").write_text("\n".join(map(json.dumps, records)))
    passed = [
        name for name in [*curves, "absent"] if losses.compare(2, tmp_path / "reference", tmp_path / name)
    ]
    assert passed == ["reference", "close"]


@pytest.mark.parametrize("stage", stages.STAGES)
def test_the_real_steps_name_commands_and_files_that_exist(stage, tmp_path):
    found = [step for group in stages.STAGES[stage](tmp_path, tmp_path) for step in group]
    assert len({step.name for step in found}) == len(found)
    for step in found:
        words = list(map(str, step.command))
        assert all((run.ROOT / word).exists() for word in words if word.startswith("tests/"))
        if words[:3] != stages.GAZEOPS:
            continue
        command, words = typer.main.get_command(app), words[3:]
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        given = command.make_context(command.name, words).params
        if command.name == "models":
            find_jobs(torch.device("cuda"), given["only"])
        elif command.name == "train":
            settings = dict(assignment.split("=") for assignment in given["assignments"])
            Config.of({"model": given["model"], "data": given["data"]} | settings)


def test_the_ops_stage_names_cases_that_exist():
    assert len(find_cases(stages.CASES)) == len(stages.CASES)


def test_only_takes_steps_by_name(tmp_path):
    groups = stages.models(tmp_path, tmp_path)
    assert [len(group) for group in run.chosen(groups, ["curve-cta", "full-infer"])] == [3, 1, 1]
    with pytest.raises(SystemExit, match="choose from curve-spmcca-reference"):
        run.chosen(groups, ["nothing"])
