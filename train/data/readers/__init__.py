"""Recognises a data set's layout from its files."""

from pathlib import Path

from gazeops.train.data.dataset import Dataset
from gazeops.train.data.readers import generated, table


def open_dataset(path: str | Path) -> Dataset:
    if str(path).partition(":")[0] == "generated":
        return generated.read(str(path))
    path = Path(path)
    return table.read(path / "labels.csv" if path.is_dir() else path)
