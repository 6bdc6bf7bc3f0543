"""Selection of the face classes of a dataset."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from unitbox.datasets.records import ImageRecord, Split
from unitbox.errors import UnitBoxError

RecordWithClasses = tuple[ImageRecord, list[str]]  # The list has the class id of each box.


def select_face_classes(
    splits: Mapping[str, Sequence[RecordWithClasses]],
    class_names: Mapping[str, str],
    selected_classes: Collection[str],
    root: Path,
) -> dict[str, Split]:
    """Keep the boxes of `selected_classes`, which are names or ids. If it is empty, the class must be unambiguous."""
    used_ids = {class_id for images in splits.values() for _, class_ids in images for class_id in class_ids}
    names = {**{class_id: class_id for class_id in used_ids}, **class_names}
    listing = ", ".join(
        name if class_id == name else f"{name} ({class_id})" for class_id, name in sorted(names.items())
    )
    if unknown_names := [name for name in selected_classes if name not in names and name not in names.values()]:
        raise UnitBoxError(f"{root}: has no class {unknown_names[0]!r}; its classes are {listing}")
    if selected_classes:
        face_ids = {class_id for class_id, name in names.items() if {class_id, name} & set(selected_classes)}
    else:
        face_ids = used_ids
        if len(used_ids) > 1:
            raise UnitBoxError(f"{root}: has several classes ({listing}); select the face classes with --classes")
        for name in (names[class_id] for class_id in used_ids):
            if len(names) > 1 and "face" not in name.lower():
                raise UnitBoxError(
                    f"{root}: of its classes ({listing}), only {name} is in use; select the face classes with --classes"
                )
    face_splits = {name: Split() for name, images in splits.items() if images}
    for name, split in face_splits.items():
        for record, class_ids in splits[name]:
            is_face = np.array([class_id in face_ids for class_id in class_ids], bool)
            split.add_record(replace(record, labels=record.labels[is_face]))
            split.correction_counts["of other classes skipped"] += int((~is_face).sum())
    return face_splits


def check_pixel_coordinates(images: Sequence[RecordWithClasses], location: object, format_name: str) -> None:
    xyxy = np.concatenate([np.zeros((0, 4)), *(record.labels.xyxy for record, _ in images)])
    if xyxy.any() and abs(xyxy).max() <= 2:
        raise UnitBoxError(f"{location}: every box is in fractions of the image size; {format_name} requires pixels")
