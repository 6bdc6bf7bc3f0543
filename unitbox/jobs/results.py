"""The result of one frame, as a JSON line and as a manifest record."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from unitbox.faces import Faces
from unitbox.output_writer import FrameResult

CROP_KEYS = {"crop": "crop", "align": "aligned"}  # By kind of output, the key of each face's file.
_CROP_KINDS = {key: kind for kind, key in CROP_KEYS.items()}


@dataclass(frozen=True)
class Result:
    """The faces of an image, or of the video frame with index `frame`, at `time` seconds.

    `files` has, under "crop" and "aligned", the path that was written for each face. `copies` has the path of the
    source's copy for each kind of output, such as "blur". `fingerprint` is a hash of the source's content.
    `is_last` is true for a source's last result, which is yielded once all its outputs are complete.
    """

    source: Path
    faces: Faces
    frame: int | None = None
    time: float | None = None
    files: Mapping[str, list[str | None]] = field(default_factory=dict)
    copies: Mapping[str, str] = field(default_factory=dict)
    fingerprint: str = ""
    is_last: bool = True

    @classmethod
    def from_frame_result(cls, result: FrameResult, source: Path, fingerprint: str) -> "Result":
        frame, faces = result.frame, result.detection.faces
        return cls(source, faces, frame.frame_index, frame.timestamp, result.files, result.copies, fingerprint)

    def to_dict(self) -> dict[str, Any]:
        """Return the line that `--json` prints."""
        line: dict[str, Any] = {"source": str(self.source)}
        if self.fingerprint:
            line["fingerprint"] = self.fingerprint
        if self.frame is not None:
            line["frame"] = self.frame
        if self.time is not None:
            line["time"] = round(self.time, 4)
        line |= self.faces.to_dict()
        for key, paths in self.files.items():
            for face, path in zip(line["faces"], paths, strict=True):
                if path:
                    face[key] = path
        return line

    def to_record(self, directories: Mapping[str, Path]) -> dict[str, Any]:
        """Return the manifest record. Its paths are relative to `directories`, so that those can be moved."""
        paths = _convert_paths(
            self.files, self.copies, lambda kind, path: Path(path).relative_to(directories[kind]).as_posix()
        )
        return {"frame": self.frame, "time": self.time, **paths, **self.faces.to_dict()}

    @classmethod
    def from_record(
        cls, record: dict[str, Any], source: Path, fingerprint: str, directories: Mapping[str, Path]
    ) -> "Result":
        paths = _convert_paths(record["files"], record["copies"], lambda kind, name: str(directories[kind] / name))
        return cls(source, Faces.from_dict(record), record["frame"], record["time"], **paths, fingerprint=fingerprint)


def _convert_paths(
    files: Mapping[str, list[str | None]], copies: Mapping[str, str], convert_path: Callable[[str, str], str]
) -> dict[str, Any]:
    return {
        "files": {
            key: [path and convert_path(_CROP_KINDS[key], path) for path in paths] for key, paths in files.items()
        },
        "copies": {kind: convert_path(kind, path) for kind, path in copies.items()},
    }
