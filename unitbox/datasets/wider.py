"""Reader for the official WIDER FACE layout."""

from pathlib import Path

from unitbox import boxes
from unitbox.datasets.records import Annotations, ImageRecord, Split, read_labelled_image_size
from unitbox.datasets.text import read_blocks

_INVALID_COLUMN = 7


def get_label_path(root: Path, split: str) -> Path:
    return root / "wider_face_split" / f"wider_face_{split}_bbx_gt.txt"


def get_image_directory(root: Path, split: str) -> Path:
    return root / f"WIDER_{split}" / "images"


def has_split(root: Path, split: str) -> bool:
    """The label archive covers every split, so only the image directory shows whether `split` was downloaded."""
    return get_image_directory(root, split).parent.is_dir() and get_label_path(root, split).parent.is_dir()


def read_wider(root: Path, split: str) -> Split:
    images = Split()
    for name, rows in read_blocks(get_label_path(root, split), [10], "left, top, width, height and six attributes"):
        path = get_image_directory(root, split) / name.text
        rows = rows[rows.any(axis=1)]  # A row of zeros stands for no face.
        labels = Annotations.of(boxes.from_xywh(rows[:, :4]), rows[:, _INVALID_COLUMN] != 0)
        images.add_record(ImageRecord(path, *read_labelled_image_size(path, name.location), labels))
    return images
