"""The tests of the CPU kernels and fused layers, again on other instruction sets and thread counts."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest

from gazeops import extension

# Our libraries' names, widest first, with torch's.
CAPABILITIES = {"avx512": "avx512", "avx2": "avx2", "baseline": "default"}
NARROWER = list(CAPABILITIES)[list(CAPABILITIES).index(extension.instruction_set) + 1 :]

TESTS = ["ops", "nn", "accelerate/test_swaps.py", "models/test_fast_path.py", "test_attention_layers.py"]
QUICKER = [f"ops/test_{name}.py" for name in ("kernels", "convolution", "norm", "strip_gates")]
# These run a GPU's kernels, or are slow and about the Python around the kernels.
LEFT_OUT = ["triton", "cuda", "gpu", "test_error_rule", "opcheck", "export", "trace", "65536"]
LEFT_OUT += ["test_reference_equals", "test_float64_takes", "test_the_error_names"]  # these run no kernel
LEFT_OUT += ["compil", "inductor"]  # what torch.compile generates is not ours

RUN = """
import sys, pytest, torch
from gazeops import extension
assert extension.instruction_set == sys.argv[1], extension.instruction_set
torch.set_num_threads(int(sys.argv[2]))
sys.exit(pytest.main(sys.argv[3:]))
"""


def run(name, threads, tests, left_out=()):
    expression = f"not ({' or '.join([*LEFT_OUT, *left_out])})"
    chosen = [*(Path(__file__).parent / test for test in tests), "-k", expression]
    result = subprocess.run(
        [
            sys.executable,
            "-c",
            RUN,
            name,
            str(threads),
            "-q",
            "-p",
            "no:cacheprovider",
            "--tb=short",
            *chosen,
        ],
        env=os.environ | {"ATEN_CPU_CAPABILITY": CAPABILITIES[name]},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-1000:]


# Each instruction set takes another thread count, so that three runs cover both.
CPUS = [
    *zip(itertools.chain(NARROWER, itertools.repeat(extension.instruction_set)), (3, 1), strict=False),
    (extension.instruction_set, 64),
]


@pytest.mark.parametrize(("name", "threads"), CPUS)
def test_another_cpu(name, threads, thorough):
    # So many threads are slow on a small machine, and more seeds would reach no other code.
    if threads > 3 or not thorough:
        run(name, threads, ["ops"] if thorough else QUICKER, ["test_seeds"])
    else:
        run(name, threads, TESTS)
