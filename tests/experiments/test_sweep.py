import json
import shlex

import pytest
import safetensors.torch
import torch

from gazeops.errors import InputError
from gazeops.models.options import options_of
from gazeops.train import loop
from gazeops.train.compare import compare_errors
from gazeops.train.recipes import read_recipe
from gazeops.train.run import train
from gazeops.train.settings import Config
from gazeops.train.signals import Stopped
from gazeops.train.sweep import sweep, sweep_commands
from gazeops.train.sweep.plan import make_plan
from gazeops.train.sweep.tables import BUILT_IN, read_table
from tests.data import layouts
from tests.experiments.nets import small
from tests.train.tiny import as_flags, gazeops, tiny_settings

pytestmark = pytest.mark.usefixtures("no_plots")
OWN = {"model": "tests.experiments.nets:small", "data": "generated:20", "image_size": 32, "epochs": 1}


def weights(run):
    return safetensors.torch.load_file(run / "model.safetensors")


def test_a_sweeps_run_is_the_run_that_train_makes_and_that_its_listed_command_makes(tmp_path):
    settings = tiny_settings(epochs=1, data="generated:20")
    flags = ["--vary", "strip-places=none,A+B", "--seeds", 2, "--seed", 5, *as_flags(settings)]
    output = gazeops("sweep", "--out", tmp_path / "a", *flags)
    assert [line for line in output.splitlines() if line.startswith("[")][1:3] == [
        "[2/4] strip_places=A+B, seed 5",
        "[3/4] strip_places=none, seed 6",
    ]
    assert "95% interval" in output
    assert not list(tmp_path.rglob("state.safetensors"))
    assert gazeops("sweep", "--out", tmp_path / "a", *flags, "--list") == ""

    train(tmp_path / "alone", **settings, seed=6, quiet=True)
    lines = gazeops("sweep", "--out", tmp_path / "b c", *flags, "--list").splitlines()
    assert len(lines) == 4
    gazeops(*shlex.split(lines[-1])[1:])
    for out in ("a", "b c"):
        run = tmp_path / out / "strip_places=A+B/seed-6"
        torch.testing.assert_close(weights(run), weights(tmp_path / "alone"), rtol=0, atol=0)
        assert not (run / "state.safetensors").exists()
    assert "strip_places=A+B/seed-6: spmcca on generated faces" in (run / "report.html").read_text()
    assert "strip_places=none lacks seeds 5, 6" in compare_errors(tmp_path / "b c")["notes"][0]


def test_it_goes_on_past_a_failure_and_skips_what_is_finished(tmp_path):
    first = sweep(tmp_path, vary={"broken": [True, False]}, seeds=1, **OWN)
    assert [outcome.error for outcome in first] == ["ZeroDivisionError: a fault of the user's", None]
    with pytest.raises(InputError, match="2 of 4 runs failed"):
        gazeops("sweep", "--out", tmp_path, "--vary=broken=true,false", "--seeds=2", *as_flags(OWN))
    again = sweep(tmp_path, vary={"broken": [False]}, seeds=2, **OWN)
    assert [outcome.seconds for outcome in again] == [0, 0]
    assert again[0].results == first[1].results != again[1].results


def test_a_state_that_was_asked_for_stays(tmp_path):
    (kept,) = sweep(tmp_path, seeds=1, keep_state=True, **OWN)
    _, dropped = sweep(tmp_path, seeds=2, **OWN)
    (dropped.out / "state.safetensors").write_text("left by a kill")
    sweep(tmp_path, seeds=2, **OWN)
    assert list(tmp_path.rglob("state.safetensors")) == [kept.out / "state.safetensors"]


def test_a_stopped_sweep_resumes_within_its_run(tmp_path, monkeypatch):
    settings, finish = tiny_settings("l2cs", data="generated:20"), loop.Loop._finish_epoch

    def stop_after_an_epoch(*arguments):
        finish(*arguments)
        raise Stopped(15)

    with monkeypatch.context() as patch:
        patch.setattr(loop.Loop, "_finish_epoch", stop_after_an_epoch)
        with pytest.raises(Stopped):
            sweep(tmp_path, {"wide, 2": {"beta": 2}}, seeds=2, **settings)
    output = gazeops("sweep", "--out", tmp_path, "--resume")
    assert output.count("resuming after epoch 1") == 1
    assert len(compare_errors(tmp_path)["rows"][0]["runs"]) == 2


def test_a_sweep_grows_but_never_mixes_settings_or_labels(tmp_path):
    labels, out = layouts.table(tmp_path / "data") / "labels.csv", tmp_path / "sweep"
    settings = OWN | {"data": labels, "lr": 1e-3}
    sweep_commands(out, vary={"width": [9]}, **OWN)  # nothing has trained, so anything may change
    sweep(out, vary={"width": [2]}, seeds=1, **settings)
    sweep(out, vary={"width": [3]}, seeds=1, precision="float32", **settings)
    assert [row["name"] for row in compare_errors(out)["rows"]] == ["width=2", "width=3"]
    record = (out / "sweep.json").read_bytes()
    with pytest.raises(InputError, match="have epochs=1, and this command has epochs=2"):
        sweep(out, vary={"width": [4]}, **settings | {"epochs": 2})
    with pytest.raises(InputError, match=r"have lr=0\.001, and this command has no lr given"):
        sweep(out, vary={"width": [4]}, **OWN | {"data": labels})
    with pytest.raises(InputError, match="have width=2, and this command has width=5"):
        sweep(out, {"width=2": {"width": 5}}, **settings)
    with pytest.raises(InputError, match="no code that a file names is imported"):
        sweep(out, resume=True)
    labels.write_text(labels.read_text().replace(",p3,", ",p9,"))
    with pytest.raises(InputError, match="other labels"):
        sweep(out, vary={"width": [4]}, **settings)
    assert (out / "sweep.json").read_bytes() == record


