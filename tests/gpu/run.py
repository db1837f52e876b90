"""Builds, tests and benchmarks gazeops on a real GPU, with no network: python tests/gpu/run.py [STAGE ...]

With no stage, all run in turn; `--list` names them. Any stage runs alone on a fresh machine, because the
script first builds what is missing. Logs and JSON go to $OUT, or else to runs/gpu.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SITE = ROOT / "build/gpu-site"
OUT = Path(os.environ.get("OUT", ROOT / "runs/gpu")).resolve()

# -P keeps the checkout's unbuilt source folder from hiding the installed package.
PYTHON = [sys.executable, "-P"]
GAZEOPS = [*PYTHON, "-c", "from gazeops.cli.main import main; main()"]
PYTEST = [*PYTHON, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-o", "pythonpath=build/gpu-site ."]
FOLDERS = ["tests/ops", "tests/gpu", "tests/nn", "tests/models"]
ON_THE_GPU = "(cuda or test_gpu) and not cuda_host and not cuda_build"
# The sanitizers are slow, so they get only the tests that reach every kernel and tile.
SANITIZED = ["tests/ops/test_kernels.py", "tests/gpu/test_tiles.py", "-n", "8", "-k"]
SANITIZED += [f"{ON_THE_GPU} and (test_accuracy or test_tiles)"]


def sanitize(tool):
    flags = ["--tool", tool, "--error-exitcode", "1", "--target-processes", "all"]
    # Without the caching allocator each tensor is its own allocation, so an overrun cannot land in another.
    return ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", *flags, *PYTEST, *SANITIZED]


def bench(what, name):
    return [*GAZEOPS, "bench", what, "--only", name, "--json", OUT / f"{name}.json"]


def train(model, backend):
    flags = ["--model", model, "--data", "generated:1024", "--epochs", "3", "--set", "pretrained_trunk=false"]
    return [
        "env",
        f"GAZEOPS_BACKEND={backend}",
        *GAZEOPS,
        "train",
        *flags,
        "--out",
        run_folder(model, backend),
    ]


def run_folder(model, backend):
    return SITE.parent / f"gpu-runs/{os.getpid()}-{model}-{backend}"


def compare_losses(model):
    """The two runs start alike and see the same batches, so their losses differ only by rounding."""
    curves = []
    for backend in ("native", "reference"):
        lines = (run_folder(model, backend) / "metrics.jsonl").read_text().splitlines()
        curves.append([json.loads(line)["loss"] for line in lines])
        print(f"{model}, {backend}: losses {curves[-1]}")
    (OUT / f"losses-{model}.json").write_text(json.dumps({"native": curves[0], "reference": curves[1]}))
    return bool(curves[0]) and all(abs(a - b) <= 0.15 * b for a, b in zip(*curves, strict=True))


def stages():
    """Each is a list of commands, and of functions that say whether they passed."""
    listing = "from gazeops.benchmarks.cases import find_cases; print(*(case.name for case in find_cases()))"
    cases = subprocess.check_output([*PYTHON, "-c", listing], text=True).split()
    found = {
        "doctor": [["nvidia-smi"], [*GAZEOPS, "doctor"]],
        "tests": [[*PYTEST, *FOLDERS, "-n", "8", "-k", f"{ON_THE_GPU} and not two_to_the_31"]],
        "tests-huge": [[*PYTEST, "tests/ops", "-k", f"{ON_THE_GPU} and two_to_the_31"]],
        "memcheck": [sanitize("memcheck")],
        "racecheck": [sanitize("racecheck")],
    }
    found |= {f"bench-{name}": [bench("ops", name)] for name in cases}
    for model in ("spmcca", "cta"):
        found |= {f"bench-{job}": [bench("models", job)] for job in (f"{model}-train", f"{model}-infer")}
        runs = [train(model, backend) for backend in ("native", "reference")]
        found[f"train-{model}"] = [*runs, lambda model=model: compare_losses(model)]
    return found


def build():
    """Incremental, so it costs seconds when nothing changed."""
    flags = ["--no-index", "--no-deps", "--no-build-isolation", "--upgrade", "--target", SITE]
    subprocess.run([*PYTHON, "-m", "pip", "install", "-q", *flags, ROOT], check=True)


def run_stage(name, steps, deadline):
    with (OUT / f"{name}.log").open("w") as log:
        for step in steps:
            if callable(step):
                if not step():
                    return "FAILED"
                continue
            limit = ["timeout", "-k", "5", str(max(int(deadline - time.monotonic()), 1))]
            if code := subprocess.run(
                [*limit, *step], stdout=log, stderr=subprocess.STDOUT, cwd=ROOT
            ).returncode:
                return "OUT OF TIME" if code == 124 else "FAILED"
    return "ok"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", nargs="*")
    parser.add_argument("--list", action="store_true", help="name the stages")
    parser.add_argument("--minutes", type=float, default=7.8, help="for each stage, the build included")
    arguments = parser.parse_args()
    started = time.monotonic()
    os.environ |= {"PYTHONPATH": str(SITE), "HF_HUB_OFFLINE": "1"}
    build()
    known = stages()
    if arguments.list:
        return print(*known, sep="\n")
    if unknown := set(arguments.stage) - set(known):
        parser.error(f"no stage is named {', '.join(unknown)}; choose from {', '.join(known)}")
    if subprocess.run([*PYTHON, "-c", "import torch; exit(not torch.cuda.is_available())"]).returncode:
        sys.exit("torch finds no GPU")

    OUT.mkdir(parents=True, exist_ok=True)
    verdicts = {}
    for name in arguments.stage or known:
        verdicts[name] = run_stage(name, known[name], started + 60 * arguments.minutes)
        print(*(OUT / f"{name}.log").read_text().splitlines()[-40:], sep="\n")
        print(f"{name}: {verdicts[name]} after {time.monotonic() - started:.0f} s\n", flush=True)
        started = time.monotonic()
    print(*(f"{name:<44}{verdict}" for name, verdict in verdicts.items()), sep="\n")
    sys.exit(set(verdicts.values()) != {"ok"})


if __name__ == "__main__":
    main()
