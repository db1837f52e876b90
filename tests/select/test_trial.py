"""The trial on first use, on planted kernels."""

import contextlib
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import gazeops
from gazeops import extension
from gazeops.select import choice, machine, trial
from gazeops.select.calls import Call
from tests.select.planted import PLANTED, launched

pytestmark = pytest.mark.filterwarnings("error:gazeops")
CPU = torch.device("cpu")


def tensor(*shape):
    return (
        torch.linspace(-3, 3, torch.Size(shape or (2, 3, 7)).numel())
        .view(shape or (2, 3, 7))
        .requires_grad_()
    )


def runs_the_kernel(how, x=None):
    """Makes the call, which must give the right result whoever computes it."""
    x = tensor() if x is None else x
    out = PLANTED(x, how)
    torch.testing.assert_close(
        (out, *torch.autograd.grad(out.sum(), x)), (x.sin(), x.cos()), rtol=0, atol=1e-6
    )
    return "Planted" in out.grad_fn.name()


def outcomes(here):
    return sorted(verdict.outcome for verdict in here.records.all())


def test_a_cpu_keeps_its_fixed_rules_until_it_is_tuned(cache):
    assert runs_the_kernel("slow")
    assert not runs_the_kernel("ruled out")
    assert len(launched) == 1
    assert not cache.exists()


def test_a_winner_is_used_and_the_next_process_needs_no_trial(tuned):
    assert runs_the_kernel("ruled out")
    assert outcomes(tuned) == ["faster", "right"]
    choice.forget()
    launched.clear()
    assert runs_the_kernel("ruled out")
    assert len(launched) == 1


def test_a_loser_is_left_out_without_a_word(tuned):
    assert not runs_the_kernel("slow")
    assert outcomes(tuned) == ["right", "slower"]


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ("wrong", "is wrong: output 0 is off"),
        ("unwritten", "is wrong: output 0 is off by nan"),
        ("wrong gradient", "is wrong: gradient 0 is off"),
        ("uncompilable", "fails: ptxas fatal: out of registers\\. See"),
    ],
)
def test_a_faulty_kernel_is_left_out_and_reported_once(tuned, how, cause):
    with pytest.warns(UserWarning, match=f"PyTorch for planted 2×3×7 float32, because the kernel {cause}"):
        assert not runs_the_kernel(how)
    assert not runs_the_kernel(how, tensor(2, 3, 70))
    choice.forget()
    launched.clear()
    assert not runs_the_kernel(how)
    assert not launched


def test_native_asks_no_trial(tuned):
    with gazeops.use_backend("native"):
        assert runs_the_kernel("slow")
    assert not outcomes(tuned)


def test_a_length_with_a_short_last_tile_gets_its_own_check(tuned):
    assert runs_the_kernel("wrong tail", tensor(2, 3, 230))
    with pytest.warns(UserWarning, match="is wrong"):
        assert not runs_the_kernel("wrong tail", tensor(2, 3, 197))


def test_the_check_has_the_real_sides_and_the_timing_the_real_batch(tuned):
    assert runs_the_kernel("good", tensor(64, 64, 1000))
    assert launched[0] == (32, 64, 1000)
    assert set(launched[1:]) == {(64, 64, 1000)}


def test_sizes_that_keep_changing_take_a_bounded_number_of_trials(tuned, monkeypatch):
    monkeypatch.setattr(choice, "TIMING_SECONDS", 0)
    for length in range(300, 700):
        assert not PLANTED.why_reference(tensor(1 + length % 5, 3, length), "good")
    verdicts = tuned.records.all()
    assert sum(verdict.kernel_ms is not None for verdict in verdicts) == 1
    assert sum(verdict.outcome == "right" for verdict in verdicts) <= 12


def test_an_untimed_size_follows_the_nearest_timed_one(tuned, monkeypatch):
    assert runs_the_kernel("good", tensor(2, 3, 8))
    assert not runs_the_kernel("slow", tensor(2, 3, 800))
    monkeypatch.setattr(choice, "TIMING_SECONDS", 0)
    assert [runs_the_kernel("other", tensor(2, 3, length)) for length in (20, 200)] == [True, False]


