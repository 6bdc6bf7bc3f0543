"""Reader for YOLO datasets: pairs each image with its text file of rows."""

import os
import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from unitbox.datasets.classes import select_face_classes
from unitbox.datasets.index import DatasetIndex, normalise_unicode
from unitbox.datasets.records import ImageRecord, Split
from unitbox.datasets.yolo_config import read_yolo_config
from unitbox.datasets.yolo_rows import infer_row_format, parse_annotations, read_rows
from unitbox.errors import UnitBoxError
from unitbox.media.files import read_bytes
from unitbox.media.images import read_image_size

_IMAGE_DIRECTORY_NAMES = {"images", "jpegimages"}
_LABEL_DIRECTORY_NAMES = {"labels"}
_ROW_PATTERN = re.compile(rb"(?m)^[ \t]*\S+([ \t]+[-+.\d]\S*){4}")


def has_label_directory(index: DatasetIndex) -> bool:
    # Darknet's converter adds `labels` to a Pascal VOC dataset, whose XML files and split lists are more complete.
    if index.find_by_suffix(".xml") and not any(_is_below(index, path, {"images"}) for path in index.images):
        return False
    return any(_is_below(index, path, _LABEL_DIRECTORY_NAMES) for path in _find_text_files(index))


def has_labels_beside_images(index: DatasetIndex) -> bool:
    image_keys = {_get_pairing_key(path) for path in index.images}
    return any(_get_pairing_key(path) in image_keys for path in _find_text_files(index))


def read_yolo(index: DatasetIndex, classes: Collection[str], config_path: Path | None = None) -> dict[str, Split]:
    config = read_yolo_config(index, config_path)
    label_paths = _pair_label_files(index, config.splits)
    rows_by_image = {path: read_rows(label_path) if label_path else [] for path, label_path in label_paths.items()}
    row_format = infer_row_format([row for rows in rows_by_image.values() for row in rows], config.keypoint_value_count)
    splits = defaultdict(list)
    for path, rows in rows_by_image.items():
        width, height = read_image_size(path)
        labels = parse_annotations(rows, row_format).transform([[width, 0, 0], [0, height, 0]])
        split = config.splits.get(path) or index.get_split(path) or "train"
        splits[split].append((ImageRecord(path, width, height, labels), [row.class_id for row in rows]))
    return select_face_classes(splits, config.class_names, classes, index.root)


def _find_text_files(index: DatasetIndex) -> list[Path]:
    return [path for path in index.find_by_suffix(".txt") if path.name != "classes.txt"]


def _is_below(index: DatasetIndex, path: Path, directory_names: set[str]) -> bool:
    return not directory_names.isdisjoint(map(str.lower, path.relative_to(index.root).parent.parts))


def _pair_label_files(index: DatasetIndex, listed_images: Collection[Path]) -> dict[Path, Path | None]:
    """Map each image of the dataset to its label file, or to None if it is a negative."""
    indexes = [index, *_index_external_directories(index, listed_images)]
    text_paths = list(dict.fromkeys(path for part in indexes for path in _find_text_files(part)))
    mirrored_paths = {_get_pairing_key(path, _LABEL_DIRECTORY_NAMES): path for path in text_paths}
    sibling_paths = {_get_pairing_key(path): path for path in text_paths}
    label_paths: dict[Path, Path | None] = {}
    images_by_label: dict[Path, Path] = {}
    for path in dict.fromkeys([*(path for part in indexes for path in part.images), *listed_images]):
        label_path = mirrored_paths.get(_get_pairing_key(path, _IMAGE_DIRECTORY_NAMES))
        label_paths[path] = label_path = label_path or sibling_paths.get(_get_pairing_key(path))
        if label_path and images_by_label.setdefault(label_path, path) != path:
            raise UnitBoxError(f"{label_path}: could belong to {images_by_label[label_path]} or {path}")
    # An orphan label means that its image was renamed or lost. A renamed image would be trained on as background.
    labelled_directories = {path.parent for path in images_by_label.values()}
    for path in text_paths:
        if path in images_by_label:
            continue
        is_external = not path.is_relative_to(index.root)
        is_expected = (
            is_external or path.parent in labelled_directories or _is_below(index, path, _LABEL_DIRECTORY_NAMES)
        )
        if is_expected and _ROW_PATTERN.search(read_bytes(path).replace(b"\0", b"")):
            raise UnitBoxError(f"{path}: the image of this label file is missing")
    if listed_images:
        return {path: label_paths[path] for path in listed_images}
    return {
        path: label_path
        for path, label_path in label_paths.items()
        if path.parent in labelled_directories or _is_below(index, path, _IMAGE_DIRECTORY_NAMES)
    }


def _index_external_directories(index: DatasetIndex, listed_images: Collection[Path]) -> list[DatasetIndex]:
    """Index the image and label directories of the `listed_images` that are outside `index`."""
    directories = set()
    for path in set(listed_images).difference(index.images):
        directories |= {path.parent, _replace_last_directory(path, _IMAGE_DIRECTORY_NAMES, "labels").parent}
    return [DatasetIndex(directory) for directory in sorted(directories) if os.path.isdir(directory)]  # noqa: PTH112


def _get_pairing_key(path: Path, directory_names: Collection[str] = ()) -> str:
    """Return `path` without its suffix and its last directory in `directory_names`."""
    return normalise_unicode(str(_replace_last_directory(path, directory_names, "\0")).removesuffix(path.suffix))


def _replace_last_directory(path: Path, directory_names: Collection[str], replacement: str) -> Path:
    parts = path.parts
    for position in reversed(range(len(parts) - 1)):
        if parts[position].lower() in directory_names:
            return Path(*parts[:position], replacement, *parts[position + 1 :])
    return path
