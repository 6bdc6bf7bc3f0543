"""Reads the faces that `--json` or the review page saved. Any mismatch with a source is an error."""

import functools
import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from unitbox import boxes
from unitbox.errors import FileError, UnitBoxError
from unitbox.faces import FACE_FIELDS, FaceField, Faces
from unitbox.media.documents import parse_json
from unitbox.media.files import PathLike, read_text
from unitbox.media.frames import Frame
from unitbox.media.sources import make_absolute
from unitbox.output_writer import FrameResult

_MAX_COORDINATE = 1e7


@dataclass
class _SavedSource:
    # The text of each frame's line. It is parsed again on demand, as it takes a tenth of the memory of its objects.
    lines: dict[int, str] = field(default_factory=dict)
    confident_flags: dict[int, list[bool | None]] = field(default_factory=dict)
    fingerprints: set[str] = field(default_factory=set)


class DetectionFile:
    """A validated file of JSON lines. `sources` lists their "source" values in order."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.sources: list[str] = []
        self._saved_sources: dict[Path, _SavedSource] = {}
        self._resolve_path = functools.lru_cache(maxsize=16)(_resolve_path)
        content = read_text(path)
        self.content_hash = hashlib.sha256(content.encode()).hexdigest()
        for line_number, text in enumerate(re.split("\r\n?|\n", content), 1):
            if text.strip():
                self._add_line(text, f"{path}, line {line_number}")
        if not self.sources:
            raise UnitBoxError(f"{path}: contains no results")
        self._sources_by_fingerprint: dict[str, list[_SavedSource]] = defaultdict(list)
        for saved in self._saved_sources.values():
            for fingerprint in saved.fingerprints:
                self._sources_by_fingerprint[fingerprint].append(saved)

    def match_source(self, source: Path, fingerprint: str) -> None:
        """Raise `FileError` if the lines of `source` were saved for other content.

        If no line names `source`, use the lines of the only source with its `fingerprint`: the file was moved.
        """
        resolved = self._resolve_path(source)
        if resolved not in self._saved_sources and len(matches := self._sources_by_fingerprint[fingerprint]) == 1:
            self._saved_sources[resolved] = matches[0]
        if resolved in self._saved_sources and self._saved_sources[resolved].fingerprints - {fingerprint}:
            raise FileError(
                source, f'its content does not match the "fingerprint" in {self.path}: it has changed; detect it again'
            )

    def read_detections(self, source: Path, frames: Iterable[Frame]) -> Iterator[tuple[Frame, Faces]]:
        lines = self._saved_sources.get(self._resolve_path(source), _SavedSource()).lines
        frame_count = 0
        for frame in frames:
            text = lines.get(frame.frame_index or 0)
            if text is None:
                subject = "it" if frame.frame_index is None or not lines else f"its frame {frame.frame_index}"
                raise UnitBoxError(f"{source}: {self.path} has no faces line for {subject}")
            frame_count += 1
            yield frame, self._create_faces(parse_json(text, str(self.path)), frame)
        if frame_count < len(lines):
            raise UnitBoxError(f"{source}: has {frame_count} frames, but {self.path} lists {len(lines)}")

    def mark_confident_faces(self, source: Path, threshold: float, result: FrameResult) -> FrameResult:
        """Set `result.confident` from each face's "confident" key, which the review page saves, or else its score.

        The lines of an anonymisation also list faces below `threshold`, and interpolated boxes with a score of 0.
        """
        scores = result.detection.faces.scores
        confident = (scores >= threshold) & (scores > 0)
        flags = self._saved_sources[self._resolve_path(source)].confident_flags
        for index, flag in enumerate(flags.get(result.frame.frame_index or 0, ())):
            if flag is not None:
                confident[index] = flag
        return replace(result, confident=confident, is_saved=True)

    def _add_line(self, text: str, location: str) -> None:
        line = parse_json(text, location)
        if not isinstance(line, dict) or not isinstance(line.get("source"), str) or "\0" in line["source"]:
            raise UnitBoxError(f'{location}: expected an object with "source" and "faces", as --json prints it')
        if (resolved := self._resolve_path(line["source"])) not in self._saved_sources:
            self.sources.append(line["source"])
            self._saved_sources[resolved] = _SavedSource()
        if "error" in line and line.get("faces") is None:
            return
        saved = self._saved_sources[resolved]
        frame_index = line.get("frame")
        if frame_index is not None and not _is_non_negative_integer(frame_index):
            raise UnitBoxError(f'{location}: "frame" must be an integer from 0, got {frame_index!r}')
        if (fingerprint := line.get("fingerprint")) is not None:
            if not isinstance(fingerprint, str):
                raise UnitBoxError(f'{location}: "fingerprint" must be a string, got {str(fingerprint)[:80]}')
            saved.fingerprints.add(fingerprint)
        if not isinstance(line.get("faces"), list):
            raise UnitBoxError(f'{location}: expected a list of "faces"')
        for face in line["faces"]:
            _check_face(face, location)
        if any("confident" in face for face in line["faces"]):
            saved.confident_flags[frame_index or 0] = [face.get("confident") for face in line["faces"]]
        if saved.lines.setdefault(frame_index or 0, text).strip() != text.strip():
            raise UnitBoxError(f"{location}: an earlier line has other faces for the same source and frame")

    def _create_faces(self, line: dict[str, Any], frame: Frame) -> Faces:
        width, height = frame.width, frame.height
        saved_size = line.get("width", width), line.get("height", height)
        if saved_size != (width, height):
            raise UnitBoxError(
                f"{frame.name}: is {width}x{height}, but {self.path} says {saved_size[0]}x{saved_size[1]}"
            )
        defaults: dict[str, Any] = {"score": 1.0, "hidden": True}
        if any("id" in face for face in line["faces"]):
            defaults["id"] = 0  # For a face that a person added, so that the others keep their ids.
        faces = Faces.from_dict(
            {"width": width, "height": height, "faces": [defaults | face for face in line["faces"]]}
        )
        clipped = boxes.clip(faces.xyxy, width, height)
        if (boxes.get_box_sizes(clipped) <= 0).any():
            raise UnitBoxError(f"{frame.name}: {self.path} has a box outside its {width}x{height} pixels")
        return replace(faces, xyxy=clipped)


def _resolve_path(path: PathLike) -> Path:
    return make_absolute(path).resolve()


def _check_face(face: Any, location: str) -> None:
    if not isinstance(face, dict) or "box" not in face:
        raise UnitBoxError(f'{location}: each face needs a "box": [left, top, right, bottom]')
    for face_field in FACE_FIELDS:
        if face_field.key in face:
            _check_value(face[face_field.key], face_field, location)
    if not isinstance(face.get("confident", True), bool):
        raise UnitBoxError(f'{location}: "confident" must be true or false, got {str(face["confident"])[:80]}')
    left, top, right, bottom = face["box"]
    shorter_side = min(right - left, bottom - top)
    is_normalised = max(face["box"]) <= 1 and shorter_side < 1
    if shorter_side <= 0 or is_normalised:
        raise UnitBoxError(f'{location}: "box" must be [left, top, right, bottom] in pixels, got {face["box"]}')


def _check_value(value: Any, face_field: FaceField, location: str) -> None:
    if face_field.dtype is np.bool_:
        is_valid, expected = isinstance(value, bool), "true or false"
    elif face_field.dtype is np.int64:
        is_valid, expected = _is_non_negative_integer(value), "an integer from 0"
    else:
        is_valid = _is_number_array(value, face_field.shape)
        expected = f"{math.prod(face_field.shape)} numbers" if face_field.shape else "a number"
    if not is_valid:
        raise UnitBoxError(f'{location}: "{face_field.key}" must be {expected}, got {str(value)[:80]}')


def _is_non_negative_integer(value: Any) -> bool:
    """Accept 3.0, since pandas converts an integer column with missing values to floats."""
    return type(value) in (int, float) and 0 <= value < 2**53 and value == int(value)


def _is_number_array(value: Any, shape: tuple[int, ...]) -> bool:
    if not shape:
        return type(value) in (int, float) and abs(value) < _MAX_COORDINATE
    return isinstance(value, list) and len(value) == shape[0] and all(_is_number_array(row, shape[1:]) for row in value)
