"""Reader for the official FDDB layout."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from unitbox import boxes
from unitbox.datasets.records import Annotations, ImageRecord, Split, read_labelled_image_size
from unitbox.datasets.text import read_blocks, read_lines

FOLDS = tuple(range(1, 11))


@dataclass(frozen=True, eq=False)
class FddbImage:
    """`ellipses` (n, 5) are the two semi-axes, the angle of the first in radians, and the centre."""

    name: str
    fold: int
    path: Path
    width: int
    height: int
    ellipses: np.ndarray


def get_label_path(root: Path, fold: int) -> Path:
    return root / "FDDB-folds" / f"FDDB-fold-{fold:02}-ellipseList.txt"


def read_fddb(root: Path, folds: Iterable[int] = FOLDS) -> list[FddbImage]:
    # The official archive has its year directories at the top level.
    image_directory = root / "originalPics" if (root / "originalPics").is_dir() else root
    images = []
    for fold in folds:
        for name, rows in read_blocks(get_label_path(root, fold), [6], "two semi-axes, angle, x, y and 1"):
            path = image_directory / f"{name.text}.jpg"
            images.append(FddbImage(name.text, fold, path, *read_labelled_image_size(path, name.location), rows[:, :5]))
    return images


def read_image_names(root: Path) -> set[str]:
    """Return the image names of every fold whose label file exists."""
    files = (get_label_path(root, fold) for fold in FOLDS)
    return {line.text for path in files if path.is_file() for line in read_lines(path) if "/" in line.text}


def read_fddb_boxes(root: Path) -> Split:
    split = Split()
    for image in read_fddb(root):
        split.add_record(
            ImageRecord(image.path, image.width, image.height, Annotations.of(compute_bounding_boxes(image.ellipses)))
        )
    return split


def compute_bounding_boxes(ellipses: np.ndarray) -> np.ndarray:
    major_radius, minor_radius, angle = ellipses[:, :3].T
    cos, sin = np.cos(angle), np.sin(angle)
    half_sides = np.column_stack(
        [np.hypot(major_radius * cos, minor_radius * sin), np.hypot(major_radius * sin, minor_radius * cos)]
    )
    return boxes.cxcywh_to_xyxy(ellipses[:, 3:5], 2 * half_sides)
