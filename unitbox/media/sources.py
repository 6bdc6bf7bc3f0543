"""Expands files, directories and patterns into a list of image and video files, and opens them."""

import glob
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from unitbox.errors import FileError, require_extra
from unitbox.media.files import PathLike, walk_visible_files
from unitbox.media.frames import MediaReader
from unitbox.media.image_reading import open_image_reader
from unitbox.media.images import IMAGE_SUFFIXES, ScaleFunction

SAMPLE = Path(__file__).parents[1] / "weights" / "astronaut.png"
VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".qt", ".mkv", ".webm", ".avi", ".3gp", ".3g2", ".ts", ".mts", ".m2t", ".m2ts", ".mpg"}
    | {".mpeg", ".vob", ".wmv", ".asf", ".flv", ".f4v", ".ogv", ".mxf"}
)
_TYPESCRIPT_SUFFIXES = (".ts", ".mts")


@dataclass
class Sources:
    """The media `files` in argument order, and the `skipped_files` of other types that searches came across.

    `base_directories` has the directory from which each argument's search started.
    """

    files: list[Path] = field(default_factory=list)
    base_directories: list[Path] = field(default_factory=list)
    errors: list[FileError] = field(default_factory=list)
    skipped_files: list[Path] = field(default_factory=list)


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def has_media_suffix(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES or (is_video(path) and not _is_typescript(path))


def make_absolute(path: PathLike) -> Path:
    """Normalise `..` but do not resolve symbolic links, so that outputs mirror the paths that the user gave."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def open_media(path: Path, scale: ScaleFunction | None = None) -> AbstractContextManager[MediaReader]:
    if not is_video(path):
        return open_image_reader(path, scale)
    with require_extra("video", f"{path}: video"):
        from unitbox.media.video_reading import open_video
    return open_video(path)


def find_sources(
    arguments: Iterable[PathLike], is_output: Callable[[Path], bool] | None = None, accept_other_files: bool = False
) -> Sources:
    """Take a named file whatever its suffix. Search directories and patterns, omitting each file that `is_output`.

    An argument without media is an error, unless `accept_other_files` is true and it has files of other types.
    """
    sources = Sources()
    for argument in arguments:
        path = Path(argument)
        if not os.fspath(argument):
            sources.errors.append(FileError('""', "an empty name is not a file or directory"))
            continue
        is_directory = os.path.isdir(path)  # noqa: PTH112
        if not is_directory and os.path.lexists(path):
            sources.files.append(path)
            sources.base_directories.append(path.parent)
            continue
        if is_directory:
            base_directory, matches = path, [path]
        else:
            base_directory = Path(*itertools.takewhile(lambda part: not glob.has_magic(part), path.parent.parts))
            matches = list(map(Path, sorted(glob.glob(str(path), recursive=True))))  # noqa: PTH207
        has_files = False
        for file in _list_files(matches, sources.errors):
            if not (is_output and is_output(file)):
                is_media = has_media_suffix(file)
                (sources.files if is_media else sources.skipped_files).append(file)
                has_files |= is_media or accept_other_files
        if has_files:
            sources.base_directories.append(base_directory)
        elif is_directory or glob.has_magic(str(path)):
            sources.errors.append(FileError(argument, "no photos or videos found"))
        else:
            sources.errors.append(FileError(argument, "no such file"))
    sources.files = _remove_duplicates(sources.files)
    sources.skipped_files = _remove_duplicates(sources.skipped_files)
    sources.base_directories = list(map(make_absolute, dict.fromkeys(sources.base_directories)))
    return sources


def _list_files(paths: Iterable[Path], errors: list[FileError]) -> Iterator[Path]:
    for path in paths:
        if os.path.isdir(path):  # noqa: PTH112
            yield from walk_visible_files(path, errors.append)
        elif os.path.isfile(path):  # noqa: PTH113
            yield path
        else:
            errors.append(FileError(path, "not a regular file"))


def _remove_duplicates(paths: list[Path]) -> list[Path]:
    return list({os.path.abspath(path): path for path in paths}.values())  # noqa: PTH100


def _is_typescript(path: Path) -> bool:
    if path.suffix.lower() in _TYPESCRIPT_SUFFIXES:
        with suppress(OSError), path.open("rb") as file:
            return b"\0" not in file.read(4096)
    return False
