"""GazeHub's preprocessed sets: `Label/*.label` beside `Image/`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gazeops.errors import InputError
from gazeops.train.data.dataset import SPLITS, Dataset, Labels, place
from gazeops.train.data.readers.ready import ReadyCrops
from gazeops.train.data.readers.text import fields_of, image_path, number

NAMES = {"gaze360": "Gaze360", "mpiifacegaze": "MPIIFaceGaze", "rtgene": "RT-GENE", "ethxgaze": "ETH-XGaze"}
RTGENE_SPLITS = {"train1": "fold0", "train2": "fold1", "train3": "fold2", "valid": "val"}
SPLITS_BY_FILE = {"rtgene": RTGENE_SPLITS, "mpiifacegaze": {f"p{n:02d}": "" for n in range(100)}}
USUAL_SPLITS = {name: name for name in SPLITS} | {"valid": "val"}
MPII_NOTE = (
    "These are GazeHub's labels, which scale the gaze vector with the image (S·R). They differ by degrees "
    "from those of the raw set and the normalised release (R alone), so the errors are not comparable."
)


class Row(NamedTuple):
    line: int
    face: str
    eyes: tuple[str, ...]
    origin: str
    angles: list[float]


def read(path: Path) -> Dataset:
    """`path` is the set's folder, its `Label` folder, or one `.label` file."""
    root, files = locate(path)
    families = {family_of(file) for file in files}
    if len(families) > 1:
        raise InputError(f"the label files of {path} belong to different sets: {', '.join(sorted(families))}")
    family = families.pop()
    splits, notes = choose_files(family, files, path.is_file())
    images = root / "Image" if (root / "Image").is_dir() else root
    source = ReadyCrops(str(images.resolve()), camera_normalised=family in ("mpiifacegaze", "ethxgaze"))
    labels = Labels()
    # RT-GENE's train/ files repeat the rows of its test/ files, and add the inpainted pictures.
    testable = {file: family != "rtgene" or file.parent.name != "train" for file in splits}
    seen: set[str] = set()
    for file in sorted(splits, key=lambda file: not testable[file]):
        label_file = str(file)
        prefix = f"{file.stem}/" if family == "ethxgaze" and (images / file.stem).is_dir() else ""
        for row in rows_of(file):
            if family == "rtgene":
                if row.face in seen:
                    continue
                seen.add(row.face)
            train_only = family == "rtgene" and ("inpainted" in row.face or not testable[file])
            labels.add(
                label_file, row.line, row.angles, person_of(family, file, row), splits[file], train_only
            )
            source.faces.append(prefix + row.face.removeprefix(prefix))
            if row.eyes:
                # RT-GENE names the eyes from the person's side.
                source.eyes.append(row.eyes[::-1] if family == "rtgene" else row.eyes)
    if family == "mpiifacegaze":
        notes.append(MPII_NOTE)
    return labels.dataset(path, f"{NAMES[family]} (GazeHub)", family, source, notes)


def locate(path: Path) -> tuple[Path, list[Path]]:
    """The set's folder and the label files to read."""
    if (path / "Label").is_dir():
        path = path / "Label"
    files = [path] if path.is_file() else sorted(path.rglob("[!.]*.label"))
    if not files:
        raise InputError(f"{path} has no .label files")
    above = files[0].absolute().parents
    return next((folder.parent for folder in above if folder.name == "Label"), above[0]), files


def header_of(file: Path) -> list[str]:
    return [name.lower() for name in next(fields_of(file), (0, []))[1]]


def family_of(file: Path) -> str:
    columns = set(header_of(file))
    if {"face", "cam_index"} <= columns:
        return "ethxgaze"
    if not {"face", "origin", "2dgaze"} <= columns:
        raise InputError(f"{file} does not start with a GazeHub header, which has Face, Origin and 2DGaze")
    return "mpiifacegaze" if "whicheye" in columns else "rtgene" if "2dhead" in columns else "gaze360"


def choose_files(family: str, files: list[Path], named: bool) -> tuple[dict[Path, str], list[str]]:
    """The split of each file that belongs to the protocol, and notes on the others."""
    known = SPLITS_BY_FILE.get(family, USUAL_SPLITS)
    splits, notes = {}, []
    for file in files:
        if family == "ethxgaze" and "gaze" not in header_of(file):
            notes.append(f"{file.name} has no gaze labels and is left out.")
        elif file.stem in known or named:
            splits[file] = known.get(file.stem, "")
        else:
            notes.append(f"{file.name} is not part of the protocol and is left out.")
    if family == "ethxgaze" and "test" not in splits.values():
        splits = dict.fromkeys(splits, "")  # its test labels are not public, so people get held out
    return splits, notes


def rows_of(file: Path) -> Iterator[Row]:
    header = header_of(file)
    column = "2dgaze" if "2dgaze" in header else "gaze"
    for line, fields in fields_of(file):
        if [field.lower() for field in fields] == header:
            continue
        if len(fields) != len(header):
            raise InputError(f"{place(file, line)}: {len(fields)} fields under {len(header)} columns")
        cells = dict(zip(header, fields, strict=True))
        angles = [number(text, "the gaze", file, line) for text in cells[column].split(",")]
        if len(angles) != 2:
            raise InputError(f"{place(file, line)}: the gaze is {cells[column]!r}, not two angles")
        has_eyes = "left" in cells and "right" in cells
        yield Row(
            line,
            image_path(cells["face"], file, line),
            tuple(image_path(cells[side], file, line) for side in ("left", "right") if has_eyes),
            cells.get("origin", cells["face"]).replace("\\", "/"),
            angles[::-1] if column == "gaze" else angles,  # ETH-XGaze has the pitch first
        )


def person_of(family: str, file: Path, row: Row) -> str:
    if family == "mpiifacegaze":
        return file.stem
    if family == "rtgene" and (match := re.search(r"s\d{3}", f"{row.origin} {row.face}")):
        return match[0]
    if family == "gaze360":  # rec_000/head/000012/000345.jpg
        return "/".join(row.origin.split("/")[-4:-1:2])
    return row.origin.rpartition("/")[0]