def test_modules_as_rows_stay_untouched(tmp_path):
    rows = {"../thin": {"model": small(2)}, "wide": {"model": small(3)}}
    before = rows["wide"]["model"][0].weight.clone()
    outcomes = sweep(tmp_path / "out", rows, seeds=1, **{k: v for k, v in OWN.items() if k != "model"})
    assert [outcome.out.parent for outcome in outcomes] == [tmp_path / "out/thin", tmp_path / "out/wide"]
    assert not any(outcome.error for outcome in outcomes)
    assert torch.equal(rows["wide"]["model"][0].weight, before)


def test_a_file_sets_ours_beside_the_users_model(tmp_path):
    (tmp_path / "rows.toml").write_text('lr = 0.5\nrows = [{ model = "l2cs" }, { name = "Mine", width = 3 }]')
    ours, mine = sweep_commands(tmp_path, tmp_path / "rows.toml", seeds=1, **OWN)
    assert all(word in ours for word in ("model=l2cs/seed-0", "--model l2cs", "lr=0.5"))
    assert all(word in mine for word in ("Mine/seed-0", f"--model {OWN['model']}", "width=3"))


@pytest.mark.parametrize("name", BUILT_IN)
def test_the_papers_rows_are_different_networks_or_losses(name):
    plan = make_plan(read_table(name), {}, 1, None, {"data": "generated:10"})
    configs = [Config.of(plan.common | row.settings) for row in plan.rows]
    assert len({config.toml() for config in configs}) == len(configs) >= 4
    # The paper's headline figure belongs to the row that is its whole network, which is our default.
    whole = options_of(name.partition("-")[0])()
    figures = [row.paper["gaze360"] for row, c in zip(plan.rows, configs, strict=True) if c.options == whole]
    expected = {"spmcca-table6": [], "cta-table2": []}.get(name, [10.44 if "cta" in name else 10.13])
    assert figures == expected


def test_a_named_sweep_follows_the_recipe_on_the_papers_data_and_flags_choose_rows(tmp_path):
    data = layouts.BY_FAMILY["gaze360"][0](tmp_path / "data", rows=2, gaze=(0.2, -0.1))
    plan = make_plan(read_table("spmcca-table5"), {}, 1, None, {"data": data, "beta": 2, "epochs": 3})
    assert [row.paper for row in plan.rows] == [{"gaze360": x} for x in (10.33, 10.21, 10.26, 10.13)]
    assert plan.common == read_recipe("spmcca-gaze360") | {"data": str(data), "epochs": 3}
    assert "lr" not in make_plan(read_table("spmcca-table5"), {}, 1, None, {"data": "generated:10"}).common


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--model=l2cs --vary=epoch=1,2", "did you mean 'epochs'"),
        ("--model=spmcca --vary=mcca_after=layer1,layer9", "row 'mcca_after=layer9'"),
        ("--model=l2cs --vary=lr", "needs KEY=A,B"),
        ("--model=l2cs --vary=lr=1,2 --vary=lr=3", "gives lr twice"),
        ("--model=l2cs --vary=lr=1e-3,0.001", "would share a folder"),
        ("--model=l2cs --vary=lr=1,2 --lr=3", "both varied and given"),
        ("--model=l2cs --vary=seed=1,2", "--seeds"),
        ("--model=l2cs --seeds=1000000000000", "from 1 to 10,000 runs"),
        ("spmcca-table4 --image-size=64", "its rows have 448, 224, 112"),
        ("spmcca-table4 --vary=image_size=64", "rows set image_size"),
        ("table9", "neither a file nor a built-in sweep"),
        ("rows.toml", "rows.toml, rows 1 paper"),
        ("code.toml", "never imported from a file"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.toml").write_text("rows = [{ paper = 3 }]")
    (tmp_path / "code.toml").write_text('rows = [{ model = "os:abort" }]')
    with pytest.raises(InputError, match=message):
        gazeops("sweep", "--out=out", "--data=generated:10", *words.split())
    assert not (tmp_path / "out").exists()


def test_a_record_that_is_damaged_or_newer_is_named(tmp_path):
    sweep_commands(tmp_path, **OWN)
    path = tmp_path / "sweep.json"
    stored = json.loads(path.read_text())
    outside = stored | {"rows": [stored["rows"][0] | {"folder": "../x"}]}
    for content, message in (
        ([], "damaged"),
        (outside, "outside"),
        (stored | {"format_version": 2}, "upgrade"),
    ):
        path.write_text(json.dumps(content))
        with pytest.raises(InputError, match=message):
            sweep_commands(tmp_path, **OWN)


def test_a_sweep_from_an_earlier_release_keeps_its_defaults_for_new_seeds(tmp_path):
    sweep(tmp_path, seeds=1, quiet=True, **tiny_settings("cta", epochs=1, data="generated:20"))
    assert read_recipe(tmp_path / "defaults/seed-0/settings.toml")["person_offsets"]
    record, file = (
        json.loads((tmp_path / "sweep.json").read_text()),
        tmp_path / "defaults/seed-0/settings.toml",
    )
    del record["run_format"]
    (tmp_path / "sweep.json").write_text(json.dumps(record))
    file.write_text(file.read_text().replace("format 4", "format 3").replace("person_offsets = true\n", ""))
    sweep_commands(tmp_path, seeds=2, resume=True)  # writes the record anew
    old, new = sweep(tmp_path, resume=True, quiet=True)
    assert (old.seconds, old.error, new.error) == (0, None, None)
    assert not read_recipe(new.out / "settings.toml")["person_offsets"]
