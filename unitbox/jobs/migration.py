"""Substitutes for what a version 1 manifest does not record: its directory's kind, and the identity of each source."""

import itertools
import json
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import cv2
import numpy as np

from unitbox.detection.detector import Detector
from unitbox.faces import Faces
from unitbox.jobs.manifest import Manifest
from unitbox.jobs.manifest_format import read_entries
from unitbox.jobs.options import JobOptions
from unitbox.media.files import get_file_status, get_partial_file_pattern
from unitbox.media.frames import Frame
from unitbox.media.images import read_image
from unitbox.media.sources import open_media
from unitbox.outputs import blur, crop, draw

# The defaults and model checksums of the release that wrote version 1.
_THRESHOLD = 0.4
_STYLES = ("blur", "pixels", "solid")
_FACE_MODEL_CHECKSUM = 347296540
_LANDMARK_MODEL_CHECKSUM = 3290554593

_MAX_GRID_SIZE = 32
_MIN_CELL_PIXELS = 8
_COLOUR_TOLERANCE = 12


def infer_kinds(manifest: Manifest) -> set[str]:
    """Return the kinds that the directory can have, judged by its output names and its results.

    Copies are taken to be anonymised unless a result has a face without the key "hidden", which every face of a job
    with `blur` has. That errs towards keeping unblurred outputs out of the directory.
    """
    results = (entry.value for entry, _ in read_entries(manifest.path) if entry and entry.event == "result")
    result: dict[str, Any] = next((result for result in results if result.get("faces")), {})
    match result:
        case {"files": {"crop": _}}:
            return {"crop"}
    if any(_is_copy_name(name, source) for name, source in manifest.owners.items()):
        match result:
            case {"faces": [dict(face), *_]} if "hidden" not in face:
                return {"draw", "heatmap"}
        return {"blur"}
    suffixes = {PurePosixPath(name).suffix for name in manifest.owners}
    if ".js" in suffixes:
        return {"review"}
    return {"labels"} if ".txt" in suffixes else {"align"}


class Version1Verifier:
    """Tests whether a source is the one for which a version 1 manifest recorded the outputs of `name`."""

    def __init__(self, detector: Detector, options: JobOptions, manifests: Mapping[str, Manifest]) -> None:
        self._detector = detector
        self._options = options
        self._manifests = manifests
        self._verified: set[tuple[Path, Manifest]] = set()

    def is_owner(self, path: Path, name: str, manifest: Manifest) -> bool:
        if (path, manifest) not in self._verified:
            with suppress(ValueError, KeyError, TypeError):  # Unreadable files, other frame counts, invalid results.
                if self.has_matching_key(path, name, manifest) or self._has_matching_pixels(path, name, manifest):
                    self._verified.add((path, manifest))
        return (path, manifest) in self._verified

    def has_matching_key(self, path: Path, name: str, manifest: Manifest) -> bool:
        """Recompute the cache key, which covers the source's size and modification time and the job's settings."""
        detector, options = self._detector, self._options
        faces_version = options.faces and _get_version(Path(options.faces))
        source_version = _get_version(path)
        for threshold, style, has_landmarks in itertools.product(
            {_THRESHOLD, detector.threshold}, _STYLES, (False, True)
        ):
            model = {"threshold": threshold, "min_face": detector.min_face, "max_size": detector.max_size}
            settings = {**model, "decoder": "nms", "faces": _FACE_MODEL_CHECKSUM}
            if has_landmarks:
                settings["landmarks"] = _LANDMARK_MODEL_CHECKSUM
            settings["opinions"] = _LANDMARK_MODEL_CHECKSUM
            key = [[settings, sorted(self._manifests), style, sorted(options.keep), faces_version], source_version]
            if manifest.records[name].cache_key == f"{zlib.crc32(json.dumps(key).encode()):x}":
                return True
        return False

    def _has_matching_pixels(self, path: Path, name: str, manifest: Manifest) -> bool:
        """For a source that was copied since: render its copy or first crop from the stored results, and compare."""
        output_names = manifest.get_owned_names(name)
        copy_name = next((output for output in output_names if _is_copy_name(output, name)), None)
        # A job stored its results only in its first directory.
        results = next(other for other in self._manifests.values() if name in other.records).read_results(name)
        with open_media(path) as reader:
            pairs = zip(reader.frames(), results, strict=True)
            if copy_name is not None:
                with open_media(manifest.directory / copy_name) as copy:
                    return all(
                        _is_rendering_of(copied.pixels, frame, Faces.from_dict(result))
                        for (frame, result), copied in zip(pairs, copy.frames(), strict=True)
                    )
            for frame, result in pairs:
                for index, crop_path in enumerate(result["files"]["crop"]):
                    if crop_path:
                        crop_name = max(output_names, key=Path(crop_path).as_posix().endswith)
                        face = Faces.from_dict(result)[[index]]
                        return _is_crop_of(read_image(manifest.directory / crop_name), frame, face)
        return False


def delete_version1_temporary_files(directory: Path) -> None:
    """Version 1 jobs left no lock file, so their temporary files are known only by the pattern of their names."""
    for path in directory.rglob(get_partial_file_pattern()):
        path.unlink(missing_ok=True)


def _get_version(path: Path) -> tuple[int, int] | None:
    return (status := get_file_status(path)) and (status.st_size, status.st_mtime_ns)


def _is_copy_name(output_name: str, source_name: str) -> bool:
    return source_name in (output_name, output_name.removesuffix(PurePosixPath(output_name).suffix))


def _is_rendering_of(pixels: np.ndarray, frame: Frame, faces: Faces) -> bool:
    """Test whether `pixels` is what `blur`, in any style, or `draw` makes of `frame` and `faces`."""
    is_blurred = any(_are_similar(pixels, blur(frame.pixels, faces, style=style)) for style in _STYLES)
    return is_blurred or _are_similar(pixels, draw(frame.pixels, faces))


def _is_crop_of(pixels: np.ndarray, frame: Frame, face: Faces) -> bool:
    # The stored box is rounded to 0.01, which can move an edge of the crop by a pixel.
    crops = (crop(frame.pixels, replace(face, xyxy=face.xyxy + offset))[0] for offset in (0, -0.01, 0.01))
    return any(_are_similar(pixels, expected) for expected in crops)


def _are_similar(first: np.ndarray, second: np.ndarray) -> bool:
    """Compare the mean colours of two images on a square grid, which averages out compression noise."""
    size = int(np.clip(min(first.shape[:2]) // _MIN_CELL_PIXELS, 2, _MAX_GRID_SIZE))
    first, second = (cv2.resize(image, (size, size), interpolation=cv2.INTER_AREA) for image in (first, second))
    return bool(cv2.absdiff(first, second).max() <= _COLOUR_TOLERANCE)
