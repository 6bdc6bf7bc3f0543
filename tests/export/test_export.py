import copy
import shutil

import cv2
import numpy as np
import pytest
import torch
from support import PAPER, PORTRAIT, assert_boxes_match, assert_cli_error, run_cli, run_cli_boxes, save_test_image

from unitbox import Detector
from unitbox.detection.backends.runtime import open_session
from unitbox.export import calibration, quantisation
from unitbox.export.graph import export_onnx
from unitbox.export.nearest_resize import replace_resize_with_gather
from unitbox.media.resizing import to_nchw_float
from unitbox.media.sources import SAMPLE
from unitbox.metadata import BUNDLED_CHECKPOINT, BUNDLED_ONNX, ModelMetadata
from unitbox.networks import Lite, Vgg16
from unitbox.networks.base import to_export_outputs
from unitbox.nn.checkpoints import load_checkpoint, save_checkpoint
from unitbox.pyramid import PyramidConfig


def test_unshared_vgg16_saves_exports_and_detects(tmp_path, narrow_vgg16):
    torch.manual_seed(0)
    network = Vgg16(shared=False)
    torch.nn.init.normal_(network.confidence.weight, std=0.02)
    torch.nn.init.zeros_(network.confidence.bias)
    metadata = ModelMetadata("vgg16", 1, "ellipse", 0.5, PyramidConfig(), network.options)
    save_checkpoint(tmp_path / "m.safetensors", network, metadata)
    assert run_cli("export", tmp_path / "m.safetensors", "--out", tmp_path / "m.onnx").exit_code == 0
    image = save_test_image(tmp_path / "x.png", PORTRAIT[50:183, 170:271])
    expected = run_cli_boxes(image, "--model", tmp_path / "m.safetensors")
    assert len(expected)
    assert_boxes_match(run_cli_boxes(image, "--model", tmp_path / "m.onnx"), expected, 0.95)


def test_float_export_matches_pytorch_in_other_runtimes(tmp_path, capfd):
    path = tmp_path / "m.onnx"
    assert run_cli("export", BUNDLED_CHECKPOINT, "--out", path).stderr == ""
    assert b"site-packages" not in path.read_bytes()
    network, _ = load_checkpoint(BUNDLED_CHECKPOINT)
    session, opencv = open_session(path.read_bytes(), 1), cv2.dnn.readNetFromONNX(str(path))
    for height, width in [(301, 333), (243, 479)]:
        batch = to_nchw_float(np.stack([PORTRAIT[:height, :width], PORTRAIT[20 : 20 + height, 9 : 9 + width]]))
        with torch.no_grad():
            expected = to_export_outputs(network(torch.from_numpy(batch)))
        opencv.setInput(batch)
        for outputs in (session.run(list(expected), {"images": batch}), opencv.forward(list(expected))):
            for actual, name in zip(outputs, expected, strict=True):
                np.testing.assert_allclose(actual, expected[name], rtol=1e-3, atol=2e-3)
    assert capfd.readouterr().err == ""


def test_int8_export_is_smaller_and_detects_the_same_face(tmp_path, cache_exports):
    assert run_cli("export", "bundled", "--out", tmp_path / "m.onnx", "--int8").exit_code == 0
    assert (tmp_path / "m.onnx").stat().st_size < BUNDLED_CHECKPOINT.stat().st_size / 2
    assert_boxes_match(run_cli_boxes(SAMPLE, "--model", tmp_path / "m.onnx"), run_cli_boxes(SAMPLE), 0.85)


