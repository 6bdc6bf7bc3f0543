from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from support import (
    FACE,
    PORTRAIT,
    RecordingBackend,
    assert_boxes_match,
    make_test_image,
    run_cli_json,
    save_test_image,
)

from unitbox import Detector, boxes
from unitbox.detection.backends.cuda import CudaBackend
from unitbox.media.images import read_frame
from unitbox.metadata import BUNDLED_CHECKPOINT
from unitbox.nn.checkpoints import load_checkpoint
from unitbox.outputs import draw


def make_size_ramp(min_size):
    sizes = np.geomspace(min_size, 60, 11)
    return make_test_image(900, 400, [(size, 70 * index, 20 * index) for index, size in enumerate(sizes)])[0]


def test_finer_levels_find_small_faces_in_a_fraction_of_the_pixels():
    pixels, expected = make_test_image(1600, 1200, [(20, 100 + 290 * k, 90 + 210 * k) for k in range(5)])
    backend = RecordingBackend()
    faces = Detector(backend, max_size=1400)(pixels)
    assert_boxes_match(faces.xyxy, expected, 0.5)
    assert backend.pixels < 0.4 * 1400 * 1050
    assert Detector(RecordingBackend(max_scale=None), max_size=700)(pixels).scores.sum() < 0.85 * faces.scores.sum()


def test_a_clear_portrait_runs_no_finer_level():
    backend = RecordingBackend()
    assert len(Detector(backend)(make_test_image(320, 240, [(90, 60, 20)])[0])) == 1
    assert backend.shapes == [(1, 176, 240)]


def test_threshold_only_filters_and_bgr_only_swaps_channels():
    pixels = make_size_ramp(4)
    faces = Detector(threshold=0.02)(pixels)
    assert faces.scores.min() < 0.2 < 0.6 < faces.scores.max()
    for threshold in (0.2, 0.4, 0.6):
        assert Detector(threshold=threshold)(pixels[..., ::-1], bgr=True) == faces[faces.scores >= threshold]


@pytest.mark.parametrize("max_size", [900, 1000, 5000])
def test_max_size_over_the_image_size_changes_nothing(detector, max_size):
    assert Detector(max_size=max_size)(make_size_ramp(8)) == detector(make_size_ramp(8))


def test_min_face_finds_faces_of_that_size_in_proportionally_fewer_pixels(tmp_path):
    pixel_counts = []
    for size in (30, 60, 120):
        placements = [(size, 100, 100), (size * 3, 1200, 600), (size / 2.5, 600, 1300)]
        pixels, expected = make_test_image(2400, 1600, placements)
        backend = RecordingBackend()
        assert_boxes_match(Detector(backend, min_face=size)(pixels).xyxy, expected[:2], 0.5)
        pixel_counts.append(backend.pixels)
    assert pixel_counts[0] > 3 * pixel_counts[1] > 6 * pixel_counts[2]
    assert len(run_cli_json("detect", save_test_image(tmp_path / "x.jpg", pixels), "--min-face", 120)[0]["faces"]) == 2


@pytest.mark.parametrize("limits", [{"min_face": 200}, {"min_face": 40}, {"min_face": 18}, {"max_size": 200}])
def test_size_limits_do_not_reduce_anonymisation(limits):
    pixels, expected = make_test_image(900, 500, [(12, 50, 50), (24, 300, 80), (120, 560, 100)])
    (detection,) = Detector(**limits).detect_batch([read_frame(pixels)], for_anonymisation=True)
    assert (boxes.match_by_iou(expected, detection.faces.xyxy)[1] > 0.4).all()


