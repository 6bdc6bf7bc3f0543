"""Association of detections with tracks, and the ids that `--keep` relies on.

A track is permissive, because it only decides where masks go. Its id is strict, because a wrong id shows a face: the
track takes a new id after a gap, an ambiguous match, a nearby occlusion, a dissolve or an appearance jump.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from unitbox import boxes
from unitbox.faces import Faces
from unitbox.media.frames import Frame
from unitbox.tracking.appearance import DESCRIPTOR_LENGTH, compare_appearance
from unitbox.tracking.motion import DissolveDetector, DownscaledFrame, SceneCutDetector

# A detection's confidence is its score, rescaled to run from 0 at the tracker's threshold to 1.
MIN_CONFIRMATION_CONFIDENCE = 0.5
# A lost track lives longer for each unit of confidence so far, so that sporadic false positives are not joined up.
MIN_AGE_SECONDS, MAX_AGE_SECONDS, AGE_SECONDS_PER_CONFIDENCE = 0.05, 1.0, 0.5
# A cost is the distance between box centres in face sizes, plus the absolute log ratio of the sizes.
MAX_MATCH_COST, MIN_COST_MARGIN, MAX_OCCLUSION_COST = 1.0, 0.25, 1.5
MIN_OCCLUSION_IOU = 0.2
# The limit on the appearance distance between consecutive frames rises with the track's recent peak distance.
MIN_APPEARANCE_LIMIT, MAX_APPEARANCE_LIMIT = 0.09, 0.4
PEAK_DISTANCE_RATIO, PEAK_DISTANCE_DECAY, MIN_PEAK_DISTANCE = 1.5, 0.9, 0.06
MIN_PART_CONTAINMENT, MAX_PART_SCORE_RATIO = 0.7, 0.6


@dataclass(eq=False, slots=True)
class Track:
    """`box` is a detection if `score` is positive. Otherwise the track is lost, and `box` comes from optical flow."""

    box: np.ndarray
    start_time: float
    last_detection_time: float = 0.0
    id: int = 0
    score: float = 0.0
    is_confirmed: bool = False
    max_age: float = MIN_AGE_SECONDS
    peak_distance: float = MIN_PEAK_DISTANCE
    descriptor: np.ndarray = field(default_factory=lambda: np.zeros(DESCRIPTOR_LENGTH, np.float32))
    velocity: np.ndarray = field(default_factory=lambda: np.zeros(2, np.float32))  # In pixels per frame.


class TrackBox(NamedTuple):
    """A track's state in one frame. `is_interpolated` marks a box that was computed from a later detection."""

    box: np.ndarray
    score: float
    id: int
    is_interpolated: bool = False


@dataclass(frozen=True, eq=False)
class TrackedFrame:
    """A frame, its detections with ids, and the box of every track, lost ones included."""

    frame: Frame
    faces: Faces
    downscaled: DownscaledFrame
    is_scene_cut: bool
    boxes_by_track: dict[Track, TrackBox]
    confidence_maps: Sequence[np.ndarray] = ()

    @property
    def timestamp(self) -> float:
        return self.frame.timestamp or 0.0


