"""The interface between a job and its output writers. It is below `jobs`, so that `review` can implement it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Protocol

import numpy as np

from unitbox.detection.detector import Detection
from unitbox.errors import FileError
from unitbox.media.frames import Frame, MediaReader
from unitbox.media.saving import encode_pixels


@dataclass
class FrameResult:
    """A frame and its detection. Only the faces in the boolean mask `confident` become labels.

    They are also the only ones that are drawn or cropped, unless `is_saved`: the faces come from a detection file.
    Writers add to `files`, under a JSON key such as "crop", the path that they wrote for each face, and to `copies`,
    under their kind, the path of the source's copy.
    """

    frame: Frame
    detection: Detection
    confident: np.ndarray
    files: dict[str, list[str | None]] = field(default_factory=dict)
    copies: dict[str, str] = field(default_factory=dict)
    is_saved: bool = False

    def get_drawn_indices(self) -> np.ndarray:
        return np.flatnonzero(self.confident | self.is_saved)


@dataclass(frozen=True)
class JobSummary:
    """The state of a job after its last source.

    `source_arguments` are the files, directories and patterns as the user named them, made absolute, and `root` is the
    job's `root` option. `completed_names` has the `SourceOutputs.name` of each source that succeeded, in order,
    including those that `resume` skipped. `errors` has every failure.
    """

    source_arguments: Sequence[str]
    root: Path | None
    completed_names: Sequence[str]
    errors: Sequence[FileError]


class SourceOutputs(Protocol):
    """Creates the output files of one source, and records them in the manifest.

    `name` is the source's POSIX path relative to the job's root, and `fingerprint` is its `compute_fingerprint`.
    """

    name: str
    fingerprint: str

    def get_output_name(self, added_suffix: str) -> PurePosixPath:
        """Return `name` with `added_suffix`, numbered if that is the name of another source."""
        ...

    def write_atomically(self, kind: str, name: str | PurePosixPath) -> AbstractContextManager[tuple[Path, Path]]:
        """Yield the final path for `name` in the output directory of `kind`, and the temporary path to write to."""
        ...


WriteFrame = Callable[[FrameResult], None]


class OutputWriter(Protocol):
    def open(self, reader: MediaReader, outputs: SourceOutputs) -> AbstractContextManager[WriteFrame]:
        """Yield a function that receives the frames of one source in order. Several threads call this at once."""
        ...

    def finish(self, outputs: SourceOutputs, summary: JobSummary) -> None:
        """Write the files that belong to the whole job."""
        ...


def write_image(
    outputs: SourceOutputs, kind: str, name: str, pixels: np.ndarray, colour_profile: bytes | None = None
) -> Path:
    """Write RGB `pixels` in the format of the suffix of `name`, and return the final path."""
    with outputs.write_atomically(kind, name) as (path, temporary):
        temporary.write_bytes(encode_pixels(pixels, path.suffix.lower(), colour_profile))
    return path


def write_text(outputs: SourceOutputs, kind: str, name: str | PurePosixPath, text: str) -> Path:
    with outputs.write_atomically(kind, name) as (path, temporary):
        temporary.write_bytes(text.encode())
    return path


def copy_file(outputs: SourceOutputs, kind: str, name: str, source: Path) -> Path:
    import shutil  # It loads every compression library.

    with outputs.write_atomically(kind, name) as (path, temporary):
        shutil.copyfile(source, temporary)
    return path
