"""`gazeops train` and `gazeops eval`: settings, recipes, protocols and what a run leaves."""

import csv
import json
import shutil

import numpy as np
import pytest

from gazeops.errors import InputError
from gazeops.models import load_model
from gazeops.train.data import open_dataset
from gazeops.train.defaults import with_defaults
from gazeops.train.evaluation import evaluate
from gazeops.train.logs import read_history
from gazeops.train.metrics import summarise
from gazeops.train.recipes import BUILT_IN, read_recipe
from gazeops.train.run import train
from gazeops.train.settings import Config
from tests.data import layouts
from tests.models.l2cs_original import original_l2cs
from tests.models.small import small_model
from tests.train.tiny import TINY, TINY_VIT, as_flags, assert_same_bits, gazeops, tiny_run, tiny_settings

ERROR = "mean_angular_error_deg"
RECIPE_LAYOUTS = [
    (recipe, writer)
    for recipe in BUILT_IN
    for writer in layouts.BY_FAMILY[recipe.partition("-")[2]]
    if not (recipe.startswith("cta") and writer in layouts.WITHOUT_EYES)
]
quick = pytest.mark.usefixtures("no_plots")


def read_csv(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.mark.parametrize("model", ["spmcca", "cta"])
def test_what_a_run_leaves(tmp_path, model):
    flags = ["--model", model, "--data", "generated:50", "--epochs", 2, "--out", tmp_path]
    output = gazeops("train", *flags, *as_flags(TINY | (TINY_VIT if model == "cta" else {})))
    results = json.loads((tmp_path / "results.json").read_text())
    assert f"{results[ERROR]:.2f}° on 5 test faces" in output
    errors = [float(row["error_deg"]) for row in read_csv(tmp_path / "predictions.csv")]
    assert np.mean(errors) == pytest.approx(results[ERROR], abs=1e-3)
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    events = reader.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx([r["loss"] for r in read_history(tmp_path)])
    page = (tmp_path / "report.html").read_text()
    assert page.count("data:image/png;base64,iVBOR") == 4
    assert "These faces are generated" in page

    json_file = tmp_path / "new/eval.json"
    gazeops("eval", tmp_path / "model.safetensors", "--data", "generated:50", "--json", json_file)
    again = json.loads(json_file.read_text())
    assert (again["count"], again["subsets"]) == (5, {})
    assert again[ERROR] == pytest.approx(results[ERROR], abs=1e-3)


@quick
@pytest.mark.parametrize(("recipe", "writer"), RECIPE_LAYOUTS)
def test_each_recipe_runs_to_its_report(tmp_path, recipe, writer):
    small = TINY | (TINY_VIT if recipe.startswith("cta") else {})
    data = writer(tmp_path / "data", rows=2, gaze=(0.2, -0.1))
    results = train(tmp_path / "run", recipe, data=data, epochs=1, quiet=True, **small)
    paper = results["paper_deg"] or results["subsets"]["front_180"]["paper_deg"]
    assert f"{paper:.2f}°" in (tmp_path / "run/report.html").read_text()
    (differs,) = (note for note in results["notes"] if "this one differs" in note)
    assert "trunk=resnet10" in differs
    assert len(results.get("folds", {})) == (0 if recipe.endswith("gaze360") else 3)
    kept = read_recipe(tmp_path / "run/settings.toml")
    assert kept.items() >= (read_recipe(recipe) | small | {"epochs": 1}).items()


@quick
def test_folds_resume_and_each_can_run_alone(tmp_path):
    data, run = layouts.gazehub_mpii(tmp_path / "data", rows=3), tmp_path / "all"
    results = tiny_run(run, data=data, epochs=1)
    assert sorted(int(row["row"]) for row in read_csv(run / "predictions.csv")) == list(range(9))
    assert results["mean_of_folds_deg"] == pytest.approx(results[ERROR], abs=1e-3)
    assert load_model(run / "fold-00").options.bins == 28

    written = (run / "fold-00/state.safetensors").stat().st_mtime_ns
    shutil.rmtree(run / "fold-02")
    assert tiny_run(run, data=data, epochs=1, resume=True) == results
    assert (run / "fold-00/state.safetensors").stat().st_mtime_ns == written

    alone = tiny_run(tmp_path / "one", data=data, epochs=1, fold=1)
    assert_same_bits(tmp_path / "one", run / "fold-01")
    assert evaluate(tmp_path / "one", data)["people"].keys() == alone["people"].keys() == {"p01"}
    with pytest.raises(InputError, match=r"3 of 3 rows .* training.*--include-trained"):
        evaluate(tmp_path / "one", data, fold="p02")


@quick
def test_eval_takes_held_out_people_of_its_own_table_and_all_of_another(tmp_path):
    labels = layouts.table(tmp_path / "data") / "labels.csv"
    lines = [line.split(",") for line in labels.read_text().splitlines()]
    labels.write_text("\n".join(",".join(line[:2] + line[3:]) for line in lines))
    results = tiny_run(tmp_path / "own", data=labels, epochs=1)
    assert evaluate(tmp_path / "own", labels)["people"].keys() == results["people"].keys()
    tiny_run(tmp_path / "other", epochs=1)
    assert evaluate(tmp_path / "other", labels)["count"] == 16


@quick
def test_l2cs_checkpoints_evaluate_and_start_spmcca(tmp_path):
    original_l2cs(tmp_path / "l2cs.pkl", bins=28)
    with pytest.raises(InputError, match="camera-normalised"):
        gazeops("eval", tmp_path / "l2cs.pkl", "--data", "generated:10")
    assert "on 1 test faces" in gazeops("eval", tmp_path / "l2cs.pkl", "--data", "generated:10", "--cropped")
    flags = ["--model", "spmcca", "--data", "generated:10", "--image-size", 32, "--epochs", 1]
    output = gazeops("train", *flags, "--init", tmp_path / "l2cs.pkl", "--out", tmp_path / "run")
    assert "new: strip gates, MCCA" in output
    options = load_model(tmp_path / "run").options
    assert (options.trunk, options.bins, options.regression) == ("resnet18", 28, "smooth_l1")


@quick
def test_rows_outside_the_bins_are_dropped_aloud(tmp_path):
    data = open_dataset("generated:50")
    outside = (np.abs(np.degrees(data.angles[data.split == "train"])) > 30).any(1).sum()
    output = gazeops("train", "--out", tmp_path, *as_flags(tiny_settings(epochs=1, bins=20, bin_width_deg=3)))
    assert f"{outside} of 40 training rows are dropped" in output
    assert f"{40 - outside} train, 5 val, 5 test" in output


def test_a_starting_checkpoints_bins_are_kept_only_if_they_fit_the_labels():
    data, given = open_dataset("generated:50"), {"model": "l2cs", "data": "generated:50"}
    starts = (small_model("l2cs", bins=bins, bin_width_deg=3) for bins in (30, 20))
    assert [with_defaults(given, data, start).options.bins for start in starts] == [30, 90]


def test_names_stay_text(tmp_path):
    labels = layouts.table(tmp_path / "data") / "labels.csv"
    name = "=<i>[/x]$\\b$"
    labels.write_text(labels.read_text().replace(",p3,", f",{name},"))
    settings = tiny_settings(data=labels, epochs=1, protocol="leave-one-person-out", fold=name)
    assert name in gazeops("train", "--out", tmp_path / "run", *as_flags(settings)).partition("Person")[2]
    assert "<i>" not in (tmp_path / "run/report.html").read_text()
    assert read_csv(tmp_path / "run/predictions.csv")[0]["person"] == f"'{name}"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--set", "epoch=3"], "unknown key 'epoch'; did you mean 'epochs'"),
        (["--set", "lr=0.1", "--set", "lr=0.2"], "gives lr twice"),
        (["--set", "mirror"], "KEY=VALUE"),
        (["--set", "mirror=perhaps"], "mirror='perhaps'"),
        (["--set", "accumulate=3"], "multiple of 3"),
        (["--lr", "nan"], "lr=nan"),
        (["--epochs", 0], "epochs=0"),
        (["--batch-size", 1, "--image-size", 32], "BatchNorm needs two"),
        (["--device", "gpu"], "not a device"),
        (["--device", "cuda:99"], "no cuda:99"),
        (["--fold", 4], "no fold 4"),
        (["--recipe", "spmcca-mars"], "spmcca-gaze360"),
        (["--init", "missing.pkl"], "no checkpoint at"),
        (["--set", "bins=2", "--set", "bin_width_deg=0.01"], "no training row lies within"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(tmp_path, words, message):
    with pytest.raises(InputError, match=message):
        gazeops("train", "--model", "spmcca", "--data", "generated:20", "--out", tmp_path / "run", *words)
    assert not (tmp_path / "run").exists()


def test_a_recipe_with_an_unknown_key_or_data_without_eyes(tmp_path):
    (tmp_path / "mine.toml").write_text('model = "cta"\nbins = 90\n')
    with pytest.raises(InputError, match="unknown key 'bins'"):
        train(tmp_path / "run", tmp_path / "mine.toml", data="generated:20")
    with pytest.raises(InputError, match="needs the eyes"):
        tiny_run(tmp_path / "run", "cta", data=layouts.normalised_mpii(tmp_path / "data", rows=1))


@pytest.mark.parametrize(("recipe", "writer"), RECIPE_LAYOUTS)
def test_only_another_network_than_the_papers_is_said_to_differ(tmp_path, recipe, writer):
    data = open_dataset(writer(tmp_path, rows=1))

    def differences(**changes):
        config = Config.of(read_recipe(recipe) | {"data": "any"} | changes)
        rows = np.arange(2)
        results = summarise(
            config.settings.model, data, "test", rows, data.angles[rows], None, config.options
        )
        return [note.partition("differs: ")[2] for note in results["notes"] if "differs" in note]

    assert differences() == []
    assert differences(trunk="resnet18") == ["trunk=resnet18."]


def test_errors_by_angle_and_subset(tmp_path):
    data = open_dataset(layouts.gazehub_gaze360(tmp_path, rows=1, gaze=np.radians([170, 0])))
    results = summarise("spmcca", data, "test", np.arange(2), np.radians([[-170, 0], [170, 10]]))
    assert results[ERROR] == pytest.approx(15)
    yaw = {"mse_deg2": 200, "rmse_deg": 200**0.5, "mae_deg": 10, "mape_percent": 1000 / 170}
    assert results["yaw"] == pytest.approx(yaw, rel=1e-5)
    assert results["pitch"]["mape_percent"] is None
    assert (results["subsets"]["front_180"]["count"], results["subsets"]["front_180"][ERROR]) == (0, None)
