"""Graph replay: on a GPU for real, and on the CPU with a stand-in that has fixed inputs and outputs."""

import pytest
import torch

from gazeops.models import Inference, replay
from gazeops.train.step import StepSettings, TrainStep
from tests.models.small import small_model
from tests.models.test_fast_path import DEVICES, LABELS, assert_are_the_plain_angles, crops, distance


def imitate_record(function, inputs):
    results = function(*inputs)

    def again():
        for fixed, fresh in zip(results, function(*inputs), strict=True):
            fixed.copy_(fresh)

    return again, results


@pytest.fixture(params=DEVICES)
def device(request, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if request.param == "cpu":
        monkeypatch.setattr(replay, "can_record", lambda x: True)
        monkeypatch.setattr(replay, "record", imitate_record)
    return torch.device(request.param)


def trained(name, device, replayed, accumulate=1):
    step = TrainStep(small_model(name), StepSettings(precision="float32", accumulate=accumulate), device)
    step.replayed.enabled = replayed
    losses = [step(crops(device, seed), LABELS.to(device), 1e-4 / (seed + 1)) for seed in range(5)]
    return step.replayed, losses, list(step.model.buffers()), [step.predicted]


@pytest.mark.parametrize(("name", "accumulate"), [("spmcca", 1), ("cta", 2)])
def test_replayed_training_equals_plain_calls(name, accumulate, device):
    (graphed, *found), (_, *expected) = (trained(name, device, on, accumulate) for on in (True, False))
    assert [bool(graph.replay) for graph in graphed.graphs.values()] == [True]
    assert all(distance(a, b) < 1e-3 for a, b in zip(found, expected, strict=True))


def refuses(function, inputs):
    raise RuntimeError("operation not permitted when stream is capturing")


def ignores_new_inputs(function, inputs):
    return lambda: None, function(*inputs)


@pytest.mark.parametrize("record", [refuses, ignores_new_inputs])
def test_a_graph_that_fails_is_left_out_with_a_warning(record, device, monkeypatch):
    monkeypatch.setattr(replay, "record", record)
    with pytest.warns(UserWarning, match="without a CUDA graph"):
        _, *found = trained("spmcca", device, True)
    assert all(
        distance(a, b) < 1e-3 for a, b in zip(found, trained("spmcca", device, False)[1:], strict=True)
    )


def test_inference_keeps_a_few_graphs_and_drops_them_with_the_weights(device):
    model = small_model("cta").to(device)
    run = Inference(model, "float32")
    for batch in (1, 2, 3, 4):
        batches = [[x[:batch] for x in crops(device, seed)] for seed in range(4)]
        for found, images in zip([run(*images) for images in batches], batches, strict=True):
            assert_are_the_plain_angles(found, model, images)
    run(*(x.repeat(2, 1, 1, 1) for x in batches[0]))
    assert len(run.replayed.graphs) == replay.MAX_SHAPES
    model.head.weight.data = -model.head.weight.data
    assert_are_the_plain_angles(run(*batches[0]), model, batches[0])
    assert len(run.replayed.graphs) == 1
