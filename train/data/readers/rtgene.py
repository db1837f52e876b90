"""RT-GENE as downloaded: `sNNN_glasses/label_combined.txt` and the original and inpainted crops."""

import re
from collections.abc import Iterator
from pathlib import Path

from gazeops.errors import InputError
from gazeops.train.data.dataset import Dataset, Labels, place
from gazeops.train.data.readers.ready import ReadyCrops
from gazeops.train.data.readers.text import fields_of, number

PEOPLE = {"fold0": (1, 2, 8, 10), "fold1": (3, 4, 7, 9), "fold2": (5, 6, 11, 12, 13), "val": (14, 15, 16)}
SPLIT_OF = {f"s{person:03d}": split for split, people in PEOPLE.items() for person in people}
# Index, head yaw and pitch, gaze yaw and pitch, time.
ROW = re.compile(r"(\d{1,9}),\[[^][,]*,[^][,]*\],\[([^][,]*),([^][,]*)\],[^][,]*")


def read(root: Path) -> Dataset:
    labels, source, notes = Labels(), ReadyCrops(str(root.resolve())), []
    not_inpainted = 0
    for file in sorted(root.glob("s[0-9][0-9][0-9]_glasses/label_combined.txt")):
        folder, label_file = file.parent.name, str(file)
        person = folder.removesuffix("_glasses")
        if person not in SPLIT_OF:
            notes.append(f"{folder} is in none of the three folds and is left out.")
            continue
        split = SPLIT_OF[person]
        rows = list(rows_of(file))
        if not rows:
            raise InputError(f"{file} has no rows")
        for line, index, angles in rows:
            for kind in ("original",) if split == "val" else ("original", "inpainted"):
                # The set names the eyes from the person's side, so its right eye is on the image's left.
                face, *eyes = (
                    f"{folder}/{kind}/{part}/{part}_{index:06d}_rgb.png" for part in ("face", "right", "left")
                )
                if kind == "inpainted" and not (root / face).exists():
                    not_inpainted += 1
                    continue
                labels.add(label_file, line, angles, person, split, train_only=kind == "inpainted")
                source.faces.append(face)
                source.eyes.append(tuple(eyes))
    if not_inpainted:
        notes.append(f"{not_inpainted:,} rows have no inpainted picture, so only their original is used.")
    return labels.dataset(root, "RT-GENE (raw)", "rtgene", source, notes)


def rows_of(file: Path) -> Iterator[tuple[int, int, list[float]]]:
    """Each row's line, picture index and gaze."""
    for line, fields in fields_of(file):
        match = ROW.fullmatch("".join(fields))
        if not match:
            raise InputError(
                f"{place(file, line)}: expected index, [head yaw, pitch], [gaze yaw, pitch], time"
            )
        yield line, int(match[1]), [number(text, "the gaze", file, line) for text in match.groups()[1:]]
