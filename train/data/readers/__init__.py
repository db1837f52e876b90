"""Recognises a data set's layout from its files."""

from collections.abc import Callable
from pathlib import Path

from gazeops.errors import InputError
from gazeops.train.data.dataset import Dataset
from gazeops.train.data.readers import gaze360, gazehub, generated, mpii, packed, rtgene, table
from gazeops.train.data.readers.text import any_case

type Reader = Callable[[Path], Dataset]

# A file that gives each layout away, and the reader of the folder that holds it.
LAYOUTS: dict[str, Reader] = {
    "labels.csv": lambda folder: table.read(max(folder.glob(any_case("labels.csv")))),
    "Label/**/*.label": gazehub.read,
    "*.label": gazehub.read,
    "metadata.mat": gaze360.read,
    "p[0-9][0-9]/p[0-9][0-9].txt": mpii.read,
    "p[0-9][0-9].mat": packed.read_mpii,
    "s[0-9][0-9][0-9]_glasses/label_combined.txt": rtgene.read,
    f"train/{packed.XGAZE_FILES}": packed.read_xgaze,
    packed.XGAZE_FILES: packed.read_xgaze,
}
NAMED_BY_USERS = ("labels.csv", "Label/**/*.label", "*.label")  # so they may come in capitals


def open_dataset(path: str | Path) -> Dataset:
    """Reads the labels of a folder, a CSV file, a `.label` file, or `generated[:COUNT]`."""
    if str(path).partition(":")[0] == "generated":
        return generated.read(str(path))
    path = Path(path).expanduser()
    if not path.exists():
        raise InputError(f"there is no file or folder {path}")
    if path.is_file():
        if path.suffix.lower() == ".h5":
            return packed.read_xgaze(path)
        return gazehub.read(path) if gazehub.is_label_file(path) else table.read(path)
    if path.name.lower() == "label" and any(path.rglob(gazehub.LABEL_FILES)):
        return gazehub.read(path)
    if reader := reader_of(path):
        return reader(path)
    # An archive usually unpacks into a folder of its own.
    inside = {child: reader for child in sorted(path.iterdir()) if (reader := reader_of(child))}
    if len(inside) == 1:
        child, reader = inside.popitem()
        return reader(child)
    if inside:
        raise InputError(f"{path} holds several data sets; name one of {', '.join(map(str, inside))}")
    raise InputError(
        f"{path} is in no known layout: it has none of {', '.join(LAYOUTS).replace('[0-9]', 'N')}. "
        "For a table with another name, give the file itself."
    )


def reader_of(folder: Path) -> Reader | None:
    for pattern, reader in LAYOUTS.items():
        if any(folder.glob(any_case(pattern) if pattern in NAMED_BY_USERS else pattern)):
            return reader
    return None