@pytest.mark.parametrize(
    "mode",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
        FakeTensorMode,
    ],
    ids=["no_grad", "inference_mode", "autocast", "meta", "fake"],
)
def test_the_callers_modes_and_random_numbers_are_left_alone(tuned, mode):
    before = torch.get_rng_state()
    with mode():
        assert not PLANTED.why_reference(torch.empty(2, 3, 7, device="cpu"), "good")
    assert torch.equal(torch.get_rng_state(), before)
    assert outcomes(tuned) == ["faster", "right"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_first_use_inside_a_checkpoint(tuned, reentrant):
    checkpoint(PLANTED, x := tensor(), "good", use_reentrant=reentrant).sum().backward()
    torch.testing.assert_close(x.grad, x.cos())
    assert set(outcomes(tuned)) == {"faster", "right"}


def test_deterministic_runs_check_but_go_by_no_timing(tuned):
    assert not runs_the_kernel("slow")
    torch.use_deterministic_algorithms(True)
    try:
        assert runs_the_kernel("slow")
        assert not runs_the_kernel("ruled out")
        with pytest.warns(UserWarning, match="is wrong"):
            assert not runs_the_kernel("wrong")
    finally:
        torch.use_deterministic_algorithms(False)
    assert outcomes(tuned) == ["right", "right", "slower", "wrong"]


def test_no_trial_runs_during_graph_capture_but_verdicts_hold(tuned, monkeypatch):
    assert runs_the_kernel("good")
    choice.forget()
    with monkeypatch.context() as patch:
        patch.setattr(choice, "_is_capturing", lambda device: True)
        assert runs_the_kernel("good")
        assert not runs_the_kernel("other")
        assert len(outcomes(tuned)) == 2
    assert runs_the_kernel("other")


def test_a_reference_that_does_not_fit_leaves_the_kernel_checked_and_used(tuned):
    assert runs_the_kernel("greedy reference", tensor(2, 3, 5000))
    assert launched[:2] == [(2, 3, 1024 + 5000 % 64), (2, 3, 256 + 5000 % 64)]
    assert outcomes(tuned) == ["right"]  # with more memory free, PyTorch may yet win


@pytest.mark.parametrize("damage", ["", "[1, 2", '{"a": 1}', "[[1], 2]", "null"])
def test_a_damaged_verdict_is_made_again(tuned, damage):
    assert not runs_the_kernel("slow")
    for path in tuned.records.folder.iterdir():
        path.write_text(damage)
    choice.forget()
    assert not runs_the_kernel("slow")
    assert outcomes(tuned) == ["right", "slower"]


def test_a_cache_that_cannot_be_written_costs_one_trial_a_process(tuned):
    tuned.records.folder.touch()  # a file in the folder's place stops even root
    assert runs_the_kernel("good")
    launched.clear()
    assert runs_the_kernel("good", tensor(2, 3, 6))
    assert len(launched) == 1


@pytest.mark.parametrize("part", ["hardware", "versions", "fingerprint"])
def test_verdicts_are_kept_apart_by_machine_and_versions(tuned, monkeypatch, part):
    owner = extension if part == "fingerprint" else machine
    monkeypatch.setattr(owner, part, lambda *_: {"torch": "9"} if part == "versions" else "another")
    assert machine.Machine(CPU).folder != tuned.folder


def test_verdicts_do_not_outlive_the_launch_settings(tuned):
    assert runs_the_kernel("good")
    tuned.launches = {"forward": "another"}
    assert not outcomes(tuned)


def start_process(how):
    script = "from tests.select.test_trial import *; print(runs_the_kernel(sys.argv[1]))"
    command = [
        sys.executable,
        "-c",
        f"import torch; torch.set_num_threads({torch.get_num_threads()}); {script}",
        how,
    ]
    folders = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[2])]))
    return subprocess.Popen(
        [command[0], "-P", *command[1:]],
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONPATH": folders},
    )


def test_the_next_process_skips_a_kernel_that_killed_one(tuned):
    with start_process("crashing") as process:
        assert process.wait() == 139
    with pytest.warns(UserWarning, match="crashes: a process died during its trial"):
        assert not runs_the_kernel("crashing")
    assert runs_the_kernel("good")


def test_several_processes_at_once(tuned):
    processes = [start_process("good") for _ in range(2)]
    assert [process.communicate()[0] for process in processes] == ["True\n"] * 2
    assert outcomes(tuned) == ["faster", "right"]
    assert len(list(tuned.records.folder.iterdir())) == 2


def test_a_living_process_s_note_and_an_interrupt_condemn_nothing(tuned):
    kind = Call.of("planted", (tensor(), "good")).kind_to_check()
    with contextlib.suppress(KeyboardInterrupt), tuned.records.note(kind):
        assert tuned.records.count_notes() == 1
        assert not tuned.records.killed_a_process(kind)
        raise KeyboardInterrupt
    assert runs_the_kernel("good")


def test_a_kernel_that_takes_the_gpu_with_it_stops_this_process_only(tuned, monkeypatch):
    def finish_work(device):
        if launched:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

    with monkeypatch.context() as patch:
        patch.setattr(trial, "_finish_work", finish_work)
        with pytest.raises(RuntimeError, match=r"illegal memory access.*Start the program again"):
            runs_the_kernel("good")
    choice.forget()
    assert not runs_the_kernel("good")


def test_it_is_the_tensors_gpu_that_is_asked(monkeypatch):
    monkeypatch.setattr(extension, "gpu_problem", lambda toolkit, device: "too old" if device == 0 else None)
    monkeypatch.setattr(
        choice, "decide", lambda op, call, device, timed: trial.Verdict(call, "slower", str(device))
    )
    with FakeTensorMode(), warnings.catch_warnings(action="ignore"):
        reasons = [PLANTED.why_reference(torch.empty(2, 3, device=f"cuda:{i}"), "good") for i in (0, 1)]
    assert reasons == ["too old", "the kernel is slower: cuda:1"]


def test_inside_a_compiled_model_the_peer_is_compiled_and_sizes_stay_dynamic(tuned):
    graphs = []

    def backend(graph, inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes])
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    model = torch.compile(
        lambda x: PLANTED(x, "slow") + PLANTED(x, "wrong"), backend=backend, fullgraph=True, dynamic=True
    )
    with pytest.warns(UserWarning, match="is wrong"):
        model(tensor())
    torch.testing.assert_close(model(x := tensor(4, 5, 90)), 2 * x.sin())
    assert len(graphs) == 1
    assert "gazeops.planted.default" not in graphs[0]
    (timed,) = (verdict for verdict in tuned.records.all() if verdict.kernel_ms)
    assert "for compiled PyTorch" in timed.detail
