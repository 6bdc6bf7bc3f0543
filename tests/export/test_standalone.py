import itertools
import subprocess
import sys
from dataclasses import replace

import cv2
import numpy as np
import onnx
import pytest
import torch
from support import FACE, PORTRAIT, assert_boxes_match, assert_cli_error, make_test_image, run_cli

from unitbox import Detector, boxes
from unitbox.detection.backends.runtime import open_session
from unitbox.export.bundled import get_standalone_path
from unitbox.export.stages import FIRST_LEVEL_INDEX, plan_levels
from unitbox.export.standalone import create_standalone_model
from unitbox.metadata import BUNDLED_CHECKPOINT, BUNDLED_ONNX, resolve_model_path
from unitbox.nn.checkpoints import load_checkpoint
from unitbox.nn.pyramid import detect_dense
from unitbox.pyramid import PyramidConfig, compute_scales, create_levels

SELFIE = cv2.warpAffine(PORTRAIT, np.array([[5.0, 0, -485], [0, 5, -240]]), (1280, 720)), FACE * 5 - [485, 240] * 2
GROUP = make_test_image(700, 420, [(116, 10, 10), (60, 300, 30), (20, 520, 60), (20, 620, 340)])


@pytest.fixture(scope="module")
def session():
    return open_session(get_standalone_path(landmarks=True).read_bytes(), 1)


def detect_boxes(session, pixels, **inputs):
    return session.run(["boxes"], {"pixels": np.ascontiguousarray(pixels), **inputs})[0]


def test_standalone_file_is_valid_onnx():
    for has_landmarks in (False, True):
        onnx.checker.check_model(get_standalone_path(has_landmarks), full_check=True)


def test_standalone_detects_any_face_size(session):
    scenes = [make_test_image(900, 800, [(size, 30, 20)]) for size in np.geomspace(18, 340, 12)]
    empty = [(np.zeros((*size, 3), np.uint8), []) for size in ((1, 1), (3, 900), (900, 1), (480, 640))]
    for pixels, expected in [*scenes, SELFIE, GROUP, *empty]:
        xyxy, scores, landmarks = session.run(None, {"pixels": pixels})
        assert_boxes_match(xyxy, expected, 0.55)
        assert scores.shape == (len(xyxy),) and (np.diff(scores) <= 0).all()
        assert landmarks.shape == (len(xyxy), 5, 2)


