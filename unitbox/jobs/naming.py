"""The name of each source in an output directory: its path relative to the job's root."""

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath

from unitbox.errors import UnitBoxError
from unitbox.media.sources import make_absolute


def generate_numbered_names(name: str) -> Iterator[str]:
    """Yield "x.jpg", "x (2).jpg", "x (3).jpg" and so on."""
    yield name
    stem, suffix = os.path.splitext(name)  # noqa: PTH122
    yield from (f"{stem} ({number}){suffix}" for number in itertools.count(2))


def compute_relative_paths(files: Sequence[PurePath], base_directories: Sequence[PurePath]) -> list[str]:
    """Return the absolute paths `files` relative to the deepest directory that contains them and `base_directories`.

    If they are on several drives, each drive becomes a directory.
    """
    directories = {directory.parts for directory in (*base_directories, *{file.parent for file in files})}
    levels = zip(*directories, strict=False)
    common_depth = sum(1 for _ in itertools.takewhile(lambda parts: len(set(parts)) == 1, levels))
    names = ("/".join(file.parts[common_depth:]) for file in files)
    return [name if common_depth else re.sub(r"[:\\/]+", "/", name).lstrip("/") for name in names]


def assign_source_names(files: Sequence[Path], base_directories: Sequence[Path], root: Path | None) -> dict[Path, str]:
    """Names that differ only in case are numbered, because many file systems are case-insensitive."""
    absolute_paths = list(map(make_absolute, files))
    if root is None:
        relative_paths = compute_relative_paths(absolute_paths, base_directories)
    else:
        relative_paths = [_make_relative(path, root) for path in absolute_paths]
    names, used_names = {}, set()
    for path, relative_path in zip(files, relative_paths, strict=True):
        names[path] = next(name for name in generate_numbered_names(relative_path) if name.casefold() not in used_names)
        used_names.add(names[path].casefold())
    return names


def _make_relative(path: Path, root: Path) -> str:
    if root in path.parents:
        return path.relative_to(root).as_posix()
    resolved = path.parent.resolve() / path.name  # One of the two may be spelled through a symbolic link.
    if root.resolve() in resolved.parents:
        return resolved.relative_to(root.resolve()).as_posix()
    raise UnitBoxError(f"{path}: is not inside the root directory {root}")
