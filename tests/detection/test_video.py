"""The tracking loop, and the rotated passes that anonymisation adds to it."""

import numpy as np
import pytest
from support import assert_boxes_match, make_test_image, read_frames, run_cli_json, write_video

from unitbox import Faces
from unitbox.detection.detector import Detection
from unitbox.detection.video import UNTRACKED_ID, add_rotated_faces, track_frames
from unitbox.media.frames import Frame


def create_frames(images, fps=30):
    return [Frame("", *pixels.shape[1::-1], pixels, index, index / fps) for index, pixels in enumerate(images)]


def test_track_frames_gives_the_same_faces_in_batches_and_threads(detector):
    frames = create_frames(make_test_image(320, 200, [(60, 20 + 4 * index, 20)])[0] for index in range(7))
    online = [tracked.faces for tracked in track_frames(detector.detect_boxes, detector.threshold, frames)]
    parallel = [tracked.faces for tracked in track_frames(detector.detect_boxes, detector.threshold, frames, 3, 2)]
    assert parallel == online and [faces.ids.tolist() for faces in online] == [[1]] * 7


def test_detector_track_is_online_and_gives_the_ids_of_a_job(tmp_path, detector):
    images = [make_test_image(480, 200, [(60, 10 + 5 * n, 30), (50, 340, 40)][: 1 + (n > 3)])[0] for n in range(9)]
    source = write_video(tmp_path / "a.mp4", images)
    read_indices = []

    def read_camera():
        for frame in read_frames(source):
            read_indices.append(frame.frame_index)
            yield frame.pixels[..., ::-1]

    expected_ids = [[1]] * 4 + [[1, 2]] * 5
    online = [(read_indices[-1], sorted(faces.ids)) for faces in detector.track(read_camera(), bgr=True, fps=12)]
    assert online == list(enumerate(expected_ids))
    for options in ([], ["--blur", tmp_path / "out"], ["--threads", 1]):
        lines = run_cli_json("detect", source, *options)
        assert [sorted(face["id"] for face in line["faces"] if face["score"] > 0.4) for line in lines] == expected_ids
    assert detector(images[0]).ids is None


@pytest.mark.parametrize(("face_size", "frame_index"), [(20, 1), (26, 2), (32, 2)])
def test_track_frames_detects_a_small_face_in_a_single_1080p_frame(detector, face_size, frame_index):
    pixels, expected = make_test_image(1920, 1080, [(face_size, 900, 400)])
    frames = create_frames([make_test_image(1920, 1080, [])[0]] * frame_index + [pixels])
    *_, tracked = track_frames(detector.detect_boxes, detector.threshold, frames)
    assert_boxes_match(tracked.faces.xyxy, expected, 0.4)


@pytest.mark.parametrize(
    ("turns_by_frame", "cut_index", "expected_ids", "expected_pass_count"),
    [
        ([0] * 31, None, [[1]] * 31, 6),
        ([3] * 5, None, [[UNTRACKED_ID]] * 5, 7),
        ([0, 0, 1, 1], None, [[1], [1], [UNTRACKED_ID], [UNTRACKED_ID]], 7),
        ([None, None, 2, 2], 2, [[], [], [UNTRACKED_ID], [UNTRACKED_ID]], 7),
    ],
    ids=["upright", "sideways", "head rolls", "upside down after a cut"],
)
def test_add_rotated_faces_runs_only_the_rotation_that_adds_a_face(
    turns_by_frame, cut_index, expected_ids, expected_pass_count
):
    rotated_passes = []

    def detect_boxes(frames, threshold, quarter_turns):
        """Detect one face, only in the rotation that `turns_by_frame` gives."""
        rotated_passes.extend(turns for turns in quarter_turns if turns)
        faces = Faces(np.float32([[20, 20, 50, 60]]), np.float32([0.8]), 96, 64)
        return [Detection(faces if turns_by_frame[f.frame_index] in quarter_turns else faces[:0]) for f in frames]

    scenes = np.random.default_rng(0).integers(256, size=(2, 4, 6, 3), dtype=np.uint8).repeat(16, 1).repeat(16, 2)
    frames = create_frames(scenes[int(index >= (cut_index or 0))] for index in range(len(turns_by_frame)))
    tracked_frames = add_rotated_faces(detect_boxes, 0.4, track_frames(detect_boxes, 0.4, frames))
    assert [tracked.faces.ids.tolist() for tracked in tracked_frames] == expected_ids
    assert len(rotated_passes) == expected_pass_count
