"""What each stage runs, the most valuable first. Whatever is timed has the GPU to itself.

A stage takes the folder for its results and one for scratch, and gives groups of steps.
"""

import sys

from tests.gpu.runner.steps import Step

GAZEOPS = [sys.executable, "-c", "from gazeops.cli.main import main; main()"]
# The project's own `pythonpath` would put the checkout, which has no libraries, before the package.
PYTEST = [sys.executable, "-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider", "-o", "pythonpath="]
PYTEST += ["--continue-on-collection-errors"]
TESTS = ["tests/ops", "tests/gpu/test_tiles.py", "tests/nn", "tests/models", "tests/accelerate"]
TESTS += ["tests/test_attention_layers.py"]
ON_THE_GPU = "(cuda or test_gpu.py) and not cuda_host and not cuda_build"
HUGE = "two_to_the_31"

MODELS = ("spmcca", "cta")
EPOCHS = 3  # of the runs whose loss curves are compared
CASES = (
    "criss_cross_attention",
    "packed_attention",
    "window_attention",
    "strip_gate_layer",
    "criss_cross_affinity",
    "criss_cross_aggregate",
    "norm_act",
    "spatial_attention",
    "strip_gate_relu",
    "shifted_window_attention",
    "packed_attention_long_or_single",
)
THE_REST = 3600  # seconds: as long as the stage has


def _apart(scratch, name):
    """Steps that share the GPU time their trials badly, so no other step may use their verdicts."""
    return {"GAZEOPS_CACHE": scratch / f"cache-{name}", "OMP_NUM_THREADS": 2}


def _tests(name, chosen, seconds, workers, paths=TESTS):
    return Step(name, [*PYTEST, *paths, "-n", workers, "-k", chosen], seconds, {"OMP_NUM_THREADS": 1})


def _sanitized(tool):
    sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", 1, "--target-processes", "all"]
    # It is slow, so it gets only the tests that reach every kernel and tile.
    chosen = f"{ON_THE_GPU} and (test_accuracy or test_tiles or masks or test_norm or test_strip_layers)"
    step = _tests(tool, chosen, THE_REST, 7)
    # Without the caching allocator each tensor is its own allocation, so an overrun cannot land in another.
    environment = step.environment | {"PYTORCH_NO_CUDA_MEMORY_CACHING": 1}
    probe = [*sanitizer, sys.executable, "-c", "import torch; torch.ones(1, device='cuda').cpu()"]
    return Step(tool, [*sanitizer, *step.command], THE_REST, environment, requires=probe)


def _train(scratch, name, model, backend, *flags):
    command = [*GAZEOPS, "train", "--model", model, "--set", "pretrained_trunk=false", *flags]
    environment = _apart(scratch, name) | {"GAZEOPS_BACKEND": backend}
    return Step(name, [*command, "--out", scratch / name], 220, environment)


def _timed(results, name, seconds, *command):
    return [Step(name, [*GAZEOPS, *command, "--json", results / f"{name}.json"], seconds)]


def right(results, scratch):
    # Each validation may record a CUDA graph, and 40 are more than torch has streams.
    short = ["--data", "generated:160", "--epochs", 40, "--set", "trunk=resnet18", "--set", "compile=false"]
    return [
        [
            _tests("vit-lengths", "test_vit_lengths", 90, 8, ["tests/ops/test_gpu.py"]),
            Step("card", ["nvidia-smi"], 20),
        ],
        [
            _tests("tests", f"{ON_THE_GPU} and not {HUGE} and not test_vit_lengths", 240, 12),
            _train(scratch, "40-epochs-spmcca", "spmcca", "auto", *short, "--image-size", 112),
            _train(scratch, "40-epochs-cta", "cta", "native", *short),
            Step("doctor", [*GAZEOPS, "doctor"], 220, _apart(scratch, "doctor")),
        ],
        [_tests("tests-huge", f"{ON_THE_GPU} and {HUGE}", 70, 0, ["tests/ops"])],
        [_sanitized("memcheck"), _sanitized("racecheck")],
    ]


def ops(results, scratch):
    every_op = [sys.executable, "-m", "tests.gpu.runner.all_ops", results / "ops.json", 13, *CASES]
    tune = [sys.executable, "-m", "tests.gpu.runner.turns", "tune", "--json", results / "tune.json"]
    one_core = {"OMP_NUM_THREADS": 1, "TORCHINDUCTOR_COMPILE_THREADS": 1}
    # With a cache of its own, tuning leaves the benchmarks to the default settings.
    return [
        [Step("ops", every_op, THE_REST, one_core), Step("tune", tune, THE_REST, _apart(scratch, "tune"))]
    ]


def models(results, scratch):
    ways = {"reference": ("reference", False), "kernels": ("native", False), "compiled": ("native", True)}
    flags = ["--data", "generated:640", "--epochs", EPOCHS]
    training = [
        _train(scratch, f"curve-{model}-{way}", model, backend, *flags, "--set", f"compile={compiled}")
        for model in MODELS
        for way, (backend, compiled) in ways.items()
    ]
    # CTA-Net's benchmark needs most of the card, so it cannot compile beside the others.
    warm = [*GAZEOPS, "bench", "models", "--only", "spmcca-train"]
    compare = [sys.executable, "-m", "tests.gpu.runner.losses", EPOCHS]
    return [
        [*training, Step("warm-spmcca-train", warm, 150, _apart(scratch, "warm"), warms_up=True)],
        [
            Step(
                f"curve-{model}-compared", [*compare, *(scratch / f"curve-{model}-{way}" for way in ways)], 30
            )
            for model in MODELS
        ],
        _timed(results, "quick-train", 110, "bench", "models", "--quick", "--only", "train"),
        _timed(results, "full-spmcca-train", THE_REST, "bench", "models", "--only", "spmcca-train"),
        _timed(results, "quick-infer", 80, "bench", "models", "--quick", "--only", "infer"),
        _timed(results, "full-cta-train", THE_REST, "bench", "models", "--only", "cta-train"),
        _timed(results, "full-infer", THE_REST, "bench", "models", "--only", "infer"),
        _timed(results, "accelerate", THE_REST, "bench", "accelerate"),
    ]


STAGES = {"right": right, "ops": ops, "models": models}
