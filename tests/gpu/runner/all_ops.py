"""`gazeops bench ops` on many processes: python -m tests.gpu.runner.all_ops JSON WORKERS CASE ...

Compiling the peers takes longer than timing them, and one process compiles one thing at a time.
"""

import multiprocessing
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

from tests.gpu.runner import turns

ROUNDS = 11


def _where():
    from gazeops.benchmarks.machine import default_dtype, device_to_time

    return (device := device_to_time(None)), default_dtype(device)


def _machine():
    from gazeops.benchmarks.machine import measure_machine

    return measure_machine(*_where()), str(_where()[1]).removeprefix("torch.")


def _rows(name, shape):
    import torch

    from gazeops.benchmarks.cases import find_cases
    from gazeops.benchmarks.ops import run_case

    try:
        return run_case(*find_cases([name]), shape, *_where(), ROUNDS)
    finally:
        torch.compiler.reset()
        torch.cuda.empty_cache()


def main(json, workers, *names):
    from gazeops.benchmarks.cases import find_cases
    from gazeops.benchmarks.suite import OpsReport
    from gazeops.models.files import write_atomically

    jobs = [(i, case.name, shape) for case in find_cases(names) for i, shape in enumerate(case.shapes)]
    done, failed = {}, False
    with ProcessPoolExecutor(int(workers), multiprocessing.get_context("spawn"), turns.time_alone) as pool:
        machine = pool.submit(_machine)
        # Each op's first shape goes first, in case time runs out.
        futures = {pool.submit(_rows, *job[1:]): job for job in sorted(jobs, key=lambda job: job[0])}
        for future in as_completed(futures):
            try:
                done[futures[future]] = future.result()
            except Exception:
                print(futures[future], traceback.format_exc())
                failed = True
            report = OpsReport(*machine.result(), [row for job in jobs for row in done.get(job, ())], {})
            write_atomically(Path(json), report.json())
    report.print()
    return failed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