def test_standalone_detects_a_crowd_across_bands(session):
    """The first level has several bands, with a face at every offset from their edges, and averaging several chunks."""
    placements = [(100, x, y + x // 25) for x, y in itertools.product(range(0, 5800, 210), range(0, 4000, 240))]
    pixels, expected = make_test_image(6000, 4500, placements)
    assert_boxes_match(detect_boxes(session, pixels), expected, 0.5)


def test_standalone_ignores_alpha(session):
    rgba = np.dstack([GROUP[0], np.random.default_rng(0).integers(256, size=GROUP[0].shape[:2], dtype=np.uint8)])
    for actual, expected in zip(*(session.run(None, {"pixels": x}) for x in (rgba, GROUP[0])), strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_standalone_threshold_is_an_input_and_an_option(session, tmp_path):
    scores = session.run(["scores"], {"pixels": GROUP[0]})[0]
    threshold = scores[1:3].mean()
    assert len(detect_boxes(session, GROUP[0], threshold=np.array(threshold))) == 2
    assert len(detect_boxes(session, PORTRAIT, threshold=np.array(0.005, np.float32))) > 1
    result = run_cli("export", "lite", "--standalone", "--threshold", threshold, "--out", tmp_path / "faces.onnx")
    assert result.exit_code == 0
    assert len(detect_boxes(open_session((tmp_path / "faces.onnx").read_bytes(), 1), GROUP[0])) == 2


@pytest.mark.parametrize(("scale", "degrees"), [(0.3, 0), (1, 0), (1, 40), (4, -35)])
def test_standalone_landmarks_match_detector(session, scale, degrees):
    matrix = cv2.getRotationMatrix2D((225, 120), degrees, 1) * scale
    pixels = cv2.warpAffine(PORTRAIT, matrix, (round(400 * scale), round(260 * scale)))
    xyxy, _, landmarks = session.run(None, {"pixels": pixels})
    expected = Detector(landmarks=True)(pixels)
    assert_boxes_match(xyxy, expected.xyxy, 0.8)
    assert len(xyxy) == 1
    assert abs(landmarks - expected.landmarks).max() < 0.03 * boxes.get_max_sides(xyxy)[0]


def test_standalone_matches_dense_pyramid(session):
    network, metadata = load_checkpoint(BUNDLED_CHECKPOINT)
    images = torch.from_numpy(np.stack([GROUP[0], GROUP[0] * 0])).permute(0, 3, 1, 2).float()
    with torch.inference_mode():
        (xyxy, _), (no_boxes, _) = detect_dense(network, metadata, images, metadata.threshold)
    # A finer level's crop shifts its cells, which moves a small box by a pixel or two.
    np.testing.assert_allclose(np.sort(detect_boxes(session, GROUP[0]), axis=0), np.sort(xyxy, axis=0), atol=2)
    assert no_boxes.shape == (0, 4)


def test_plan_levels_matches_create_levels():
    rng = np.random.default_rng(0)
    multiscale = PyramidConfig(max_pixels=40_000, min_scale=0.37, max_scale=2, max_face_size=181)
    for config in (PyramidConfig(), multiscale, replace(multiscale, min_scale=0.05, max_scale=4, max_face_size=32)):
        for width, height in (2 ** rng.uniform(0, 13.5, (20, 2))).astype(int).tolist():
            whole_levels, finer_levels = create_levels(config, width, height, compute_scales(config, width, height))
            table, start, stop = plan_levels(config, torch.tensor([height, width], dtype=torch.float32))
            assert FIRST_LEVEL_INDEX - start == len(whole_levels) - 1
            np.testing.assert_allclose(table[start:stop], whole_levels[::-1] + finer_levels, rtol=0.005)


def test_int8_network_composes_into_a_standalone_file():
    model = create_standalone_model(onnx.load(BUNDLED_ONNX))
    assert model.ByteSize() < BUNDLED_ONNX.stat().st_size + 100_000  # All levels share the weights.
    assert_boxes_match(detect_boxes(open_session(model.SerializeToString(), 1), GROUP[0]), GROUP[1], 0.55)


def test_paper_model_exports_standalone(tmp_path):
    assert run_cli("export", "paper", "--standalone", "--out", tmp_path / "faces.onnx").exit_code == 0
    pixels = PORTRAIT[30:220, 140:310]
    actual = detect_boxes(open_session((tmp_path / "faces.onnx").read_bytes(), 1), pixels)
    assert_boxes_match(actual, Detector("paper", decoder="nms")(pixels).xyxy, 0.95)


def test_landmark_model_is_refused_as_standalone(tmp_path):
    checkpoint = resolve_model_path("landmarks", checkpoint=True)
    assert_cli_error(run_cli("export", checkpoint, "--standalone", "--out", tmp_path / "x.onnx"), "face detector")


@pytest.mark.parametrize(("name", "options"), [("bundled", []), ("lite", ["--landmarks"])])
def test_bundled_standalone_export_needs_no_pytorch(tmp_path, name, options):
    program = (
        "import runpy, sys; sys.modules.update(torch=None, onnx=None); runpy.run_module('unitbox', {}, '__main__')"
    )
    arguments = ["export", name, "--standalone", *options, "--out", tmp_path / "faces.onnx"]
    subprocess.run([sys.executable, "-c", program, *arguments], check=True)
    assert (tmp_path / "faces.onnx").read_bytes() == get_standalone_path(bool(options)).read_bytes()
