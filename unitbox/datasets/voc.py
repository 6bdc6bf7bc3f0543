"""Reader for Pascal VOC: one XML file for each image."""

import math
import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from unitbox.datasets.classes import RecordWithClasses, check_pixel_coordinates, select_face_classes
from unitbox.datasets.index import DatasetIndex, check_declared_size
from unitbox.datasets.records import Annotations, ImageRecord, Split, enclose_rotated_boxes, read_labelled_image_size
from unitbox.datasets.splitting import SPLIT_ALIASES, assign_disjoint_splits
from unitbox.datasets.text import Line, read_lines
from unitbox.errors import UnitBoxError
from unitbox.media.files import read_bytes
from unitbox.media.images import read_image_size

_BOX_FIELDS = ("bndbox/xmin", "bndbox/ymin", "bndbox/xmax", "bndbox/ymax")
_CVAT_ROTATION_FIELD = "attributes/attribute[name='rotation']/value"
_SPLITS_BY_LIST_NAME = {**SPLIT_ALIASES, "trainval": "trainval", "default": "trainval"}


def find_label_files(index: DatasetIndex) -> list[Path]:
    return index.find_by_suffix(".xml")


def read_voc(index: DatasetIndex, classes: Collection[str]) -> dict[str, Split]:
    images: dict[Path, RecordWithClasses] = {}
    for label_path in find_label_files(index):
        record, class_ids = _read_label_file(index, label_path)
        if record.path in images:
            raise UnitBoxError(f"{label_path}: {record.path} has more than one label file")
        images[record.path] = record, class_ids
    check_pixel_coordinates(list(images.values()), index.root, "Pascal VOC")
    # An unlabelled image beside labelled ones is a negative. Other directories may contain masks or visualisations.
    labelled_directories = {path.parent for path in images}
    listed_splits = _read_split_lists(index)
    has_training_list = "train" in listed_splits.values()
    splits = defaultdict(list)
    for path in sorted({path for path in index.images if path.parent in labelled_directories} | listed_splits.keys()):
        if has_training_list and path not in listed_splits:
            continue
        split = listed_splits.get(path) or index.get_split(path) or "train"
        splits[split].append(images.get(path) or (ImageRecord(path, *read_image_size(path), Annotations.of()), []))
    return select_face_classes(splits, {}, classes, index.root)


def _read_split_lists(index: DatasetIndex) -> dict[Path, str]:
    """Read `ImageSets`. Per-class lists, such as `face_val.txt`, are used only if there is no general list."""
    list_paths = [path for path in index.find_by_suffix(".txt") if "imagesets" in map(str.lower, path.parts)]
    list_paths = [path for path in list_paths if path.parent.name.lower() == "main"] or list_paths
    list_paths = [path for path in list_paths if path.stem.lower() in _SPLITS_BY_LIST_NAME] or list_paths
    images_by_split: dict[str, list[Path]] = defaultdict(list)
    for path in list_paths:
        if split := _SPLITS_BY_LIST_NAME.get(re.split("[_-]", path.stem.lower().rstrip("0123456789"))[-1]):
            images_by_split[split] += [_find_listed_image(index, line) for line in read_lines(path)]
    return assign_disjoint_splits({"train": images_by_split.pop("trainval", []), **images_by_split})


def _find_listed_image(index: DatasetIndex, line: Line) -> Path:
    try:
        return index.find_image(line.text, line.path, line.location)
    except UnitBoxError:
        # A per-class list appends a presence flag to each name.
        return index.find_image(re.sub(r"\s+(-?1|0)$", "", line.text), line.path, line.location)


def _read_label_file(index: DatasetIndex, path: Path) -> RecordWithClasses:
    try:
        tree = ElementTree.fromstring(read_bytes(path).lstrip())
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise UnitBoxError(f"{path}: not valid XML: {error}") from error
    if tree.tag != "annotation":
        raise UnitBoxError(f"{path}: not a Pascal VOC label file: the root element is <{tree.tag}>, not <annotation>")
    try:
        # The label file's own name takes precedence, because <filename> is stale after files are renamed.
        image_path = index.find_image(f"{path.parent.name}/{path.stem}.*", path, str(path), index.get_split(path))
    except UnitBoxError:
        name = (tree.findtext("filename") or path.stem).strip()
        name = name if "/" in name else f"{path.parent.name}/{name}"
        image_path = index.find_image(name, path, str(path), index.get_split(path))
    size = read_labelled_image_size(image_path, str(path))
    declared_size = _parse_number(tree, "size/width", path, 0), _parse_number(tree, "size/height", path, 0)
    check_declared_size(str(path), declared_size, size)
    objects = tree.findall("object")
    xyxy = np.reshape([[_parse_number(entry, field, path) for field in _BOX_FIELDS] for entry in objects], (-1, 4))
    xyxy = enclose_rotated_boxes(xyxy, [_parse_number(entry, _CVAT_ROTATION_FIELD, path, 0) for entry in objects])
    ignored = [(entry.findtext("difficult") or "").strip().lower() in ("1", "true") for entry in objects]
    class_ids = [(entry.findtext("name") or "face").strip() for entry in objects]
    return ImageRecord(image_path, *size, Annotations.of(xyxy, ignored)), class_ids


def _parse_number(element: ElementTree.Element, field: str, path: Path, default: float = math.nan) -> float:
    text = (element.findtext(field) or "").strip()
    try:
        value = float(text or default)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise UnitBoxError(f"{path}: expected a number in {field}, found {text!r}")
    return value
