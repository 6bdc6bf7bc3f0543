from dataclasses import replace

import cv2
import numpy as np
import pytest
from support import (
    FACE,
    PORTRAIT,
    assert_cli_error,
    list_files,
    make_test_image,
    run_cli,
    run_cli_json,
    save_test_image,
    write_text,
)

from unitbox import Detector, Faces, UnitBoxError, boxes, read_image
from unitbox.media.images import read_frame
from unitbox.metadata import BUNDLED_ONNX, LANDMARKS_CHECKPOINT, LANDMARKS_ONNX
from unitbox.outputs import align
from unitbox.outputs.aligning import TEMPLATE

POINTS = np.array([[203.5, 101], [246.5, 103], [224, 127], [201.5, 141], [245, 143.5]])  # Model-labelled.
EYE_DISTANCE = 43


@pytest.fixture(scope="module")
def landmark_detector():
    return Detector(landmarks=True)


def measure_error(points, expected=POINTS, scale=1):
    return np.linalg.norm(points - expected, axis=1).mean() / EYE_DISTANCE / scale


def rotate_sample(degrees):
    """The sample, turned about its face, with that face's box and points."""
    matrix = cv2.getRotationMatrix2D((225, 120), degrees, 1) + [[0, 0, 31], [0, 0, 136]]
    return (
        cv2.warpAffine(PORTRAIT, matrix, (512, 512)),
        FACE + [31, 136] * 2,
        (POINTS - 0.5) @ matrix[:, :2].T + matrix[:, 2] + 0.5,
    )


def test_the_points_lie_on_the_eyes_nose_and_mouth(landmark_detector, detector, tmp_path):
    faces = landmark_detector(PORTRAIT)
    assert measure_error(faces.landmarks[0]) < 0.07 and replace(faces, landmarks=None) == detector(PORTRAIT)
    assert landmark_detector(PORTRAIT[300:]).landmarks.shape == (0, 5, 2)
    assert measure_error(landmark_detector(PORTRAIT[..., 1]).landmarks[0]) < 0.07
    large = save_test_image(tmp_path / "x.jpg", cv2.resize(PORTRAIT, (4096, 4096)))
    assert measure_error(Detector(landmarks=True, min_face=400)(large).landmarks[0] / 8) < 0.07
    assert measure_error(Detector(landmarks=LANDMARKS_CHECKPOINT)(PORTRAIT).landmarks[0], faces.landmarks[0]) < 0.02
    assert LANDMARKS_ONNX.stat().st_size + LANDMARKS_CHECKPOINT.stat().st_size < 10**6


@pytest.mark.parametrize("degrees", range(0, 360, 30))
def test_any_roll_gives_the_right_points_and_an_upright_square(landmark_detector, degrees):
    pixels, box, expected = rotate_sample(degrees)
    (faces,) = landmark_detector.add_landmarks([read_frame(pixels)], [Faces(np.float32([box]), np.ones(1), 512, 512)])
    assert measure_error(faces.landmarks[0], expected) < 0.09
    upright = align(PORTRAIT, landmark_detector(PORTRAIT))[0]
    assert np.corrcoef(align(pixels, faces)[0][10:].ravel(), upright[10:].ravel())[0, 1] > 0.85


@pytest.mark.parametrize("quarter_turns", [1, 2, 3])
def test_a_face_found_sideways_gets_the_points_of_the_upright_one(landmark_detector, quarter_turns):
    points = landmark_detector(np.rot90(PORTRAIT, quarter_turns)).landmarks[0]
    for _ in range(quarter_turns):
        points = np.column_stack([512 - points[:, 1], points[:, 0]])
    assert measure_error(points) < 0.09


def test_tiny_and_cut_faces_get_sensible_points(landmark_detector):
    pixels, (box,) = make_test_image(64, 64, [(12, 20, 20)])
    assert measure_error((landmark_detector(pixels).landmarks[0] - box[:2]) * 116 / 12 + FACE[:2]) < 0.25
    assert measure_error(landmark_detector(PORTRAIT[80:, 200:]).landmarks[0] + (200, 80)) < 0.15
    odd = Faces(np.float32([[0, 0, 1, 1], [511, 0, 512, 512], [0, 0, 512, 512]]), np.ones(3), 512, 512)
    (faces,) = landmark_detector.add_landmarks([read_frame(PORTRAIT)], [odd])
    assert (
        abs(faces.landmarks - boxes.get_box_centres(odd.xyxy)[:, None]) < boxes.get_max_sides(odd.xyxy)[:, None, None]
    ).all()
    assert [square.shape for square in align(PORTRAIT, faces)] == [(112, 112, 3)] * 3