@pytest.mark.parametrize("name", ["lite", "vgg16"])
def test_int8_graph_rewrites_change_no_output(tmp_path, monkeypatch, narrow_vgg16, name):
    torch.manual_seed(0)
    if name == "vgg16":
        network, metadata = Vgg16(), PAPER
        torch.nn.init.normal_(network.confidence.weight, std=0.02)
    else:
        network = Lite(hidden16=[32], hidden32=[32], focus=True)
        network(torch.from_numpy(to_nchw_float(PORTRAIT[None])))  # Moves the statistics of batch normalisation.
        metadata = ModelMetadata(name, 8, "nms", 0.5, PyramidConfig(), network.options)
    save_checkpoint(tmp_path / "m.safetensors", network, metadata)
    originals = []

    def record_and_replace(model):
        originals.append(copy.deepcopy(model))
        replace_resize_with_gather(model)
        assert name == "vgg16" or len(model.graph.node) > len(originals[0].graph.node)

    monkeypatch.setattr(quantisation, "replace_resize_with_gather", record_and_replace)
    monkeypatch.setattr(calibration, "_IMAGE_SIZE", 96)
    export_onnx(tmp_path / "m.safetensors", tmp_path / "m.onnx", [SAMPLE])
    original = open_session(originals[0].SerializeToString(), 1)
    rewritten = open_session((tmp_path / "m.onnx").read_bytes(), 1)
    assert ("focus" in [output.name for output in rewritten.get_outputs()]) == (name == "lite")
    for height, width in [(64, 64), (61, 83), (47, 34)]:
        batch = np.stack([PORTRAIT[80 : 80 + height, 190 : 190 + width], PORTRAIT[:height, :width]])
        expected_outputs = original.run(None, {"images": to_nchw_float(batch)})
        for actual, expected in zip(rewritten.run(None, {"pixels": batch}), expected_outputs, strict=True):
            assert expected.std() > 0
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-7)


def test_inaccurate_int8_model_is_not_written(tmp_path, monkeypatch, cache_exports):
    monkeypatch.setattr(calibration, "_IMAGE_SIZE", 512)
    quantise_model = quantisation.quantise_model
    monkeypatch.setattr(
        quantisation, "quantise_model", lambda model, batches, heads: quantise_model(model, [batches[0] // 30], heads)
    )
    result = run_cli("export", "bundled", "--out", tmp_path / "m.onnx", "--int8", "--calibration", SAMPLE)
    assert_cli_error(result, "INT8")
    assert not (tmp_path / "m.onnx").exists()


def test_half_checkpoint_is_half_the_size_and_the_same_model(tmp_path):
    for _ in range(2):  # The second export replaces the first.
        assert run_cli("export", "bundled", "--out", tmp_path / "m.safetensors", "--half").exit_code == 0
    assert (tmp_path / "m.safetensors").stat().st_size < 0.55 * BUNDLED_CHECKPOINT.stat().st_size
    expected = Detector(BUNDLED_CHECKPOINT)(SAMPLE).xyxy
    assert_boxes_match(Detector(tmp_path / "m.safetensors")(SAMPLE).xyxy, expected, 0.99)


def test_export_never_replaces_its_input(tmp_path):
    path = shutil.copy(BUNDLED_CHECKPOINT, tmp_path / "m")
    assert_cli_error(run_cli("export", path, "--out", path, "--overwrite"), "checkpoint itself")


@pytest.mark.parametrize(
    "content",
    [b"", b"notes", b'12345678{"', BUNDLED_CHECKPOINT.read_bytes(), BUNDLED_ONNX.read_bytes() + bytes(512)],
    ids=["empty", "text", "truncated checkpoint", "training checkpoint", "archive of a model"],
)
def test_export_replaces_a_foreign_file_only_with_overwrite(tmp_path, content):
    path = tmp_path / "faces.onnx"
    path.write_bytes(content)
    assert_cli_error(run_cli("export", "lite", "--standalone", "--out", path), path, "--overwrite")
    assert path.read_bytes() == content
    assert run_cli("export", "lite", "--standalone", "--out", path, "--overwrite").exit_code == 0
    assert path.read_bytes() != content


def test_export_replaces_its_own_file(tmp_path):
    path = shutil.copy(BUNDLED_ONNX, tmp_path / "faces.onnx")
    for options in ([], ["--landmarks"]):
        previous = path.read_bytes()
        assert run_cli("export", "lite", "--standalone", *options, "--out", path).exit_code == 0
        assert path.read_bytes() != previous


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--landmarks"], "--standalone"),
        (["--standalone", "--threshold", "nan"], "[0, 1]"),
        (["--half", "--int8"], "--half"),
        (["--calibration", "."], "--int8"),
    ],
)
def test_export_refuses_invalid_options(tmp_path, options, message):
    assert_cli_error(run_cli("export", "lite", "--out", tmp_path / "m.onnx", *options), message)
