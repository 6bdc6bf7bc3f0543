"""Reader for RetinaFace's `label.txt`: "# name", then one row for each face, with optional landmarks."""

from pathlib import Path

import numpy as np

from unitbox import boxes
from unitbox.datasets.records import Annotations, ImageRecord, Split, read_labelled_image_size
from unitbox.datasets.splitting import SPLIT_ALIASES
from unitbox.datasets.text import Line, read_lines
from unitbox.errors import UnitBoxError

_ROW_FORMAT = "left, top, width and height, optionally followed by five times x, y and a flag, and a blur score"


def read_retinaface(root: Path) -> dict[str, Split]:
    """Read `label.txt` in `root`, `root/SPLIT` or `root/retinaface/SPLIT`. Return {} if there is none."""
    directories = [root, *(parent / name for parent in (root, root / "retinaface") for name in ("train", "val"))]
    splits = {}
    for directory in directories:
        if (path := directory / "label.txt").is_file():
            split_name = SPLIT_ALIASES.get(directory.name, "train")
            splits[split_name] = _read_label_file(path, root, split_name)
    return splits


def _read_label_file(path: Path, root: Path, split_name: str) -> Split:
    candidates = [path.parent / "images", *(base / f"WIDER_{split_name}" / "images" for base in (root, root.parent))]
    image_directory = next((directory for directory in candidates if directory.is_dir()), path.parent)
    blocks: list[tuple[Line, list[Line]]] = []
    for line in read_lines(path):
        if line.text.startswith("#"):
            blocks.append((line, []))
        elif blocks:
            blocks[-1][1].append(line)
        else:
            raise line.create_error('"# " and an image name')
    if not blocks:
        raise UnitBoxError(f"{path}: the file is empty")
    split = Split()
    for name, lines in blocks:
        split.add_record(_parse_record(image_directory, name, lines))
    return split


def _parse_record(image_directory: Path, name: Line, lines: list[Line]) -> ImageRecord:
    rows = np.full((len(lines), 20), -1.0)
    for row, line in zip(rows, lines, strict=True):
        values = line.parse_numbers([4, 19, 20], _ROW_FORMAT)
        row[: len(values)] = values
    points = rows[:, 4:19].reshape(-1, 5, 3)
    landmarks = np.where(points[..., 2:] < 0, np.nan, points[..., :2])
    path = image_directory / name.text[1:].strip().replace("\\", "/")
    labels = Annotations.of(boxes.from_xywh(rows[:, :4]), None, landmarks)
    return ImageRecord(path, *read_labelled_image_size(path, name.location), labels)
