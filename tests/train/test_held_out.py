"""No reported error counts a picture or a person that the model was trained on, unless that is asked for."""

import json
import shutil

import numpy as np
import pytest
import torch

from gazeops.errors import InputError
from gazeops.models import load_model, save_model
from gazeops.train.data.pictures import PICTURE, among
from gazeops.train.evaluation import evaluate
from gazeops.train.logs import read_history
from tests.data import layouts
from tests.train.tiny import gazeops, tiny_run

pytestmark = pytest.mark.usefixtures("no_plots")
NAMES = [letter * 3 for letter in "abcdefghijklmnop"]
SHARED = "a picture or a person"


def table(folder, rows):
    """Each row is a dict of its cells, and `picture`, the seed of its pixels."""
    lines = []
    for row in rows:
        cells = {"image": f"{row['picture']}.png", "yaw_deg": row["picture"] % 40 - 20, "pitch_deg": 5} | row
        pixels = np.random.default_rng(cells.pop("picture")).integers(0, 256, (32, 32, 3), np.uint8)
        layouts.save(folder / cells["image"], pixels)
        lines.append(",".join(map(str, cells.values())))
    layouts.save_lines(folder / "labels.csv", [",".join(cells), *lines])
    return folder


def people(numbers, first=0):
    return [{"picture": first + 2 * n + k, "person": NAMES[n]} for n in numbers for k in range(2)]


