"""What can be counted about the GPU kernels stays at its target, and the counting itself is right."""

import itertools
import json
import subprocess
from pathlib import Path

import pytest
import torch
import typer
from typer.testing import CliRunner

import gazeops
from gazeops import extension
from gazeops.cli import bench_counts
from tests.cuda_host import process

pytest.importorskip("triton")
from gazeops.benchmarks import counts, machine_code
from gazeops.benchmarks.absent_gpu import compiling_for, each_candidate
from gazeops.benchmarks.launch_log import logging_launches
from gazeops.select.launches import pick

pytestmark = [pytest.mark.xdist_group("sm_90"), pytest.mark.usefixtures("unfilled_tensors")]


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    app, path = typer.Typer(), tmp_path_factory.mktemp("counts") / "new" / "counts.json"
    app.command()(bench_counts.counts)
    run = CliRunner().invoke(app, ["--json", str(path)], catch_exceptions=False)
    assert "resident warps" in run.output
    return json.loads(path.read_text())


def test_the_strip_layer_takes_ten_launches(report):
    assert max(row["launches"] for row in report["strip_layer"]) <= 10
    assert not any(row["of_pytorch"] for row in report["strip_layer"])


def criss_cross(report, layout):
    return {tuple(row["shape"]): row for row in report["criss_cross_attention"] if row["layout"] == layout}


def test_criss_cross_has_no_temporary_of_vs_size_in_channels_last_nor_for_large_batches_in_nchw(report):
    large = [criss_cross(report, "NCHW")[16, channels, 112, 112] for channels in (64, 256)]
    for row in [*criss_cross(report, "channels_last").values(), *large]:
        assert row["temporaries_as_large_as_v"] == 0 < row["most_temporary_mb"], row


@pytest.mark.parametrize("layout", counts.LAYOUTS)
@pytest.mark.parametrize("shape", [(2, 512, 97, 97), (1, 512, 129, 257)])
def test_ccnets_backward_gives_every_multiprocessor_two_programs(report, shape, layout):
    assert criss_cross(report, layout)[shape]["fewest_backward_programs"] >= 2 * 132


@pytest.mark.parametrize("widths", ["16/64", "64/64"])
def test_a_backward_candidate_fits_16_warps_without_spills(report, widths):
    rows = [row for row in report["attention_backward"] if widths in row["launch"]]
    assert max(row["resident_warps"] for row in rows if not row["spilled_bytes"]) >= 16


def test_running_statistics_take_no_launch_of_their_own(report):
    assert [(row["norms"] > 0, row["launches"]) for row in report["running_statistics"]] == [(True, 0)] * 2


def test_a_norm_that_pytorch_runs_is_counted(monkeypatch):
    monkeypatch.setattr("gazeops.nn.trunk.kernels_can_track", lambda norm: False)
    assert counts.count_running_statistics("cta").launches > 0


@pytest.mark.skipif(not process.runtime_libraries(), reason="the C++ compiler has no AddressSanitizer")
def test_the_cuda_entry_points_start_as_many_kernels_as_are_counted(tmp_path):
    source, library = Path(__file__).with_name("logged_launches.cpp"), tmp_path / "logged.so"
    flags = [f"-I{process.SHIM}", *process.SOURCE_FLAGS, "-shared", "-fPIC", "-Wl,--no-as-needed"]
    subprocess.run(
        [*process.COMPILER, *flags, source, process.build(process.KERNEL_SOURCES), "-o", library], check=True
    )
    kernels = process.HostKernels(extension.build.__file__, library)
    expected = 0
    shapes = [(16, 512, 14, 14), (16, 64, 8, 64), (16, 64, 8, 65), (16, 64, 8, 129)]
    for shape, (layout, memory_format) in itertools.product(shapes, counts.LAYOUTS.items()):
        log = counts.strip_layer_step(shape, layout)
        expected += log.launches() - len(log.triton)
        layer = gazeops.nn.StripPoolGate(shape[1]).to(memory_format=memory_format)
        x = torch.zeros(shape).bfloat16().to(memory_format=memory_format).requires_grad_()
        with compiling_for(90, kernels):
            out = layer(x)
            out.backward(torch.zeros_like(out))
    assert kernels.log.read().count("launch") == expected > 0


def test_copies_inside_an_op_are_logged_and_views_are_not():
    q = torch.empty(1, 1, 16, 128, dtype=torch.bfloat16)
    with logging_launches() as dense:
        gazeops.attention(*[q[..., :64]] * 3)
    with logging_launches() as strided:
        gazeops.attention(*[q[..., ::2]] * 3)
    assert (dense.launches(), dense.pytorch) == (1, [])
    assert strided.launches() >= 4
    assert strided.bytes_given() > dense.bytes_given() >= 2 * q[..., :64].nbytes


@pytest.mark.parametrize(
    ("warps", "registers", "shared_kb", "resident"),
    [
        (4, 128, 0, 16),
        (4, 129, 0, 12),
        (8, 168, 0, 8),
        (4, 255, 0, 8),
        (4, 32, 56, 16),
        (4, 32, 57, 12),
        (1, 16, 0, 32),
    ],
)
def test_resident_warps(warps, registers, shared_kb, resident):
    assert counts.resident_warps(warps, registers, shared_kb * 1024) == resident


def test_barriers_are_counted_in_the_innermost_loop_with_products():
    barrier = "BAR.SYNC 0x0"
    multiplying = [barrier, "HMMA.16816.F32 R0, R4, R8, R0", barrier, "@P0 BRA 0x10"]
    copying = [barrier, barrier, barrier, "@P1 BRA 0x50"]
    code = machine_code.parse([barrier, *multiplying, *copying, "@P2 BRA 0x0"])
    assert machine_code.barriers_a_turn(code) == 2


def test_each_candidate_reaches_all_of_them_in_as_few_turns_as_the_longest_list_needs():
    x, short, long = torch.empty(0), {"a": 1, "b": 2}, {"a": 3, "b": 4, "c": 5}
    turns = [
        (pick(x, "short", short), pick(x, "long", long), pick(x, "long", long)) for _ in each_candidate()
    ]
    assert turns == [(1, 3, 3), (2, 4, 4), (1, 5, 5)]
