"""An index of a dataset's files, which resolves the image names in YOLO, COCO and Pascal VOC labels."""

import unicodedata
from collections import defaultdict
from functools import cached_property
from pathlib import Path

from unitbox.datasets.splitting import SPLIT_ALIASES, infer_splits
from unitbox.errors import FileError, UnitBoxError
from unitbox.media.files import walk_visible_files
from unitbox.media.images import IMAGE_SUFFIXES

_LABEL_SUFFIXES = (".txt", ".json", ".xml", ".yaml", ".yml")


class DatasetIndex:
    """The visible files below `root`, listed once."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.files = list(walk_visible_files(root, _raise_if_dataset_file))

    def find_by_suffix(self, suffix: str) -> list[Path]:
        return [path for path in self.files if path.suffix.lower() == suffix]

    @cached_property
    def images(self) -> list[Path]:
        return [path for path in self.files if path.suffix.lower() in IMAGE_SUFFIXES]

    def get_split(self, path: Path) -> str | None:
        """Return "train", "val" or "test" if a directory above `path`, such as `valid` or `val2017`, names it."""
        return self._splits_by_directory.get(path.parent)

    def find_image(self, name: str, label_path: Path, location: str, split: str | None = None) -> Path:
        """Resolve the image `name` in `label_path` by its longest matching tail, as it may be another machine's path.

        An image in another directory than the named one, or in another split than `split`, does not match if the
        dataset has that directory or split. `location` prefixes error messages.
        """
        parts = [part for part in normalise_unicode(name).replace("\\", "/").split("/") if part not in ("", ".")]
        *directories, file_name = parts or [""]
        stem = file_name.rpartition(".")[0]
        tail: tuple[str, ...] = (file_name,) if (file_name,) in self._images_by_tail else (stem,)
        while directories and (directories[-1], *tail) in self._images_by_tail:
            tail = (directories.pop(), *tail)
        candidates = self._images_by_tail.get(tail, [])
        if len(tail) == 1 and directories:
            is_flattened = len(candidates) == 1 and not self.get_split(candidates[0])
            names_split = directories[-1].lower() in SPLIT_ALIASES
            if directories[-1] in self._image_directory_names or (names_split and not is_flattened):
                candidates = []
        if len(candidates) > 1:
            candidates = self._select_nearest(candidates, tail, label_path)
        if split in self._splits_by_directory.values() and len(tail) == 1:
            candidates = [path for path in candidates if self.get_split(path) in (split, None)]
            candidates = [path for path in candidates if self.get_split(path) == split] or candidates
        if not candidates:
            raise UnitBoxError(f"{location}: the image {name} is missing")
        if len(candidates) > 1:
            raise UnitBoxError(f"{location}: the image {name} could be {candidates[0]} or {candidates[1]}")
        return candidates[0]

    def _select_nearest(self, candidates: list[Path], tail: tuple[str, ...], label_path: Path) -> list[Path]:
        """Among the candidates under the rarest directory name of `label_path`, keep those that share most names."""
        names = set(label_path.relative_to(self.root).parent.parts)
        groups = [group for name in names if (group := self._images_by_directory_name.get((name, tail[-1])))]
        if len(tail) == 1 and groups:
            candidates = min(groups, key=len)
        shared_counts = [len(names.intersection(path.relative_to(self.root).parent.parts)) for path in candidates]
        max_count = max(shared_counts)
        return [path for path, count in zip(candidates, shared_counts, strict=True) if count == max_count]

    @cached_property
    def _images_by_tail(self) -> dict[tuple[str, ...], list[Path]]:
        """Each image under every tail of its relative path, with and without its suffix."""
        images = defaultdict(list)
        for path in self.images:
            directories = [normalise_unicode(part) for part in path.relative_to(self.root).parent.parts]
            for file_name in (normalise_unicode(path.name), normalise_unicode(path.stem)):
                for start in range(len(directories) + 1):
                    images[(*directories[start:], file_name)].append(path)
        return dict(images)

    @cached_property
    def _images_by_directory_name(self) -> dict[tuple[str, str], list[Path]]:
        images = defaultdict(list)
        for path in self.images:
            for directory_name in set(path.relative_to(self.root).parent.parts):
                for file_name in (path.name, path.stem):
                    images[directory_name, normalise_unicode(file_name)].append(path)
        return dict(images)

    @cached_property
    def _image_directory_names(self) -> set[str]:
        return {normalise_unicode(path.parent.name) for path in self.images if path.parent != self.root}

    @cached_property
    def _splits_by_directory(self) -> dict[Path, str]:
        child_names = defaultdict(set)
        for directory in {path.parent.relative_to(self.root) for path in self.files}:
            for ancestor in (directory, *directory.parents)[:-1]:
                child_names[self.root / ancestor.parent].add(ancestor.name)
        splits: dict[Path, str] = {}
        for parent in sorted(child_names, key=lambda path: len(path.parts)):
            splits_by_name = infer_splits(child_names[parent])
            for name in child_names[parent]:
                if split := splits_by_name.get(name) or splits.get(parent):
                    splits[parent / name] = split
        return splits


def normalise_unicode(name: str) -> str:
    """Return `name` in NFC. macOS stores file names in NFD, while label files use NFC."""
    return unicodedata.normalize("NFC", name)


def check_declared_size(location: str, declared: tuple[float, float], actual: tuple[int, int]) -> None:
    """Raise if the image was resized or rotated after labelling. A `declared` side of 0 means unknown."""
    if all(declared) and declared != actual:
        raise UnitBoxError(
            f"{location}: the labels declare {declared[0]:g}x{declared[1]:g}, but the upright image is "
            f"{actual[0]}x{actual[1]}; it was resized, or labelled without its EXIF rotation"
        )


def _raise_if_dataset_file(error: FileError) -> None:
    """Ignore a broken link or a pipe unless its name is that of a directory, an image or a label file."""
    path = Path(error.source)
    if path.suffix.lower() in (*IMAGE_SUFFIXES, *_LABEL_SUFFIXES) or not (path.suffix or path.is_fifo()):
        raise error
