"""Times a real `gazeops train` in a process of its own: `python -m` on this module is that command."""

import importlib.metadata
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gazeops.train.logs import read_history
from gazeops.train.step import TrainStep

MARK = "first step at"


@dataclass
class Epoch:
    model: str
    image_size: int
    batch: int
    images_per_second: float  # in the second epoch, loading and mirroring included
    data_wait_fraction: float
    first_step_s: (
        float  # from the command to the start of its first step, drawing and caching the faces included
    )


def time_epoch(model: str, image_size: int, batch: int, device: str, steps: int, **options: Any) -> Epoch:
    with tempfile.TemporaryDirectory() as folder:
        out, faces = Path(folder, "run"), max(steps * batch * 5 // 4, 40)  # a fifth are held out
        flags = {"model": model, "data": f"generated:{faces}", "image-size": image_size, "batch-size": batch}
        flags |= {"epochs": 2, "device": device, "out": out}
        command = [sys.executable, "-m", __name__, "train", *(f"--{k}={v}" for k, v in flags.items())]
        command += [f"--set={k}={v}" for k, v in {"pretrained_trunk": "false", **options}.items()]
        began = time.time()
        run = subprocess.run(
            command, capture_output=True, text=True, env=os.environ | {"GAZEOPS_CACHE": folder}
        )
        if run.returncode:
            raise RuntimeError(f"gazeops train failed:\n{run.stderr}")
        first, last = float(run.stdout.partition(MARK)[2].split()[0]), read_history(out)[-1]
    return Epoch(
        model, image_size, batch, last["images_per_second"], last["data_wait_fraction"], first - began
    )


def _train_and_tell() -> None:
    step = TrainStep.__call__

    def first(*arguments: Any) -> Any:
        print(MARK, time.time(), flush=True)
        TrainStep.__call__ = step  # type: ignore[method-assign]
        return step(*arguments)

    TrainStep.__call__ = first  # type: ignore[method-assign, assignment]
    importlib.metadata.entry_points(group="console_scripts")["gazeops"].load()()


if __name__ == "__main__":
    _train_and_tell()
