"""The configuration of a YOLO dataset: Ultralytics' `data.yaml`, or Darknet's name and image lists."""

import os
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unitbox.datasets.index import DatasetIndex
from unitbox.datasets.splitting import SPLIT_ALIASES, assign_disjoint_splits
from unitbox.datasets.text import Line, read_lines
from unitbox.errors import UnitBoxError
from unitbox.media.documents import parse_yaml
from unitbox.media.files import read_text

_SPLITS_BY_KEY = {"train": "train", "val": "val", "validation": "val", "valid": "val", "test": "test"}


@dataclass(frozen=True)
class YoloConfig:
    """`splits` is empty if the dataset declares none. `keypoint_value_count` is the product of `kpt_shape`, or 0."""

    class_names: dict[str, str]
    splits: dict[Path, str]
    keypoint_value_count: int


def read_yolo_config(index: DatasetIndex, config_path: Path | None) -> YoloConfig:
    config_path, content = _read_yaml(index, config_path)
    names = content.get("names")
    if not isinstance(names, list | dict):
        name_lists = (path for path in index.files if path.name == "classes.txt" or path.suffix == ".names")
        names = next(([line.text for line in read_lines(path)] for path in name_lists), [])
    shape = content.get("kpt_shape") or [0, 0]
    if not (isinstance(shape, list) and len(shape) == 2 and all(type(size) is int and size >= 0 for size in shape)):
        raise UnitBoxError(f"{config_path}: kpt_shape must be [keypoints, values], such as [5, 3], got {shape!r:.80}")
    images_by_split: dict[str, list[Path]] = defaultdict(list)
    for key, split in _SPLITS_BY_KEY.items():
        if config_path and (entries := content.get(key)):
            for entry in entries if isinstance(entries, list) else [entries]:
                images_by_split[split] += _list_split_images(index, config_path, content.get("path"), key, entry)
    if not images_by_split:
        for path in index.find_by_suffix(".txt"):
            if path.parent == index.root and path.stem.lower() in SPLIT_ALIASES:
                images_by_split[SPLIT_ALIASES[path.stem.lower()]] = _read_image_list(index, path)
    pairs = names.items() if isinstance(names, dict) else enumerate(names)
    class_names = {str(class_id): str(name) for class_id, name in pairs}
    return YoloConfig(class_names, assign_disjoint_splits(images_by_split), shape[0] * shape[1])


def _read_yaml(index: DatasetIndex, config_path: Path | None) -> tuple[Path | None, dict[Any, Any]]:
    paths = [path for path in index.files if path.parent == index.root and path.suffix.lower() in (".yaml", ".yml")]
    paths = [config_path] if config_path else [path for path in paths if path.stem.lower() == "data"] or paths
    configs = []
    for path in paths:
        content = parse_yaml(read_text(path), str(path))
        if isinstance(content, dict) and content.keys() & {"names", *_SPLITS_BY_KEY}:
            configs.append((path, content))
    for path, content in configs[1:]:
        if content != configs[0][1]:
            raise UnitBoxError(
                f"{index.root}: {configs[0][0].name} and {path.name} differ; pass one of them as the data"
            )
    return configs[0] if configs else (None, {})


def _list_split_images(index: DatasetIndex, config_path: Path, base: Any, key: str, entry: Any) -> list[Path]:
    """Return the images of the directory or list file `entry`, relative to `base` or else to `config_path`."""
    entry = str(entry).replace("\\", "/")
    # `base` often names a directory of another machine, and Roboflow's entries begin with a spurious "../".
    bases = [config_path.parent / str(base or ""), config_path.parent]
    candidates = [start / rest for rest in (entry, entry.removeprefix("../")) for start in bases]
    parts = [part for part in entry.split("/") if part]
    candidates += [config_path.parent.joinpath(*parts[start:]) for start in range(1, len(parts) - 1)]
    target = next((path for path in candidates if os.path.exists(path)), None)  # noqa: PTH110
    if target is None:
        if key == "test":  # Exporters declare a test split even if they write none.
            return []
        raise UnitBoxError(f"{config_path}: {key} is {entry}, which does not exist")
    target = _normalise_path(index, target)
    return DatasetIndex(target).images if target.is_dir() else _read_image_list(index, target)


def _read_image_list(index: DatasetIndex, path: Path) -> list[Path]:
    return [_find_listed_image(index, line) for line in read_lines(path)]


def _find_listed_image(index: DatasetIndex, line: Line) -> Path:
    path = os.path.normpath(line.path.parent / line.text.replace("\\", "/"))
    if os.path.isfile(path):  # noqa: PTH113
        return _normalise_path(index, Path(path))
    return index.find_image(line.text, line.path, line.location)


def _normalise_path(index: DatasetIndex, path: Path) -> Path:
    """Remove ".." from `path`. If it is below the dataset root, spell it as `index` does."""
    if os.path.abspath(path).startswith(os.path.abspath(index.root) + os.sep):  # noqa: PTH100
        return index.root / os.path.relpath(path, index.root)
    return Path(os.path.normpath(path))
