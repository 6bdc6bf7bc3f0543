"""Writes a job's images and faces as a YOLO data set."""

import threading
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import numpy as np

from unitbox import boxes
from unitbox.faces import Faces
from unitbox.jobs.naming import generate_numbered_names
from unitbox.media.frames import Frame, MediaReader
from unitbox.media.images import read_orientation
from unitbox.output_writer import FrameResult, JobSummary, SourceOutputs, WriteFrame, write_image, write_text

_VALIDATION_MODULUS = 5
_COPIED_SUFFIXES = (".jpg", ".jpeg", ".png")


def choose_split(fingerprint: str) -> str:
    """Assign one source in five to validation, by content, so that the split does not depend on the other sources."""
    return "val" if zlib.crc32(fingerprint.encode()) % _VALIDATION_MODULUS == 0 else "train"


class YoloWriter:
    """Labels the confident faces of each frame. `omitted_count` counts the others."""

    def __init__(self, source_names: Sequence[str], has_landmarks: bool) -> None:
        self._has_landmarks = has_landmarks
        self.omitted_count = 0
        self._count_lock = threading.Lock()
        self._stems: dict[str, str] = {}
        used_names = set()
        for name in source_names:
            # An image and its label file share only their stem, so x.jpg and x.png need different stems.
            candidates = generate_numbered_names(f"{PurePosixPath(name).with_suffix('')}.txt")
            label_name = next(candidate for candidate in candidates if candidate.casefold() not in used_names)
            used_names.add(label_name.casefold())
            self._stems[name] = label_name.removesuffix(".txt")

    @contextmanager
    def open(self, reader: MediaReader, outputs: SourceOutputs) -> Iterator[WriteFrame]:
        source_stem = f"{choose_split(outputs.fingerprint)}/{self._stems[outputs.name]}"

        def write_frame(result: FrameResult) -> None:
            frame, faces = result.frame, result.detection.faces
            stem = source_stem if frame.frame_index is None else f"{source_stem}-frame{frame.frame_index:06}"
            labelled_faces = faces[result.confident]
            with self._count_lock:
                self.omitted_count += len(faces) - len(labelled_faces)
            # The labels come first, because training takes an image without a label file for background.
            write_text(outputs, "labels", f"labels/{stem}.txt", format_yolo_rows(labelled_faces))
            result.copies["labels"] = str(_write_frame_image(reader, frame, outputs, f"images/{stem}"))

        yield write_frame

    def finish(self, outputs: SourceOutputs, summary: JobSummary) -> None:
        with outputs.write_atomically("labels", "data.yaml") as (path, temporary):
            # The directory may also hold the images of other runs. If one split is empty, the other stands in for it.
            splits = [split for split in ("train", "val") if any(path.parent.glob(f"labels/{split}/**/*.txt"))]
            splits = splits or ["train"]
            text = f"train: images/{splits[0]}\nval: images/{splits[-1]}\nnames: {{0: face}}\n"
            if self._has_landmarks:
                text += "kpt_shape: [5, 3]\nflip_idx: [1, 0, 2, 4, 3]\n"
            temporary.write_bytes(text.encode())


def format_yolo_rows(faces: Faces) -> str:
    size = np.array([faces.width, faces.height])
    columns = [boxes.get_box_centres(faces.xyxy) / size, boxes.get_box_sizes(faces.xyxy) / size]
    if faces.landmarks is not None:
        points = faces.landmarks / size
        inside = ((points >= 0) & (points <= 1)).all(axis=2, keepdims=True)
        columns.append((np.concatenate([points, np.full(inside.shape, 2)], axis=2) * inside).reshape(-1, 15))
    return "".join("0 " + " ".join(f"{value:.6g}" for value in row.round(6) + 0) + "\n" for row in np.hstack(columns))


def _write_frame_image(reader: MediaReader, frame: Frame, outputs: SourceOutputs, stem: str) -> Path:
    """Copy an upright JPEG or PNG losslessly and without metadata. Encode any other frame as an upright JPEG."""
    suffix = reader.path.suffix.lower()
    if frame.frame_index is not None or suffix not in _COPIED_SUFFIXES or read_orientation(reader.path) != 1:
        return write_image(outputs, "labels", f"{stem}.jpg", frame.pixels)
    with outputs.write_atomically("labels", stem + suffix) as (path, temporary), reader.copy(temporary, suffix) as add:
        add(frame, frame.pixels)
    return path
