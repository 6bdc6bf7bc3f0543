"""The derived files in unitbox/weights/ match their checkpoints. `python tools/build_weights.py` regenerates them."""

import numpy as np
import onnx
import pytest
from support import FACE, PORTRAIT, assert_boxes_match, make_test_image

from unitbox import Detector
from unitbox.detection.backends import open_backend
from unitbox.detection.backends.runtime import open_session
from unitbox.export.bundled import get_standalone_path
from unitbox.export.graph import create_network_model
from unitbox.export.standalone import create_standalone_model
from unitbox.media.resizing import resize
from unitbox.metadata import BUNDLED_CHECKPOINT, LANDMARKS_ONNX, resolve_model_path


def test_paper_graph_reads_its_checkpoint():
    pixels = PORTRAIT[30:220, 140:310]
    from_graph, from_checkpoint = Detector("paper"), Detector(resolve_model_path("paper", checkpoint=True))
    actual, expected = from_graph(pixels), from_checkpoint(pixels)
    assert resolve_model_path("paper").stat().st_size < 50_000
    assert from_graph.metadata == from_checkpoint.metadata
    assert_boxes_match(actual.xyxy, FACE - [140, 30, 140, 30])
    assert actual.xyxy == pytest.approx(expected.xyxy, abs=0.01)


@pytest.mark.parametrize("name", ["lite", "landmarks"])
def test_int8_file_matches_its_checkpoint(name):
    paths = [resolve_model_path(name, checkpoint) for checkpoint in (False, True)]
    backends = [open_backend(path, "cpu", 1) for path in paths]
    assert backends[0].metadata == backends[1].metadata
    assert b"site-packages" not in paths[0].read_bytes()
    pixels = resize(PORTRAIT[48:192, 153:297], 64, 64) if name == "landmarks" else resize(PORTRAIT, 128, 128)
    actual, expected = (backend.run(pixels[None]) for backend in backends)
    assert actual.keys() == expected.keys()
    for output in expected.keys() - {"distances_tblr"}:  # Distances are arbitrary on the background.
        assert actual[output] == pytest.approx(expected[output], abs=0.7 if output == "landmarks" else 0.12)


def test_standalone_files_match_a_new_export(cache_exports):
    model = create_standalone_model(create_network_model(BUNDLED_CHECKPOINT), onnx.load(LANDMARKS_ONNX))
    pixels, _ = make_test_image(700, 600, [(220, 10, 10), (50, 480, 30), (24, 520, 200), (12, 600, 400)])
    expected = open_session(model.SerializeToString(), 1).run(None, {"pixels": pixels})
    assert len(expected[0]) >= 3
    for has_landmarks in (False, True):
        content = get_standalone_path(has_landmarks).read_bytes()
        assert onnx.load_from_string(content).metadata_props == model.metadata_props
        assert b"site-packages" not in content and b"control_flow.py" not in content
        actual = open_session(content, 1).run(None, {"pixels": pixels})
        assert len(actual) == 2 + has_landmarks
        # The bundled kernels are rounded to float16.
        for actual_values, expected_values, tolerance in zip(actual, expected, (1, 0.01, 1.5), strict=False):
            np.testing.assert_allclose(actual_values, expected_values, atol=tolerance)
