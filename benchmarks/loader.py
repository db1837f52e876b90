"""The cached loader against L2CS-Net's way of loading: `python -m gazeops.benchmarks.loader [--memory]`."""

import multiprocessing
import os
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import typer
from PIL import Image
from torchvision import transforms

from gazeops.models.preprocess import MEAN, STD, FaceInput
from gazeops.train.data import load_crops, open_dataset

FILES, BATCH, ROUNDS = 256, 16, 5
CROP_SIZE, IMAGE_SIZE = 224, 448


def write_set(folder: Path, rows: int) -> Path:
    """A table of JPEG faces like GazeHub's. Its rows name a few files in turn; each row is cached apart."""
    faces = open_dataset(f"generated:{FILES}")
    for row in range(FILES):
        Image.fromarray(faces.cut(row, CROP_SIZE).face).save(folder / f"{row}.jpg", quality=95)
    lines = (f"{row % FILES}.jpg,0,0" for row in range(rows))
    (folder / "labels.csv").write_text("\n".join(["image,yaw_deg,pitch_deg", *lines]))
    return folder


def shuffled(rows: int) -> list[np.ndarray]:
    return np.array_split(np.random.default_rng(0).permutation(rows), rows // BATCH)


def images_per_core_second(rows: int = 2048) -> dict[str, float]:
    """Images for each second of CPU time, all threads counted, with the files in the page cache."""
    with tempfile.TemporaryDirectory() as name, patch.dict(os.environ, GAZEOPS_CACHE=name):
        folder, order = write_set(Path(name), rows), shuffled(rows)
        crops = load_crops(open_dataset(folder), CROP_SIZE)
        steps = [transforms.Resize(IMAGE_SIZE), transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
        transform, on_device = transforms.Compose(steps), FaceInput(IMAGE_SIZE)

        def as_published(batch: np.ndarray) -> torch.Tensor:
            return torch.stack([transform(Image.open(folder / crops.data.name(row))) for row in batch])

        ways: dict[str, Callable[[], int]] = {
            "L2CS-Net's way": lambda: sum(len(as_published(batch)) for batch in order[:4]),
            "cache": lambda: sum(len(batch.face) for batch in crops.batches(order)),
            "cache, resized and normalised on the CPU": lambda: sum(
                len(on_device(batch.face)) for batch in crops.batches(order[:8])
            ),
        }
        rates: dict[str, list[float]] = {way: [] for way in ways}
        for _ in range(ROUNDS):
            for way, load in ways.items():
                began = time.process_time()
                rates[way].append(load() / (time.process_time() - began))
    return {way: statistics.median(values) for way, values in rates.items()}


def peak_megabytes(rows: int, size: int = 112) -> float:
    """The peak resident memory of this process after it has built the cache and read one epoch."""
    with tempfile.TemporaryDirectory() as name, patch.dict(os.environ, GAZEOPS_CACHE=name):
        crops = load_crops(open_dataset(write_set(Path(name), rows)), size)
        assert sum(len(batch.face) for batch in crops.batches(shuffled(rows))) == rows
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def main(memory: bool = False) -> None:
    """Time the loaders; or, with --memory, measure the peak memory (this needs 4 GB of temporary disk)."""
    if memory:
        for rows in (10_000, 100_000):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                print(f"{rows:>7,} images: {fresh.submit(peak_megabytes, rows).result():.0f} MB at the peak")
        return
    torch.set_num_threads(1)
    rates = images_per_core_second()
    peer = next(iter(rates.values()))
    for way, rate in rates.items():
        print(f"{way:<42} {rate:>8,.0f} images a second for each core  {rate / peer:>6.1f}×")


if __name__ == "__main__":
    typer.run(main)
