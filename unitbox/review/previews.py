"""The images and videos that the page shows: a preview of each source, and a thumbnail of each track."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from unitbox import boxes
from unitbox.faces import Faces
from unitbox.media.frames import Frame
from unitbox.media.resizing import resize
from unitbox.output_writer import FrameResult, SourceOutputs, write_image
from unitbox.outputs import crop

_VIDEO_MAX_SIDE = 1280
_THUMBNAIL_MAX_SIDE = 96
# Within this range, a photo's preview is large enough to show its smallest face at _MIN_FACE_SIDE pixels.
_PHOTO_MAX_SIDE_RANGE = (1600, 4096)
_MIN_FACE_SIDE = 40


@contextmanager
def open_preview_writer(
    outputs: SourceOutputs, directory: str, is_video: bool
) -> Iterator[Callable[[FrameResult], None]]:
    """Yield a function that adds a frame to `directory`: to preview.mp4 for a video, and otherwise as a JPEG file."""
    if not is_video:
        yield lambda result: _write_photo_preview(outputs, directory, result.frame, result.detection.faces)
        return
    from unitbox.media.video_writing import open_preview

    with (
        outputs.write_atomically("review", f"{directory}/preview.mp4") as (_, temporary_path),
        open_preview(temporary_path, _VIDEO_MAX_SIDE) as add_frame,
    ):
        yield lambda result: add_frame(result.frame)


def _write_photo_preview(outputs: SourceOutputs, directory: str, frame: Frame, faces: Faces) -> None:
    smallest_face_side = boxes.get_max_sides(faces.xyxy).min(initial=np.inf)
    max_side = np.clip(max(frame.width, frame.height) * _MIN_FACE_SIDE / smallest_face_side, *_PHOTO_MAX_SIDE_RANGE)
    write_image(outputs, "review", f"{directory}/{frame.frame_index or 0}.jpg", _downscale(frame.pixels, max_side))


class _Thumbnail(NamedTuple):
    score: float
    frame_index: int
    face_index: int
    pixels: np.ndarray


class ThumbnailWriter:
    """Writes the highest-scoring crop of each track when that track ends, so that few crops are in memory.

    `written_faces` has the frame index and the face index of each thumbnail, which also make up its file name.
    """

    def __init__(self, outputs: SourceOutputs, directory: str) -> None:
        self.written_faces: list[tuple[int, int]] = []
        self._outputs = outputs
        self._directory = directory
        self._best_thumbnails: dict[object, _Thumbnail] = {}
        self._written_keys: set[object] = set()

    def add(self, result: FrameResult) -> None:
        faces = result.detection.faces
        frame_index = result.frame.frame_index or 0
        ids = [0] * len(faces) if faces.ids is None else faces.ids.tolist()
        # A face without an id is a track of its own.
        keys = [track_id or (frame_index, index) for index, track_id in enumerate(ids)]
        for index, (key, score) in enumerate(zip(keys, faces.scores.tolist(), strict=True)):
            best = self._best_thumbnails.get(key)
            if key not in self._written_keys and (best is None or score > best.score):
                pixels = _downscale(crop(result.frame.pixels, faces[index : index + 1])[0], _THUMBNAIL_MAX_SIDE)
                self._best_thumbnails[key] = _Thumbnail(score, frame_index, index, pixels)
        self.flush(active_keys=set(keys))

    def flush(self, active_keys: Collection[object] = ()) -> None:
        for key in [key for key in self._best_thumbnails if key not in active_keys]:
            _, frame_index, face_index, pixels = self._best_thumbnails.pop(key)
            write_image(self._outputs, "review", f"{self._directory}/face-{frame_index}-{face_index}.jpg", pixels)
            self.written_faces.append((frame_index, face_index))
            self._written_keys.add(key)


def _downscale(pixels: np.ndarray, max_side: float) -> np.ndarray:
    height, width = pixels.shape[:2]
    scale = min(1.0, max_side / max(width, height))
    return resize(pixels, max(1, round(width * scale)), max(1, round(height * scale)))