@pytest.mark.parametrize("decoder", ["nms", "ellipse"])
@pytest.mark.parametrize("turns", [1, 2, 3])
def test_a_rotation_gives_the_upright_faces_in_the_frames_own_pixels(turns, decoder):
    upright, _ = make_test_image(640, 400, [(116, 20, 30), (40, 500, 200)])
    detector = Detector(decoder=decoder)
    expected = detector(upright)
    masks = np.zeros((len(expected), 400, 640), np.uint8)
    for mask, (left, top, right, bottom) in zip(masks, expected.xyxy.round().astype(int), strict=True):
        mask[top:bottom, left:right] = 1
    rotated_xywh = np.array([cv2.boundingRect(np.rot90(mask, -turns).copy()) for mask in masks])
    (detection,) = detector.detect_boxes([read_frame(np.rot90(upright, -turns))], detector.threshold, [turns])
    assert_boxes_match(detection.faces.xyxy, boxes.from_xywh(rotated_xywh), 0.93)
    assert np.array_equal(detection.compute_heatmap(), np.rot90(detector.heatmap(upright), -turns))
    if decoder == "ellipse":
        assert detection.faces.ellipses[:, 3:] == pytest.approx(boxes.get_box_centres(detection.faces.xyxy), abs=12)


@pytest.mark.parametrize(("cell_size", "margin"), [(36, 80), (26, 80), (26, 62), (30, 58)])
def test_a_grid_of_one_repeated_face_is_anonymised(detector, cell_size, margin):
    head = PORTRAIT[120 - margin : 120 + margin, 225 - margin : 225 + margin]
    grid = np.tile(cv2.resize(head, (cell_size, cell_size), interpolation=cv2.INTER_AREA), (10, 30, 1))
    faces = detector.detect_batch([read_frame(grid)], for_anonymisation=True)[0].faces
    assert len(np.unique(boxes.get_box_centres(faces.xyxy) // cell_size, axis=0)) >= 0.97 * 300


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("settings", [{}, {"min_face": 70}, {"decoder": "ellipse"}])
def test_the_dense_pyramid_finds_the_faces_of_the_loop(tmp_path, device, settings):
    network, metadata = load_checkpoint(BUNDLED_CHECKPOINT)
    backend = CudaBackend(network.to(device).fuse_layers(), metadata, torch.device(device), mixed=device == "cuda")
    shapes = [(640, 480), (600, 450), (640, 480), (333, 301)]
    images = [make_test_image(*shape, [(80, 5, 9 * k), (18, 250, 200)])[0] for k, shape in enumerate(shapes)]
    images += [PORTRAIT[400:, :200], save_test_image(tmp_path / "x.jpg", cv2.resize(PORTRAIT, (768, 768)))]
    loop, dense = Detector(BUNDLED_CHECKPOINT, **settings), Detector(backend, **settings)
    for image, faces in zip(images, dense.stream(images), strict=True):
        assert_boxes_match(faces.xyxy, loop(image).xyxy, 0.8)
    assert dense.heatmap(images[0]) == pytest.approx(loop.heatmap(images[0]), abs=0.25)


def test_ellipses_reach_python_the_json_and_the_drawing(tmp_path, detector):
    faces = Detector(decoder="ellipse")(PORTRAIT)
    a, b, _, x, y = faces.ellipses[0]
    assert (x, y) == pytest.approx(boxes.get_box_centres(FACE[None])[0], abs=10)
    assert 4 * a * b == pytest.approx(boxes.compute_box_areas(faces.xyxy)[0], rel=0.2)
    path = save_test_image(tmp_path / "x.png")
    (line,) = run_cli_json("detect", path, "--decoder", "ellipse", "--draw", tmp_path / "out")
    assert line["faces"][0]["ellipse"] == pytest.approx(faces.ellipses[0].tolist(), abs=1e-3)
    drawn = read_frame(tmp_path / "out" / "x.png").pixels
    assert (drawn != draw(PORTRAIT, replace(faces, ellipses=None))).any(axis=2).sum() > 3 * (a + b)
    assert detector(PORTRAIT).ellipses is None


def test_the_dense_pyramid_reports_no_box_in_the_padding():
    network, metadata = load_checkpoint(BUNDLED_CHECKPOINT)
    backend = CudaBackend(network.fuse_layers(), metadata, torch.device("cpu"))
    faces = Detector(backend, threshold=1e-5)(PORTRAIT[:130, 160:290])  # Padded to 192 by 192.
    assert len(faces) > 1
    assert boxes.get_box_sizes(faces.xyxy).min() >= 1
