"""Reader for COCO JSON."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from unitbox import boxes
from unitbox.datasets.classes import RecordWithClasses, check_pixel_coordinates, select_face_classes
from unitbox.datasets.index import DatasetIndex, check_declared_size
from unitbox.datasets.records import Annotations, ImageRecord, Split, enclose_rotated_boxes, read_labelled_image_size
from unitbox.datasets.splitting import infer_splits
from unitbox.errors import UnitBoxError
from unitbox.media.documents import parse_json
from unitbox.media.files import read_bytes, read_text
from unitbox.media.images import read_orientation


def find_label_files(index: DatasetIndex) -> list[Path]:
    """Return the box annotation files, skipping COCO's caption, keypoint and image-list files."""
    paths = []
    for path in index.find_by_suffix(".json"):
        # Without its zero bytes a UTF-16 file matches here, and `read_text` then reports its encoding.
        content = read_bytes(path).replace(b"\0", b"")
        has_no_boxes = b'"bbox"' not in content and (b'"caption"' in content or path.name.startswith("image_info"))
        instances_path = path.with_name(path.name.replace("person_keypoints", "instances"))
        is_duplicate = instances_path != path and instances_path.exists()
        if b'"images"' in content and not has_no_boxes and not is_duplicate:
            paths.append(path)
    return paths


def read_coco(index: DatasetIndex, classes: Collection[str]) -> dict[str, Split]:
    splits: dict[str, list[RecordWithClasses]] = defaultdict(list)
    class_names: dict[str, str] = {}
    label_paths_by_image: dict[Path, Path] = {}
    label_paths = find_label_files(index)
    splits_by_stem = infer_splits(path.stem for path in label_paths)
    for path in label_paths:
        content = parse_json(read_text(path), str(path))
        split = splits_by_stem.get(path.stem) or index.get_split(path)
        try:
            images = list(_parse_images(index, path, content, split))
            used_ids = {class_id for _, class_ids in images for class_id in class_ids}
            categories = _parse_categories(content.get("categories", []), used_ids)
        except UnitBoxError:
            raise
        except KeyError as error:
            raise UnitBoxError(f"{path}: invalid COCO labels: an entry lacks the key {error}") from error
        except (TypeError, ValueError, AttributeError, OverflowError) as error:
            raise UnitBoxError(f"{path}: invalid COCO labels: {error}") from error
        check_pixel_coordinates(images, path, "COCO")
        for class_id, name in categories.items():
            if class_names.setdefault(class_id, name) != name:
                raise UnitBoxError(
                    f"{path}: category {class_id} is {name!r}, but {class_names[class_id]!r} in another label file"
                )
        for record, class_ids in images:
            if first_path := label_paths_by_image.get(record.path):
                raise UnitBoxError(f"{path}: {record.path} is listed twice, the first time in {first_path}")
            label_paths_by_image[record.path] = path
            splits[split or index.get_split(record.path) or "train"].append((record, class_ids))
    return select_face_classes(splits, class_names, classes, index.root)


def _parse_categories(categories: list[dict[str, Any]], used_ids: set[str]) -> dict[str, str]:
    """Map class ids to names, omitting the unused supercategory that Roboflow lists as a category."""
    supercategories = {category.get("supercategory") for category in categories if str(category["id"]) in used_ids}
    return {
        str(category["id"]): str(category["name"])
        for category in categories
        if str(category["id"]) in used_ids or category["name"] not in supercategories
    }


def _parse_images(
    index: DatasetIndex, path: Path, content: dict[str, Any], split: str | None
) -> Iterator[RecordWithClasses]:
    annotations_by_image = _group_annotations(path, content)
    is_label_studio = "Label Studio" in str(content.get("info"))
    for image in content["images"]:
        location = f"{path}, image {image['id']}"
        image_path = index.find_image(image["file_name"], path, location, split)
        size = read_labelled_image_size(image_path, location)
        annotations = annotations_by_image[str(image["id"])]
        xyxy = boxes.from_xywh(np.array([entry["bbox"] for entry in annotations], float).reshape(-1, 4))
        declared_size = float(image.get("width") or 0), float(image.get("height") or 0)
        # Label Studio annotates the upright image, but declares its size before the EXIF rotation.
        stops = xyxy[:, 2:] - 1  # With a tolerance of one pixel.
        fits_only_upright = (stops <= size).all() and (stops > declared_size).any()
        is_transposed = declared_size == size[::-1] and (is_label_studio or fits_only_upright)
        if not (is_transposed and read_orientation(image_path) >= 5):
            check_declared_size(location, declared_size, size)
        xyxy = enclose_rotated_boxes(xyxy, [_parse_rotation(entry) for entry in annotations])
        ignored = [bool(int(entry.get("iscrowd") or 0) or int(entry.get("ignore") or 0)) for entry in annotations]
        class_ids = [str(entry["category_id"]) for entry in annotations]
        yield ImageRecord(image_path, *size, Annotations.of(xyxy, ignored)), class_ids


def _group_annotations(path: Path, content: dict[str, Any]) -> dict[str, list[dict[str, Any]]]:
    annotations_by_image: dict[str, list[dict[str, Any]]] = {str(image["id"]): [] for image in content["images"]}
    if len(annotations_by_image) < len(content["images"]):
        raise UnitBoxError(f"{path}: two images have the same id")
    for number, annotation in enumerate(content["annotations"], 1):
        location = f"{path}, annotation {annotation.get('id', number)}"
        if str(annotation["image_id"]) not in annotations_by_image:
            raise UnitBoxError(f"{location}: no image has the id {annotation['image_id']}")
        box = annotation["bbox"]
        if not _is_valid_box(box):
            raise UnitBoxError(f"{location}: expected bbox [left, top, width, height], found {box}")
        annotations_by_image[str(annotation["image_id"])].append(annotation)
    return annotations_by_image


def _is_valid_box(box: Any) -> bool:
    try:
        return isinstance(box, list) and len(box) == 4 and all(math.isfinite(float(value)) for value in box)
    except (TypeError, ValueError):
        return False


def _parse_rotation(annotation: dict[str, Any]) -> float:
    """Return CVAT's `attributes.rotation` in degrees. The bbox of a run-length mask already encloses the shape."""
    attributes = annotation.get("attributes")
    if not isinstance(attributes, dict) or isinstance(annotation.get("segmentation"), dict):
        return 0.0
    if not math.isfinite(degrees := float(attributes.get("rotation") or 0)):
        raise ValueError(f"rotation must be finite, got {degrees}")
    return degrees