@pytest.mark.parametrize("size", [112, 224])
def test_aligning_puts_the_points_on_the_template_without_aliasing(size):
    points = (TEMPLATE + 0.5 + 0.5j) * 9 * np.exp(0.4j) + 500 + 50j
    pixels = np.zeros((1600, 1600, 3), np.uint8)
    for point in points:
        cv2.circle(pixels, (int(point.real), int(point.imag)), 20, (0, 255, 0), -1)
    pixels[:, ::2, 0] = 255
    faces = Faces(np.zeros((1, 4)), np.ones(1), 1600, 1600, np.column_stack([points.real, points.imag])[None])
    (square,) = align(pixels, faces, size)
    spots = cv2.connectedComponentsWithStats((square[..., 1] > 127).view(np.uint8))[3][1:] @ [1, 1j]
    assert abs(spots[:, None] - ((TEMPLATE + 0.5 + 0.5j) * size / 112 - 0.5 - 0.5j)).min(axis=0).max() < 0.4
    assert np.abs(square[..., 0].astype(int) - 128).max() < 6


def test_the_command_draws_aligns_and_reports_them(landmark_detector, detector, tmp_path):
    path = save_test_image(tmp_path / "x.png")
    (line,) = run_cli_json("detect", path, "--align", tmp_path / "aligned", "--draw", tmp_path / "drawn")
    faces = landmark_detector(PORTRAIT)
    assert np.array(line["faces"][0]["landmarks"]) == pytest.approx(faces.landmarks[0], abs=0.01)
    assert list_files(tmp_path / "aligned") == ["x-face1.png"]
    assert np.array_equal(read_image(line["faces"][0]["aligned"]), align(path, faces)[0])
    x, y = faces.landmarks[0, 2].astype(int)
    assert read_image(tmp_path / "drawn" / "x.png")[y, x].tolist() == [255, 220, 0]
    with pytest.raises(UnitBoxError, match="landmarks=True"):
        align(PORTRAIT, detector(PORTRAIT))
    assert_cli_error(run_cli("detect", path, "--model", LANDMARKS_ONNX), "does not detect faces")
    assert_cli_error(run_cli("detect", path, "--landmark-model", BUNDLED_ONNX), "does not detect landmarks")


def test_they_train_resume_export_and_score_as_a_detector_does(tmp_path):
    lines = []
    for number in range(10):
        pixels, box, points = rotate_sample(3 * number - 15)
        save_test_image(tmp_path / "set" / "images" / f"{number}.jpg", pixels)
        # Another convention than the bundled model's, so that there is something to learn.
        row = [*boxes.to_xywh(box[None])[0], *np.column_stack([points + (0, 9), np.zeros(5)]).ravel(), 1]
        lines += [f"# {number}.jpg", " ".join(map(str, row))]
    write_text(tmp_path / "set" / "label.txt", "\n".join(lines))
    fields = "--init bundled --steps 60 --batch-size 16 --turned-share 0 --learning-rate 0.001 --workers 0 --threads 1"
    command = ["train", "landmarks", "--data", tmp_path / "set", "--out", tmp_path / "run", *fields.split()]
    assert run_cli(*command).exit_code == run_cli(*command, "--resume").exit_code == 0
    (before,), (after,) = (
        run_cli_json("eval", "landmarks", tmp_path / "set", *model)
        for model in ([], ["--model", tmp_path / "run" / "best.onnx"])
    )
    assert (before["images"], after["images"], after["split"]) == (2, 2, "held-out")
    assert after["error"] < 0.08 < 0.15 < before["error"]
    assert (
        run_cli("export", tmp_path / "run" / "best.safetensors", "--out", tmp_path / "m.onnx", "--int8").exit_code == 0
    )
    assert measure_error(Detector(landmarks=tmp_path / "m.onnx")(PORTRAIT).landmarks[0], POINTS + (0, 9)) < 0.1


@pytest.mark.cuda
def test_cuda_gives_the_points_of_the_cpu(landmark_detector):
    assert (
        measure_error(
            Detector(landmarks=True, device="cuda")(PORTRAIT).landmarks[0], landmark_detector(PORTRAIT).landmarks[0]
        )
        < 0.03
    )
