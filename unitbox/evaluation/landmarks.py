"""The normalised mean error of landmarks."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from unitbox import boxes
from unitbox.datasets import ImageRecord
from unitbox.detection.backends import Backend
from unitbox.detection.landmarks import add_landmarks
from unitbox.errors import UnitBoxError
from unitbox.faces import Faces
from unitbox.media.images import read_frame

MIN_FACE_SIZE = 20  # On smaller faces, the label noise is as large as the model's error.
_MIN_EYE_DISTANCE_RATIO = 0.2  # Of the box size. In a profile the eyes coincide, so the error is unbounded.


def predict_landmarks(backend: Backend, records: Iterable[ImageRecord]) -> Iterator[Faces]:
    for record in records:
        xyxy = record.labels.xyxy
        faces = Faces(xyxy, np.ones(len(xyxy), np.float32), record.width, record.height)
        yield add_landmarks(backend, [read_frame(record.path)], [faces])[0]


def score_landmarks(records: Sequence[ImageRecord], detections: Sequence[Faces]) -> dict[str, float]:
    """Return the mean error over the interocular distance (`error`) and over the longer box side (`box_error`)."""
    target = np.concatenate([np.asarray(record.labels.landmarks) for record in records])
    predicted = np.concatenate([np.asarray(faces.landmarks) for faces in detections])
    sizes = np.concatenate([boxes.get_max_sides(record.labels.xyxy) for record in records])
    distances = np.linalg.norm(predicted - target, axis=2).mean(axis=1)
    eye_offsets = target[:, 0] - target[:, 1]
    eye_distances = np.linalg.norm(eye_offsets, axis=1)
    counted = sizes >= min(MIN_FACE_SIZE, sizes.max())
    if not (frontal := counted & (eye_distances >= _MIN_EYE_DISTANCE_RATIO * sizes)).any():
        raise UnitBoxError("the labels contain no face whose eyes are far enough apart to score")
    return {
        "error": float((distances[frontal] / eye_distances[frontal]).mean()),
        "box_error": float((distances / sizes)[counted].mean()),
    }
