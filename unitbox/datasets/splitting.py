"""Inference of splits from directory names, file names and image lists."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

SPLIT_CHOICES = ("train", "val", "test", "all")
SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# Words that describe the file type or format, and not the subject of the images.
_GENERIC_WORDS = frozenset(
    "annotation annotations ann anns coco data dataset dev face faces gt image images img imgs instances json "  # noqa: SIM905
    "keypoints label labels obj person set split voc wider xml yolo".split()
)


def infer_splits(names: Iterable[str]) -> dict[str, str]:
    """Map sibling `names` to splits. `val2017` names a split; `driving-test` does only beside `driving-train`."""
    parsed_names = {}
    splits_by_qualifiers = defaultdict(set)
    for name in names:
        words = re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
        if len(splits := {SPLIT_ALIASES[word] for word in words if word in SPLIT_ALIASES}) == 1:
            qualifiers = tuple(word for word in words if word not in SPLIT_ALIASES and word not in _GENERIC_WORDS)
            splits_by_qualifiers[qualifiers].update(splits)
            parsed_names[name] = splits.pop(), qualifiers
    return {
        name: split
        for name, (split, qualifiers) in parsed_names.items()
        if not qualifiers or len(splits_by_qualifiers[qualifiers]) > 1
    }


def assign_disjoint_splits(images_by_split: Mapping[str, Iterable[Path]]) -> dict[Path, str]:
    """Map each image to one split. "val" and "test" take precedence over "train", unless that would empty it."""
    training_paths = set(images_by_split.get("train", ()))
    splits: dict[Path, str] = {}
    for split in ("train", "test", "val"):
        paths = list(images_by_split.get(split, ()))
        if split == "train" or not (training_paths and training_paths <= set(paths)):
            splits |= dict.fromkeys(paths, split)
    return splits
