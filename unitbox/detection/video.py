"""The tracking loop: full detection on every frame of a video, then association with the tracks so far."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from unitbox import boxes
from unitbox.faces import Faces
from unitbox.media.frames import Frame
from unitbox.parallel import batches, ordered_map
from unitbox.tracking import Track, TrackedFrame, Tracker

# Multiples of the detector's threshold: the lowest score that starts a track, and the lowest that continues one.
ANONYMISATION_THRESHOLD_RATIO, TRACK_LOW_THRESHOLD_RATIO = 0.7, 0.3
LOST_FACE_SEARCH_RATIO = 3.0  # The side of the region around a lost face, in face sizes.
ROTATION_PROBE_INTERVAL_FRAMES = 30
UNTRACKED_ID = 0

# `Detector.detect_boxes(frames, threshold, quarter_turns)`, which returns one `Detection` for each frame.
DetectBoxes = Callable[[Sequence[Frame], float, Sequence[int]], Sequence[Any]]


def track_frames(
    detect_boxes: DetectBoxes, threshold: float, frames: Iterable[Frame], batch_size: int = 1, threads: int = 1
) -> Iterator[TrackedFrame]:
    """Yield each frame with its tracks. With the default `batch_size` and `threads`, before the next frame is read."""

    def detect_batch(batch: list[Frame]) -> Iterable[tuple[Frame, Any]]:
        return zip(batch, detect_boxes(batch, threshold * TRACK_LOW_THRESHOLD_RATIO, (0,)), strict=True)

    tracker = Tracker(threshold * ANONYMISATION_THRESHOLD_RATIO)
    results = ordered_map(detect_batch, batches(frames, batch_size), threads)
    for frame, detection in itertools.chain.from_iterable(results):
        yield replace(tracker.update(frame, detection.faces), confidence_maps=detection.confidence_maps)


def add_rotated_faces(
    detect_boxes: DetectBoxes, threshold: float, tracked_frames: Iterable[TrackedFrame]
) -> Iterator[TrackedFrame]:
    """Add the faces that only a rotated pass detects, with `UNTRACKED_ID`, so that the tracks' ids stay as they are.

    All three rotations run periodically, at a scene cut, and when a confirmed face is lost, which may have rolled. If
    one has the frame's best score, it runs on every frame until the next probe. The others add only near a lost face.
    """
    min_score = threshold * ANONYMISATION_THRESHOLD_RATIO
    selected_turns = 0
    previous_tracks: list[Track] = []
    for frame_index, tracked in enumerate(tracked_frames):
        states = tracked.boxes_by_track
        lost_boxes = [states[t].box for t in previous_tracks if t in states and states[t].score < min_score]
        previous_tracks = [track for track, state in states.items() if track.is_confirmed and state.score >= threshold]
        is_probe = lost_boxes or tracked.is_scene_cut or frame_index % ROTATION_PROBE_INTERVAL_FRAMES == 0
        rotated_by_turns = {
            turns: detect_boxes([tracked.frame], min_score, (turns,))[0].faces
            for turns in (1, 2, 3)
            if is_probe or turns == selected_turns
        }
        if is_probe:
            best_scores = [rotated.scores.max(initial=0) for rotated in rotated_by_turns.values()]
            selected_turns = int(np.argmax([tracked.faces.scores.max(initial=threshold), *best_scores]))
        faces = tracked.faces
        for turns, rotated in rotated_by_turns.items():
            is_new = boxes.match_by_iou(rotated.xyxy, faces.xyxy[faces.scores > 0])[1] < boxes.NMS_IOU_THRESHOLD
            added = rotated[is_new & (turns == selected_turns or _is_near(rotated.xyxy, lost_boxes))]
            faces = Faces.concatenate([faces, replace(added, ids=np.full(len(added), UNTRACKED_ID))]).sort_by_score()
        yield replace(tracked, faces=faces)


def _is_near(xyxy: np.ndarray, lost_boxes: list[np.ndarray]) -> np.ndarray:
    """Return the mask of `xyxy` that intersect the search region around any of `lost_boxes`."""
    lost_xyxy = np.reshape(lost_boxes, (-1, 4))
    sides = LOST_FACE_SEARCH_RATIO * boxes.get_max_sides(lost_xyxy)[:, None]
    regions = boxes.cxcywh_to_xyxy(boxes.get_box_centres(lost_xyxy), sides)
    return boxes.compute_intersections(xyxy[:, None], regions).any(axis=1)