def run_on(folder, rows, **settings):
    return tiny_run(folder / "run", data=table(folder / "data", rows), **{"epochs": 1} | settings)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run on ten people with no split, and the people whom it tested."""
    folder = tmp_path_factory.mktemp("trained")
    return folder / "run", set(run_on(folder, people(range(10)))["people"])


@pytest.mark.parametrize(
    "change",
    [
        lambda rows: [row | {"yaw_deg": 7} if row["picture"] == 0 else row for row in rows],
        lambda rows: rows[::-1],
        lambda rows: [row | {"image": f"moved/{99 - row['picture']}.png"} for row in rows],
        lambda rows: [row | {"face_x": 1, "face_y": 1, "face_w": 30, "face_h": 30} for row in rows],
    ],
    ids=["a label corrected", "reordered", "files renamed", "boxes added"],
)
def test_eval_scores_the_same_people_after_the_table_is_edited(tmp_path, trained, change):
    run, tested = trained
    results = evaluate(run, table(tmp_path, change(people(range(10)))), cropped=True)
    assert (set(results["people"]), results["count"], results["split"]) == (tested, 4, "test")


def test_people_are_known_by_their_pictures_when_their_names_change(tmp_path, trained):
    run, tested = trained
    renamed = dict(zip(NAMES[:10], NAMES[9::-1], strict=True))
    rows = [row | {"person": renamed[row["person"]]} for row in people(range(10)) + people(range(10), 100)]
    results = evaluate(run, table(tmp_path, rows))
    assert (set(results["people"]), results["count"]) == ({renamed[name] for name in tested}, 8)
    unnamed = table(tmp_path, [{"picture": row["picture"]} for row in people(range(10))])
    assert evaluate(run, unnamed)["count"] == 4


def test_added_rows_count_only_for_people_who_did_not_train(tmp_path, trained):
    run, tested = trained
    results = evaluate(run, table(tmp_path, people(range(16)) + people(range(10), 100)))
    assert (set(results["people"]), results["count"]) == (tested | set(NAMES[10:]), 20)
    assert f"14 of 34 rows show {SHARED} of the model's training. They are left out." in results["notes"]


def test_a_name_holds_in_another_table_and_a_number_does_not(tmp_path, trained):
    run, _ = trained
    assert evaluate(run, table(tmp_path / "new", people(range(10), 100)))["count"] == 6  # with validation's
    numbered = [row | {"person": f"p{row['picture'] // 2 % 10}"} for row in people(range(10))]
    run_on(tmp_path, numbered)
    others = [row | {"picture": row["picture"] + 100} for row in numbered]
    results = evaluate(tmp_path / "run", table(tmp_path / "others", others))
    assert results["count"] == 20
    assert "numbers of people that the model was trained on" in results["notes"][-1]


def test_training_rows_count_when_asked_for_and_no_name_is_stored(tmp_path, trained):
    run, _ = trained
    data = run.with_name("data")
    for split, count in (("train", 14), ("all", 20)):
        results = evaluate(run, data, split)
        assert results["count"] == count
        assert results["notes"][-1].startswith(f"14 of {count} rows show {SHARED}")
    all_test = table(tmp_path, [row | {"split": "test"} for row in people(range(10))])
    assert "on 20 test faces" in gazeops("eval", run, "--data", all_test, "--include-trained")
    origin = load_model(run).origin
    assert not any(word in json.dumps(origin) for word in (".png", *(f'"{name}"' for name in NAMES)))


def test_what_the_starting_checkpoint_trained_on_stays_out_of_every_later_score(tmp_path, trained):
    run, tested = trained
    shutil.copy(run / "model.safetensors", start := tmp_path / "start.safetensors")
    new = [row | {"split": "train"} for row in people(range(10, 14))]
    results = run_on(tmp_path, new + [row | {"split": "test"} for row in people(range(10))], init=start)
    assert results["count"] == 6
    assert tested < set(results["people"])
    start.unlink()
    assert tiny_run(tmp_path / "run", data=tmp_path / "data", resume=True, init=start)["count"] == 6
    assert evaluate(tmp_path / "run", run.with_name("data"))["people"].keys() == results["people"].keys()
    with pytest.raises(InputError, match=r"all other test rows .*starting checkpoint"):
        run_on(tmp_path / "folds", people(range(10)), init=run, protocol="leave-one-person-out")


def test_copies_and_shared_people_are_left_out_of_validation_and_test(tmp_path):
    parts = ["train"] * 4 + ["val", "test"]
    rows = [row | {"split": parts[row["picture"] // 2]} for row in people(range(6))]
    rows += [
        {"picture": 0, "person": "fff", "split": "test", "image": "copy.png"},
        {"picture": 50, "person": "aaa", "split": "val"},
        {"picture": 51, "person": "fff", "split": "val"},
    ]
    results = run_on(tmp_path, rows, keep="best")
    assert results["count"] == evaluate(tmp_path / "run", tmp_path / "data")["count"] == 2
    assert [note[:12] for note in results["notes"] if SHARED in note] == ["2 of 4 val r", "1 of 3 test "]
    asked = run_on(tmp_path / "asked", rows, allow_shared_people=True)
    assert asked["count"] == evaluate(tmp_path / "asked/run", tmp_path / "data")["count"] == 3


def test_one_persons_last_images_are_held_out(tmp_path):
    rows = [{"picture": n, "person": "aaa"} for n in range(10)]
    results = run_on(tmp_path, rows)
    assert read_history(tmp_path / "run")[0]["val_error_deg"] is not None
    assert any("holds for that person" in note for note in results["notes"])
    assert results["count"] == evaluate(tmp_path / "run", table(tmp_path / "again", rows[::-1]))["count"] == 2


def test_the_faces_of_one_photo_are_told_apart():
    trained = np.array([(7, 50, 50, 40), (7, 300, 50, 40), (8, 0, 0, 0), (0, 0, 0, 0)], PICTURE)
    rows = [(7, 305, 55, 44), (7, 150, 50, 40), (7, 0, 0, 0), (8, 9, 9, 9), (9, 50, 50, 40), (0, 0, 0, 0)]
    assert among(np.array(rows, PICTURE), trained).tolist() == [True, False, True, True, False, False]


def test_a_resumed_run_has_the_same_pictures_wherever_they_lie(tmp_path, trained):
    run = shutil.copytree(trained[0], tmp_path / "run")
    rows = [row | {"image": f"moved/{row['picture']}.png"} for row in people(range(10))]
    other = table(tmp_path / "other", [rows[0] | {"picture": 40}, *rows[1:]])
    with pytest.raises(InputError, match="images, face boxes or eye centres are not those"):
        tiny_run(run, data=other, resume=True)
    assert tiny_run(run, data=table(tmp_path / "moved", rows), resume=True)["epochs"] == 2


def test_each_folds_notes_reach_the_joint_result(tmp_path):
    rows = [row | {"yaw_deg": 80} if row["picture"] == 0 else row for row in people(range(3))]
    settings = {"protocol": "leave-one-person-out", "keep": "best", "bins": 20, "bin_width_deg": 3}
    notes = run_on(tmp_path, rows, **settings)["notes"]
    assert "There are no validation rows, so the last epoch is kept." in notes
    assert [note[:26] for note in notes if "dropped" in note] == [
        f"Fold {name}: 1 of 4 training " for name in ("bbb", "ccc")
    ]


def test_a_model_of_format_1_is_scored_on_held_out_rows_after_a_correction(tmp_path, trained):
    run, tested = trained
    model = load_model(run)
    del model.origin["seen"]
    save_model(model, tmp_path / "model.safetensors")
    corrected = table(tmp_path / "data", [row | {"pitch_deg": 6} for row in people(range(10))])
    for data in (run.with_name("data"), corrected):
        assert set(evaluate(tmp_path, data)["people"]) == tested
    shutil.copy(run / "predictions.csv", tmp_path)
    assert set(evaluate(tmp_path, corrected)["people"]) == tested
    assert evaluate(tmp_path, table(tmp_path / "other", people(range(5), 100)))["count"] == 10


def test_yaw_on_one_side_is_not_mirrored_and_a_shifted_zero_is_refused(tmp_path):
    def yaws(step):
        return [row | {"yaw_deg": step * row["picture"]} for row in people(range(10))]

    with pytest.raises(InputError, match=r"line 13: this yaw is past 90°.* from 0° to 171°"):
        run_on(tmp_path, yaws(9))
    assert any("No sample is mirrored" in note for note in run_on(tmp_path, yaws(-3))["notes"])
    assert "mirror = false" in (tmp_path / "run/settings.toml").read_text()


def test_a_model_that_trains_on_in_a_users_loop_says_that_its_record_is_incomplete(tmp_path, trained):
    (run, tested), data = trained, trained[0].parent / "data"
    model = load_model(run).to(torch.float64, memory_format=torch.channels_last).float()
    assert not any("does not record" in note for note in evaluate(model, data)["notes"])
    model.loss(model(torch.ones(2, 3, 32, 32)), torch.ones(2, 2)).backward()
    torch.optim.Adam(model.yaw_head.parameters(), 1e-5).step()
    save_model(model, file := tmp_path / "changed.safetensors")
    for results in (
        evaluate(model, data),
        evaluate(file, data),
        tiny_run(tmp_path / "next", init=file, epochs=1),
    ):
        assert any("does not record" in note for note in results["notes"])
    assert set(evaluate(file, data)["people"]) == tested


def test_resumed_folds_list_the_runs_behind_such_a_model_once(tmp_path, trained):
    model = load_model(trained[0])
    with torch.no_grad():
        next(model.parameters()).add_(1)
    save_model(model, start := tmp_path / "start.safetensors")
    settings = {"init": start, "protocol": "leave-one-person-out"}
    run_on(tmp_path, people(range(10, 13)), **settings)
    first, *_, last = sorted(path.parent for path in tmp_path.glob("run/*/model.safetensors"))
    shutil.rmtree(last)
    (tmp_path / "run/results.json").unlink()
    tiny_run(tmp_path / "run", data=tmp_path / "data", resume=True, **settings)
    assert [len(load_model(fold).origin["seen"]) for fold in (first, last)] == [3, 3]
