"""Five points on each detected face, from a second network on a crop of it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from unitbox import boxes
from unitbox.detection.backends import Backend
from unitbox.detection.batching import stack_batch
from unitbox.faces import Faces
from unitbox.media.frames import Frame
from unitbox.media.resizing import warp

CROP_SIZE = 64
CROP_SIDES = 1.25  # The crop's side, as a multiple of the box's longer side.
MAX_UPRIGHT_ROLL = np.radians(25)
_CPU_BATCH_SIZE, _GPU_BATCH_SIZE = 16, 1024


def compute_square_transforms(centres: np.ndarray, sides: np.ndarray, rolls: np.ndarray) -> np.ndarray:
    """Return transforms (n, 2, 3) from crop to image pixels, for squares rotated clockwise by `rolls` radians."""
    cos, sin = np.cos(rolls) * sides / CROP_SIZE, np.sin(rolls) * sides / CROP_SIZE
    x, y = centres[:, 0] - (cos - sin) * CROP_SIZE / 2, centres[:, 1] - (sin + cos) * CROP_SIZE / 2
    return np.stack([cos, -sin, x, sin, cos, y], axis=1).reshape(-1, 2, 3)


def compute_crop_transforms(xyxy: np.ndarray, rolls: np.ndarray) -> np.ndarray:
    """Return the transforms (n, 2, 3) of the crops around boxes `xyxy`, rotated by `rolls`."""
    return compute_square_transforms(boxes.get_box_centres(xyxy), boxes.get_max_sides(xyxy) * CROP_SIDES, rolls)


def estimate_roll(landmarks: np.ndarray) -> np.ndarray:
    """Return each face's clockwise rotation, from the line from eyes to mouth, which a profile has too."""
    down = landmarks[:, 3] + landmarks[:, 4] - landmarks[:, 0] - landmarks[:, 1]
    return np.arctan2(-down[:, 0], down[:, 1])


def add_landmarks(backend: Backend, frames: Sequence[Frame], all_faces: Sequence[Faces]) -> list[Faces]:
    """Return `all_faces` with landmarks. A face that is far from upright gets a second pass, on a rotated crop."""
    frame_indices = np.repeat(np.arange(len(frames)), [len(faces) for faces in all_faces])
    xyxy = np.concatenate([faces.xyxy for faces in all_faces])
    points = _predict_points(backend, [frames[index] for index in frame_indices.tolist()], xyxy, np.zeros(len(xyxy)))
    rolls = estimate_roll(points)
    if (is_rotated := abs(rolls) > MAX_UPRIGHT_ROLL).any():
        rotated_frames = [frames[index] for index in frame_indices[is_rotated].tolist()]
        points[is_rotated] = _predict_points(backend, rotated_frames, xyxy[is_rotated], rolls[is_rotated])
    return [replace(faces, landmarks=points[frame_indices == index]) for index, faces in enumerate(all_faces)]


def _predict_points(backend: Backend, frames: Sequence[Frame], xyxy: np.ndarray, rolls: np.ndarray) -> np.ndarray:
    """Return the points (n, 5, 2), in frame pixels, of one crop from each of `frames`."""
    transforms, points = compute_crop_transforms(xyxy, rolls), np.zeros((len(frames), 5, 2))
    batch_size = _GPU_BATCH_SIZE if backend.batch_size > 1 else _CPU_BATCH_SIZE
    for start in range(0, len(frames), batch_size):
        batch = slice(start, start + batch_size)
        crops = [
            warp(frame.pixels, transform * (frame.pixels.shape[1] / frame.width), CROP_SIZE)
            for frame, transform in zip(frames[batch], transforms[batch], strict=True)
        ]
        points[batch] = backend.run(stack_batch(crops, backend.batch_size > 1))["landmarks"][: len(crops)]
    return (points @ transforms[:, :, :2].transpose(0, 2, 1) + transforms[:, None, :, 2]).astype(np.float32)
