"""Dataset readers. The layout of the dataset root selects the reader, and every reader returns `Split` objects."""

import hashlib
import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np

from unitbox.datasets import coco, fddb, retinaface, voc, wider, yolo
from unitbox.datasets.index import DatasetIndex, normalise_unicode
from unitbox.datasets.records import Annotations, ImageRecord, Split, select_faces_with_landmarks
from unitbox.datasets.splitting import SPLIT_CHOICES
from unitbox.errors import UnitBoxError
from unitbox.media.images import read_image_size

__all__ = [
    "Annotations",
    "ImageRecord",
    "Split",
    "read_evaluation_split",
    "read_negatives",
    "read_splits",
    "read_training_splits",
]

_VALIDATION_FRACTION = 0.2
_MAX_VALIDATION_IMAGES = 1000
_DEFAULT_SEED = 0  # The default of a recipe's `seed`, so that evaluation holds out the same images as training.


def read_splits(
    root: Path, classes: Collection[str] = (), required_split: str | None = None, *, landmarks: bool = False
) -> dict[str, Split]:
    """Read the dataset at `root` into its "train", "val" and "test" splits, omitting empty ones.

    If `required_split` exists, a reader may skip the others. If `landmarks` is true, keep only the faces that have all
    five landmarks.
    """
    if landmarks:
        return _filter_by_landmarks(retinaface.read_retinaface(root) or read_splits(root, classes), root)
    if root.is_file() and root.suffix in (".yaml", ".yml"):
        return yolo.read_yolo(DatasetIndex(root.parent), classes, root)
    if not root.is_dir():
        raise UnitBoxError(f"{root}: no such directory")
    if names := [name for name in ("train", "val") if wider.has_split(root, name)]:
        return {name: wider.read_wider(root, name) for name in ([required_split] if required_split in names else names)}
    if fddb.get_label_path(root, 1).parent.is_dir():
        return {"test": fddb.read_fddb_boxes(root)}
    index = DatasetIndex(root)
    for has_layout, read_layout in (
        (yolo.has_label_directory, yolo.read_yolo),
        (coco.find_label_files, coco.read_coco),
        (voc.find_label_files, voc.read_voc),
        (yolo.has_labels_beside_images, yolo.read_yolo),
    ):
        if has_layout(index):
            return read_layout(index, classes)
    if splits := retinaface.read_retinaface(root):
        return splits
    raise UnitBoxError(
        f"{root}: contains no labels in the WIDER FACE, RetinaFace, YOLO, COCO or Pascal VOC layout "
        "(see data/README.md)"
    )


def read_evaluation_split(
    root: Path,
    classes: Collection[str] = (),
    validation_image_hashes: str = "",
    *,
    split: str | None = None,
    landmarks: bool = False,
) -> tuple[str, Split]:
    """Return the name and images of `split`. None selects the first of val, test and held-out that exists.

    A dataset without a validation split has its training images divided into "train" and "held-out", which then stands
    for "val". The held-out images are those in `validation_image_hashes`, or else those that training holds out by
    default.
    """
    if split not in (None, *SPLIT_CHOICES):
        raise UnitBoxError(f"split must be one of {', '.join(SPLIT_CHOICES)}, got {split!r}")
    splits = read_splits(root, classes, "val" if split in (None, "val") else None, landmarks=landmarks)
    if not splits:
        raise UnitBoxError(f"{root}: the labels list no images")
    if split == "all":
        return split, Split.concatenate(list(splits.values()))
    if "train" in splits and "val" not in splits:
        splits["train"], splits["held-out"] = _hold_out_validation(
            splits["train"], _DEFAULT_SEED, validation_image_hashes
        )
    for name in {None: ("val", "test", "held-out"), "val": ("val", "held-out")}.get(split, (split,)):
        if name in splits and splits[name].records:
            return name, splits[name]
    raise UnitBoxError(f"{root}: has no {split} split; use split 'all' to score every image")


def read_training_splits(
    root: Path, classes: Collection[str], seed: int, *, landmarks: bool = False
) -> tuple[Split, Split, str]:
    """Return the training split, the validation split and `validation_image_hashes`.

    If the dataset has no validation split, one is sampled with `seed`. Otherwise the hashes are empty.
    """
    splits = read_splits(root, classes, landmarks=landmarks)
    if "train" not in splits:
        raise UnitBoxError(f"{root}: has no training split")
    if "val" in splits:
        training, validation, hashes = splits["train"], splits["val"], ""
    else:
        training, validation = _hold_out_validation(splits["train"], seed)
        hashes = " ".join(_compute_image_hash(record.path) for record in validation.records)
    for name, split in (("training", training), ("validation", validation)):
        if not any(len(record.labels.faces) for record in split.records):
            raise UnitBoxError(f"{root}: the {name} images contain no face; at least two images with faces are needed")
    return training, validation, hashes


def read_negatives(root: Path) -> Split:
    """Read a directory of images without faces."""
    records = [ImageRecord(path, *read_image_size(path), Annotations.of()) for path in DatasetIndex(root).images]
    if not records:
        raise UnitBoxError(f"{root}: contains no images")
    return Split(records)


def _filter_by_landmarks(splits: dict[str, Split], root: Path) -> dict[str, Split]:
    filtered = {}
    for name, split in splits.items():
        records = [replace(record, labels=select_faces_with_landmarks(record.labels)) for record in split.records]
        if records := [record for record in records if len(record.labels.xyxy)]:
            filtered[name] = Split(records)
    if not filtered:
        raise UnitBoxError(f"{root}: no face has five landmarks, as in RetinaFace's label.txt or YOLO pose rows")
    return filtered


def _hold_out_validation(split: Split, seed: int, validation_image_hashes: str = "") -> tuple[Split, Split]:
    """Divide `split` into training and validation: by `validation_image_hashes` if any matches, or else by `seed`."""
    records = sorted(split.records, key=lambda record: record.path)
    hashes = set(validation_image_hashes.split())
    validation = {record for record in records if hashes and _compute_image_hash(record.path) in hashes}
    if not validation:
        shuffled = [records[index] for index in np.random.default_rng(seed).permutation(len(records))]
        shuffled.sort(key=lambda record: not len(record.labels.faces))  # Stratify by whether an image has faces.
        validation = set(shuffled[:: max(round(1 / _VALIDATION_FRACTION), len(records) // _MAX_VALIDATION_IMAGES)])
    return (
        Split([record for record in records if record not in validation], split.correction_counts),
        Split([record for record in records if record in validation]),
    )


def _compute_image_hash(path: Path) -> str:
    """Hash the file name and size, which survive moving the dataset. Model metadata stores the result."""
    return hashlib.sha256(os.fsencode(f"{normalise_unicode(path.name)} {path.stat().st_size}")).hexdigest()[:12]
