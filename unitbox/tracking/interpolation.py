"""Boxes for the frames in which a track has no detection: inside its gaps, before its start and after its end."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from unitbox import boxes
from unitbox.faces import Faces
from unitbox.tracking.tracker import MAX_AGE_SECONDS, MIN_AGE_SECONDS, Track, TrackBox, TrackedFrame

# A track is extrapolated for as long as it lasted, up to this fraction of its `max_age`, and for at least one frame.
MAX_EXTRAPOLATION_RATIO = 0.6
MAX_BUFFERED_FRAMES = 64
SMOOTHING_RADIUS_FRAMES = 2
MAX_SMOOTHING_INSET = 0.06  # How far a smoothed edge may lie inside the unsmoothed one, in face sizes.
MIN_VISIBLE_FRACTION = 0.1

BoxesByTrack = dict[Track, TrackBox]


def interpolate_tracks(tracked_frames: Iterable[TrackedFrame]) -> Iterator[TrackedFrame]:
    """Yield each frame, about a second late, with smoothed boxes and with boxes of score 0 for undetected faces."""
    buffer: deque[TrackedFrame] = deque()
    history: deque[BoxesByTrack] = deque(maxlen=SMOOTHING_RADIUS_FRAMES)  # Newest first.
    # Each track that is not yet extrapolated backward, with the frame of its first detection.
    pending_starts: dict[Track, TrackedFrame] = {}

    def release_frame() -> TrackedFrame:
        for track, start in list(pending_starts.items()):
            if start in (buffer[0], *itertools.islice(buffer, 1, 2)) or start.timestamp - buffer[
                0
            ].timestamp <= _get_extrapolation_seconds(track):
                del pending_starts[track]
                _extrapolate_backward(track, list(itertools.islice(buffer, buffer.index(start) + 1))[::-1])
        tracked = buffer.popleft()
        future = [later.boxes_by_track for later in itertools.islice(buffer, SMOOTHING_RADIUS_FRAMES)]
        faces = _collect_faces(tracked, history, future)
        history.appendleft(tracked.boxes_by_track)
        return replace(tracked, faces=faces)

    for tracked in tracked_frames:
        for track, current in tracked.boxes_by_track.items() if buffer else ():
            previous = buffer[-1].boxes_by_track.get(track)
            if previous is None:
                pending_starts[track] = tracked
            elif current.score and not previous.score:
                _interpolate_gap(track, current.box, buffer)
        buffer.append(tracked)
        while len(buffer) > MAX_BUFFERED_FRAMES or (
            len(buffer) > 2 and tracked.timestamp - buffer[1].timestamp > MAX_AGE_SECONDS
        ):
            yield release_frame()
    while buffer:
        yield release_frame()


def _get_extrapolation_seconds(track: Track) -> float:
    duration = max(track.last_detection_time - track.start_time, MIN_AGE_SECONDS)
    return min(duration, MAX_EXTRAPOLATION_RATIO * track.max_age)


def _interpolate_gap(track: Track, end_box: np.ndarray, buffer: deque[TrackedFrame]) -> None:
    """Spread the drift of the optical-flow boxes over the gap at the end of `buffer`, so they lead to `end_box`."""
    newest_first = (tracked.boxes_by_track for tracked in reversed(buffer))
    gap = list(itertools.takewhile(lambda boxes_by_track: not boxes_by_track[track].score, newest_first))
    drift = end_box - gap[0][track].box
    for distance, boxes_by_track in enumerate(gap, 1):
        box = boxes_by_track[track].box + drift * (1 - distance / (len(gap) + 1))
        boxes_by_track[track] = boxes_by_track[track]._replace(box=box, is_interpolated=True)


def _extrapolate_backward(track: Track, newest_first: list[TrackedFrame]) -> None:
    """Add boxes by optical flow to the frames before `newest_first[0]`, which has the first detection of `track`."""
    box, _, track_id, _ = newest_first[0].boxes_by_track[track]
    velocity = np.zeros((1, 2), np.float32)
    for distance, (later, earlier) in enumerate(itertools.pairwise(newest_first)):
        if later.is_scene_cut or (
            distance and track.start_time - earlier.timestamp > _get_extrapolation_seconds(track)
        ):
            return
        velocity = later.downscaled.estimate_velocities(box[None], earlier.downscaled, velocity)
        shift = np.tile(velocity[0], 2)
        box = box + shift
        earlier.boxes_by_track[track] = TrackBox(box, 0.0, track_id, is_interpolated=True)


def _collect_faces(tracked: TrackedFrame, history: Sequence[BoxesByTrack], future: Sequence[BoxesByTrack]) -> Faces:
    """Return the boxes to mask in `tracked`. `history` and `future` are ordered by distance from it."""

    def is_masked(track: Track, state: TrackBox) -> bool:
        if state.score or state.is_interpolated or (history and history[0][track].score):
            return True
        return tracked.timestamp - track.last_detection_time <= _get_extrapolation_seconds(track)

    items = [item for item in tracked.boxes_by_track.items() if is_masked(*item)]
    states = dict(sorted(items, key=lambda item: (-item[1].score, item[1].id)))
    xyxy = _smooth_boxes(states, history, future)
    size = tracked.frame.width, tracked.frame.height
    clipped = boxes.clip(xyxy, *size)
    scores = np.array([state.score for state in states.values()], np.float32)
    ids = np.array([state.id for state in states.values()], int)
    is_visible = boxes.compute_box_areas(clipped) > MIN_VISIBLE_FRACTION * boxes.compute_box_areas(xyxy)
    return Faces(clipped, scores, *size, ids=ids)[is_visible]


def _smooth_boxes(states: BoxesByTrack, history: Sequence[BoxesByTrack], future: Sequence[BoxesByTrack]) -> np.ndarray:
    """Average each box with its neighbours in time, in symmetric pairs, so that it does not lag a moving face."""
    windows = []
    for track, state in states.items():
        windows.append(state.box)
        for earlier, later in zip(history, future, strict=False):
            has_pair = track in earlier and track in later
            windows += (earlier[track].box, later[track].box) if has_pair else (state.box, state.box)
    samples = np.array(windows, np.float32).reshape(len(states), 1 + 2 * min(len(history), len(future)), 4)
    xyxy = samples[:, 0]
    means = samples.mean(axis=1)
    insets = MAX_SMOOTHING_INSET * boxes.get_max_sides(xyxy)[:, None]
    inner_starts, inner_stops = xyxy[:, :2] + insets, xyxy[:, 2:] - insets
    starts, stops = np.minimum(means[:, :2], inner_starts), np.maximum(means[:, 2:], inner_stops)
    return np.hstack([starts, stops])
