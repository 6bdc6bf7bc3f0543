"""Association and interpolation, on synthetic frames with known boxes."""

import cv2
import numpy as np
import pytest
from support import FACE, PORTRAIT

from unitbox import Faces, boxes
from unitbox.media.frames import Frame
from unitbox.tracking import Tracker, interpolate_tracks

WIDTH, HEIGHT, FPS = 480, 240, 25
HEAD = cv2.resize(PORTRAIT[10:230, 140:310], None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
HEAD_BOX = (FACE - [140, 10, 140, 10]) / 2


def render_frame(*lefts, head=HEAD, background_seed=0):
    """Return an image with `head` at each of `lefts`, and the faces' boxes."""
    rng = np.random.default_rng(background_seed)
    pixels = cv2.resize(rng.integers(60, 200, (4, 8, 3), np.uint8), (WIDTH, HEIGHT))
    for left in lefts:
        pixels[60 : 60 + head.shape[0], left : left + head.shape[1]] = head
    return pixels, np.float32([HEAD_BOX + [left, 60, left, 60] for left in lefts]).reshape(-1, 4)


def track_steps(steps):
    """Each step is an image, its boxes, and their scores. A score of 0 is a missed detection."""
    tracker = Tracker(0.3)
    for index, (pixels, xyxy, scores) in enumerate(steps):
        faces = Faces(np.float32(xyxy), np.full(len(xyxy), scores, np.float32), WIDTH, HEIGHT)
        yield tracker.update(Frame("", WIDTH, HEIGHT, pixels, index, index / FPS), faces[faces.scores > 0])


def get_ids(steps):
    return [tracked.faces.ids.tolist() for tracked in track_steps(steps)]


def get_interpolated_faces(steps):
    return [tracked.faces for tracked in interpolate_tracks(track_steps(steps))]


def test_tracker_continues_but_never_starts_a_track_with_a_weak_score():
    scores = [0.15, 0.8, 0.15, 0.15, 0.8]
    assert get_ids((*render_frame(10 + 8 * index), score) for index, score in enumerate(scores)) == [[]] + [[1]] * 4


@pytest.mark.parametrize(
    "later_steps",
    [
        [(*render_frame(100), 0), (*render_frame(100), 0.8)],
        [(*render_frame(100, background_seed=1), 0.8)],
        [(*render_frame(100, head=HEAD[:, ::-1]), 0.8)],
        [(*render_frame(100, head=HEAD[..., ::-1]), 0.8)],
        [(*render_frame(300), 0.8)],
    ],
    ids=["one-frame gap", "scene cut", "other structure", "other colour", "position jump"],
)
def test_tracker_assigns_a_new_id_when_identity_is_in_doubt(later_steps):
    assert get_ids([(*render_frame(100), 0.8)] * 3 + later_steps)[-1] == [2]


@pytest.mark.parametrize("duration_frames", [12, 25, 50])
def test_tracker_ends_an_id_in_the_first_half_of_a_dissolve(duration_frames):
    first, xyxy = render_frame(100)
    second, _ = render_frame(100, head=HEAD[:, ::-1], background_seed=1)
    weights = np.clip(np.arange(-5, duration_frames) / duration_frames, 0, 1)
    ids = np.ravel(get_ids((cv2.addWeighted(first, 1 - w, second, w, 0), xyxy, 0.8) for w in weights))
    assert (ids[weights == 0] == 1).all() and (ids[weights >= 0.5] != 1).all()


@pytest.mark.parametrize("speed", [1, 4])
def test_tracker_keeps_an_id_during_a_pan(speed):
    image = cv2.resize(PORTRAIT, None, fx=1.25, fy=1.25)
    steps = [(image[:HEIGHT, x : x + WIDTH], [FACE * 1.25 - [x, 0, x, 0]], 0.8) for x in range(0, 30 * speed, speed)]
    assert get_ids(steps) == [[1]] * 30


@pytest.mark.parametrize("speed", [3, 7, 12, 25])
def test_tracker_passes_no_id_between_identical_faces_that_cross(speed):
    steps = []
    for left in range(20, 370, speed):
        pixels, xyxy = render_frame(391 - left, left)
        steps.append((pixels, xyxy[1:] if boxes.compute_iou(*xyxy) > 0.2 else xyxy[::-1], 0.8))
    ids_by_frame = get_ids(steps)
    assert not {ids[0] for ids in ids_by_frame} & {ids[1] for ids in ids_by_frame if len(ids) > 1}
    assert ids_by_frame[0] == ids_by_frame[3] and ids_by_frame[-1] == ids_by_frame[-3]


@pytest.mark.parametrize(("inner_score", "expected_count"), [(0.4, 1), (0.7, 2)])
def test_tracker_starts_a_track_inside_a_face_only_with_a_comparable_score(inner_score, expected_count):
    pixels, (box,) = render_frame(100)
    (ids,) = get_ids([(pixels, [box, box + [12, 35, -12, -2]], [0.85, inner_score])])
    assert len(ids) == expected_count


def test_interpolate_tracks_covers_a_face_before_between_and_after_its_detections():
    scores = [0] * 10 + [0.8] * 12 + [0] * 20 + [0.8] * 5 + [0] * 10
    steps = [(*render_frame(int(190 + 170 * np.sin(index / 9))), score) for index, score in enumerate(scores)]
    for (_, expected, score), faces in zip(steps, get_interpolated_faces(steps), strict=True):
        assert faces.scores.tolist() == [pytest.approx(score)] and boxes.compute_iou(faces.xyxy, expected) > 0.7


def test_interpolate_tracks_stops_at_scene_cuts():
    steps = [(*render_frame(background_seed=1), 0)] * 5 + [(*render_frame(100), 0.8)] * 20
    steps += [(*render_frame(background_seed=2), 0)] * 5
    assert [len(faces) for faces in get_interpolated_faces(steps)] == [0] * 5 + [1] * 20 + [0] * 5


@pytest.mark.parametrize(("score", "expected_counts"), [(0.4, [1, 1, 0, 0, 0, 0, 0, 1, 1]), (0.8, [1] * 9)])
def test_interpolate_tracks_joins_isolated_detections_only_if_they_are_strong(score, expected_counts):
    steps = [(*render_frame(100), score if index in (10, 18) else 0) for index in range(30)]
    counts = [len(faces) for faces in get_interpolated_faces(steps)]
    assert counts[10:19] == expected_counts and counts[0] == counts[-1] == 0


def test_interpolate_tracks_reduces_jitter():
    pixels, xyxy = render_frame(100)
    jittered = xyxy + np.random.default_rng(0).normal(0, 1.5, (40, 1, 4))
    smoothed = [faces.xyxy for faces in get_interpolated_faces((pixels, box, 0.8) for box in jittered)]
    assert abs(np.diff(smoothed, axis=0)).mean() < 0.4 * abs(np.diff(jittered, axis=0)).mean()


def test_interpolate_tracks_buffers_about_one_second():
    read_indices = []

    def generate_steps():
        for index in range(100):
            read_indices.append(index)
            yield *render_frame(), 0

    tracked_frames = interpolate_tracks(track_steps(generate_steps()))
    assert max(len(read_indices) - tracked.frame.frame_index for tracked in tracked_frames) < 1.2 * FPS
