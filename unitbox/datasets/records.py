"""The label types that every reader returns."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from unitbox import boxes
from unitbox.errors import UnitBoxError
from unitbox.media.images import read_image_size

_MIRRORED_POINTS = [1, 0, 2, 4, 3]


@dataclass(frozen=True, eq=False, slots=True)
class Annotations:
    """Boxes `xyxy` (n, 4), of which the `ignored` (n,) are neither face nor background.

    `landmarks` (n, 5, 2) are NaN where they are not known.
    """

    xyxy: np.ndarray
    ignored: np.ndarray
    landmarks: np.ndarray | None = None

    @classmethod
    def of(cls, xyxy: Any = (), ignored: Any = None, landmarks: np.ndarray | None = None) -> "Annotations":
        with np.errstate(over="ignore"):
            xyxy = np.asarray(xyxy, np.float32).reshape(-1, 4)
        return cls(xyxy, np.zeros(len(xyxy), bool) if ignored is None else np.asarray(ignored, bool), landmarks)

    @classmethod
    def concatenate(cls, parts: Sequence["Annotations"]) -> "Annotations":
        """Concatenate the boxes of `parts`, dropping their landmarks."""
        return cls(np.concatenate([part.xyxy for part in parts]), np.concatenate([part.ignored for part in parts]))

    @property
    def faces(self) -> np.ndarray:
        return self.xyxy[~self.ignored]

    def transform(self, matrix: Any) -> "Annotations":
        """Apply the affine `matrix` (2, 3). A rotated box becomes the bounding box of its inscribed ellipse."""
        matrix = np.asarray(matrix, float)
        linear, shift = matrix[:, :2].T, matrix[:, 2]
        xyxy = boxes.cxcywh_to_xyxy(
            boxes.get_box_centres(self.xyxy) @ linear + shift, np.sqrt(boxes.get_box_sizes(self.xyxy) ** 2 @ linear**2)
        )
        landmarks = None if self.landmarks is None else self.landmarks @ linear + shift
        if landmarks is not None and matrix[0, 0] * matrix[1, 1] < matrix[0, 1] * matrix[1, 0]:
            landmarks = landmarks[:, _MIRRORED_POINTS]
        return Annotations(xyxy.astype(np.float32), self.ignored, landmarks)

    def __getitem__(self, index: np.ndarray | slice) -> "Annotations":
        return Annotations(
            self.xyxy[index], self.ignored[index], None if self.landmarks is None else self.landmarks[index]
        )


@dataclass(frozen=True, eq=False, slots=True)
class ImageRecord:
    """An image file and its labels, in upright pixels."""

    path: Path
    width: int
    height: int
    labels: Annotations


@dataclass
class Split:
    """Records, and the number of boxes that each kind of correction affected."""

    records: list[ImageRecord] = field(default_factory=list)
    correction_counts: Counter[str] = field(default_factory=Counter)

    @classmethod
    def concatenate(cls, parts: Sequence["Split"]) -> "Split":
        records = [record for part in parts for record in part.records]
        return cls(records, sum((part.correction_counts for part in parts), Counter[str]()))

    def add_record(self, record: ImageRecord) -> None:
        """Append `record`, clipping its boxes to the image and dropping empty and duplicate ones."""
        xyxy = record.labels.xyxy
        clipped = boxes.clip(xyxy, record.width, record.height)
        has_area = (boxes.get_box_sizes(clipped) > 0).all(axis=1)
        is_first = np.zeros(len(xyxy), bool)
        is_first[np.unique(clipped, axis=0, return_index=True)[1]] = True
        keep_mask = has_area & is_first
        self.correction_counts["dropped as empty or outside the image"] += int((~has_area).sum())
        self.correction_counts["dropped as duplicates"] += int((has_area & ~is_first).sum())
        self.correction_counts["clipped to the image"] += int(
            (keep_mask & (abs(clipped - xyxy) > 0.01).any(axis=1)).sum()
        )
        self.records.append(replace(record, labels=replace(record.labels, xyxy=clipped)[keep_mask]))

    def format_summary(self) -> str:
        faces = [len(record.labels.faces) for record in self.records]
        ignored = sum(int(record.labels.ignored.sum()) for record in self.records)
        counts = {"ignored": ignored, **self.correction_counts}
        details = "".join(f", {count} {reason}" for reason, count in counts.items() if count)
        return f"{len(faces)} images ({faces.count(0)} without faces), {sum(faces)} faces{details}"


def read_labelled_image_size(image: Path, location: str) -> tuple[int, int]:
    """Return the upright size of `image`. An error is prefixed with `location`, the label that refers to it."""
    try:
        return read_image_size(image)
    except UnitBoxError as error:
        raise UnitBoxError(f"{location}: {error}") from error


def enclose_rotated_boxes(xyxy: np.ndarray, degrees: Sequence[float]) -> np.ndarray:
    """Return the axis-aligned boxes (n, 4) that enclose `xyxy` after each is rotated about its centre by `degrees`."""
    if not any(degrees):
        return xyxy
    angles = np.radians(degrees)[:, None]
    sizes = boxes.get_box_sizes(xyxy)
    rotated_sizes = sizes * abs(np.cos(angles)) + sizes[:, ::-1] * abs(np.sin(angles))
    return boxes.cxcywh_to_xyxy(boxes.get_box_centres(xyxy), rotated_sizes)


def select_faces_with_landmarks(labels: Annotations) -> Annotations:
    """Return the faces that are not ignored and have all five landmarks."""
    if labels.landmarks is None:
        return Annotations.of(landmarks=np.zeros((0, 5, 2)))
    return labels[~labels.ignored & np.isfinite(labels.landmarks).all(axis=(1, 2))]