class Tracker:
    """A detection that scores `threshold` starts a track; a weaker one can only continue one."""

    def __init__(self, threshold: float) -> None:
        self.threshold = threshold
        self._tracks: list[Track] = []
        self._previous: DownscaledFrame | None = None
        self._cut_detector = SceneCutDetector()
        self._dissolve_detector = DissolveDetector()
        self._ids = itertools.count(1)

    def update(self, frame: Frame, faces: Faces) -> TrackedFrame:
        """Advance the tracks to `frame`, whose detections are `faces`."""
        timestamp = frame.timestamp or 0.0
        downscaled = DownscaledFrame(frame)
        is_scene_cut = self._cut_detector.is_scene_cut(self._previous, downscaled)
        if is_scene_cut:
            self._tracks = []
        # A track with a detection in the previous frame stays, whatever that frame's duration.
        self._tracks = [t for t in self._tracks if t.score or timestamp - t.last_detection_time <= t.max_age]

        matches, ambiguous = self._match_detections(faces)
        if self._dissolve_detector.is_dissolve(downscaled):
            ambiguous = set(self._tracks)
        for index in self._select_new_detections(faces, matches):
            matches[index] = Track(faces.xyxy[index], timestamp)
            self._tracks.append(matches[index])
        indices = sorted(matches)
        faces = faces[np.array(indices, int)]
        detected = [matches[index] for index in indices]
        for track, score in zip(detected, faces.scores.tolist(), strict=True):
            confidence = max(score - self.threshold, 0) / (1 - self.threshold)
            track.is_confirmed |= confidence >= MIN_CONFIRMATION_CONFIDENCE
            track.max_age = min(track.max_age + AGE_SECONDS_PER_CONFIDENCE * confidence, MAX_AGE_SECONDS)

        detected_set = set(detected)
        lost = [track for track in self._tracks if track not in detected_set]
        if lost and self._previous:
            _propagate_lost_tracks(lost, self._previous, downscaled)
        if detected:
            self._assign_ids(frame, faces.xyxy, detected, lost, ambiguous)
            _move_tracks(detected, faces, timestamp)
        for track in lost:
            track.score = 0.0

        self._previous = downscaled
        faces = replace(faces, ids=np.array([track.id for track in detected], int))
        boxes_by_track = {track: TrackBox(track.box, track.score, track.id) for track in self._tracks}
        return TrackedFrame(frame, faces, downscaled, is_scene_cut, boxes_by_track)

    def _match_detections(self, faces: Faces) -> tuple[dict[int, Track], set[Track]]:
        """Return the track for each matched index of `faces`, and the tracks whose match is ambiguous."""
        matches: dict[int, Track] = {}
        ambiguous: set[Track] = set()
        is_weak = faces.scores < self.threshold
        # Lost tracks take only the detections that are left, so that a stale box never competes with a current one.
        for tracks in ([t for t in self._tracks if t.score], [t for t in self._tracks if not t.score]):
            if not tracks or len(matches) == len(faces):
                continue
            costs = _compute_match_costs(tracks, faces.xyxy) + MIN_COST_MARGIN * is_weak
            costs[:, list(matches)] = np.inf
            costs[np.outer([not (track.score or track.is_confirmed) for track in tracks], is_weak)] = np.inf
            best_indices = costs.argmin(axis=1)
            best_costs = costs.min(axis=1)
            is_mutual = costs.argmin(axis=0)[best_indices] == np.arange(len(tracks))
            limits = best_costs + MIN_COST_MARGIN
            candidate_counts = (costs < limits[:, None]).sum(axis=1) + (costs[:, best_indices] < limits).sum(axis=0)
            is_matched = is_mutual & (best_costs < MAX_MATCH_COST)
            matches.update(zip(best_indices[is_matched].tolist(), itertools.compress(tracks, is_matched), strict=True))
            ambiguous.update(itertools.compress(tracks, candidate_counts > 2))
        return matches, ambiguous

    def _select_new_detections(self, faces: Faces, matches: dict[int, Track]) -> list[int]:
        """Return the indices of `faces` that start a track. A part of a stronger face, such as a mouth, does not."""
        indices = [index for index in np.flatnonzero(faces.scores >= self.threshold).tolist() if index not in matches]
        if not indices:
            return []
        xyxy = faces.xyxy[indices, None]
        is_part = boxes.compute_intersections(xyxy, faces.xyxy) > MIN_PART_CONTAINMENT * boxes.compute_box_areas(xyxy)
        is_part &= faces.scores[indices, None] < MAX_PART_SCORE_RATIO * faces.scores
        return list(itertools.compress(indices, ~is_part.any(axis=1)))

    def _assign_ids(
        self, frame: Frame, xyxy: np.ndarray, detected: list[Track], lost: list[Track], ambiguous: set[Track]
    ) -> None:
        """Give a new id to each `detected` track whose identity is in doubt. Scores are still the previous frame's."""
        is_doubtful = np.array([not track.score or track in ambiguous for track in detected])
        # A face that appears or disappears beside another may have changed places with it.
        toggled = [track for track in lost if track.score] + [track for track in detected if not track.score]
        if toggled := [track for track in toggled if track.is_confirmed]:
            is_doubtful |= _compute_match_costs(toggled, xyxy).min(axis=0) < MAX_OCCLUSION_COST
        # A detection on a lost track may be either face, or both.
        if occluded_xyxy := [track.box for track in lost if track.is_confirmed]:
            is_doubtful |= boxes.match_by_iou(xyxy, np.array(occluded_xyxy))[1] > MIN_OCCLUSION_IOU
        peaks = np.array([track.peak_distance for track in detected])
        references = np.array([track.descriptor for track in detected])
        descriptors, distances = compare_appearance(frame, xyxy, references, np.where(is_doubtful, np.inf, peaks))
        is_doubtful |= distances > np.minimum(MIN_APPEARANCE_LIMIT + PEAK_DISTANCE_RATIO * peaks, MAX_APPEARANCE_LIMIT)
        for track in itertools.compress(detected, is_doubtful):
            track.id = next(self._ids)
        for track, descriptor, distance in zip(detected, descriptors, distances.tolist(), strict=True):
            track.descriptor = descriptor
            if track.score:
                track.peak_distance = max(distance, PEAK_DISTANCE_DECAY * track.peak_distance, MIN_PEAK_DISTANCE)


def _compute_match_costs(tracks: list[Track], xyxy: np.ndarray) -> np.ndarray:
    """Return costs (tracks, boxes), from each track's last position or its predicted one, whichever is nearer."""
    track_xyxy = np.array([track.box for track in tracks])
    velocities = np.array([track.velocity for track in tracks])
    steps = boxes.get_box_centres(xyxy).T[:, None] - boxes.get_box_centres(track_xyxy).T[..., None]
    distances = np.minimum(np.hypot(*steps), np.hypot(*(steps - velocities.T[..., None])))
    track_sizes = boxes.get_max_sides(track_xyxy)[:, None]
    sizes = boxes.get_max_sides(xyxy)
    return distances / np.sqrt(track_sizes * sizes) + abs(np.log(sizes / track_sizes))


def _move_tracks(tracks: list[Track], faces: Faces, timestamp: float) -> None:
    """Move each of `tracks` to its row of `faces`."""
    steps = boxes.get_box_centres(faces.xyxy - np.array([track.box for track in tracks]))
    velocities = (np.array([track.velocity for track in tracks]) + steps) / 2
    for track, box, velocity, score in zip(tracks, faces.xyxy, velocities, faces.scores.tolist(), strict=True):
        if track.score:
            track.velocity = velocity
        track.box = box
        track.score = score
        track.last_detection_time = timestamp


def _propagate_lost_tracks(tracks: list[Track], previous: DownscaledFrame, current: DownscaledFrame) -> None:
    xyxy = np.array([track.box for track in tracks])
    velocities = previous.estimate_velocities(xyxy, current, np.array([track.velocity for track in tracks]))
    for track, box, velocity in zip(tracks, xyxy + np.tile(velocities, 2), velocities, strict=True):
        track.box = box
        track.velocity = velocity
