"""Files that earlier releases stored must still open. `stored/README.md` lists them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from support import (
    PORTRAIT,
    assert_boxes_match,
    assert_cli_error,
    list_files,
    make_test_image,
    measure_sharpness,
    read_frames,
    run_cli,
    run_cli_json,
    save_test_image,
)

from unitbox import Detector, boxes
from unitbox.detection.backends import open_backend
from unitbox.training.recipe import load_recipe

STORED = Path(__file__).parent / "stored"
TEST_IMAGE = make_test_image(640, 400, [(40, 20, 30), (18, 200, 40), (100, 350, 100)])[0]
NETWORK_INPUT = np.ascontiguousarray(PORTRAIT[None, :256:4, 100:356:4])
MODEL_FILES = ["run/last.safetensors", "float.onnx", "int8.onnx"]
DETECTORS = [(version, name) for version in ("version1", "version2") for name in MODEL_FILES]
DETECTORS.append(("version2", "half.safetensors"))
LANDMARK_MODELS = [("version2", f"landmarks/{name}") for name in MODEL_FILES]
RENAMED_RECIPE_KEYS = {
    "average": "ema_decay",
    "core": "center_sampling_ratio",
    "covered_share": "occlusion_prob",
    "decay": "lr_decay_fraction",
    "frozen_statistics": "freeze_batch_norm",
    "head_rate": "head_lr_multiplier",
    "lone_share": "background_mask_prob",
    "mosaic_share": "mosaic_prob",
    "negative_share": "negative_prob",
    "random_share": "random_crop_prob",
    "reuse": "echo_factor",
    "ring": "ignore_ratio",
    "soft_share": "blur_prob",
    "stretch": "aspect_jitter",
    "turned_share": "rotate90_prob",
}


@pytest.fixture
def stored(tmp_path):
    """Return a writable copy of `STORED`, with its archive unpacked."""
    root = shutil.copytree(STORED, tmp_path / "stored")
    shutil.unpack_archive(root / "version2" / "landmarks.tar.xz", root / "version2", filter="data")
    return root


@pytest.fixture
def stored_job(stored, monkeypatch):
    monkeypatch.chdir(stored / "version2" / "job")
    return [json.loads(line) for line in Path("faces.jsonl").read_text().splitlines()]


def read_expected_boxes(version, name):
    return np.array([face["box"] for face in json.loads((STORED / version / "boxes.json").read_text())[name]])


def compute_weight_distance(first_path, second_path):
    first, second = load_file(first_path), load_file(second_path)
    return sum(np.abs(first[name] - second[name]).sum() for name in first if name.endswith("weight"))


@pytest.mark.parametrize(("version", "name"), DETECTORS + LANDMARK_MODELS)
def test_stored_model_gives_same_network_outputs(stored, version, name):
    outputs = open_backend(stored / version / name, "cpu", 1).run(NETWORK_INPUT)
    expected = load_file(STORED / version / "outputs.safetensors")
    for output in ["landmarks"] if "landmarks" in name else ["scores", "distances_tblr"]:
        # The tolerance covers only the order of float32 sums, which differs between processors.
        np.testing.assert_allclose(outputs[output], expected[f"{name}:{output}"], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("version", "name"), DETECTORS)
def test_stored_detector_finds_same_faces(version, name):
    xyxy, expected = Detector(STORED / version / name)(TEST_IMAGE).xyxy, read_expected_boxes(version, name)
    if version == "version1":
        # This 16-channel network also fires on parts of the largest head, which its release's voting removed.
        indices = boxes.match_by_iou(expected, xyxy)[0]
        others = np.delete(xyxy, indices, axis=0)
        assert (others[:, :2] > (345, 100)).all()
        xyxy = xyxy[indices]
    assert_boxes_match(xyxy, expected, 0.8)


@pytest.mark.parametrize(("version", "name"), LANDMARK_MODELS)
def test_stored_landmark_model_runs_in_detector(stored, version, name):
    (points,) = Detector(landmarks=stored / version / name)(PORTRAIT).landmarks
    (expected,) = Detector(landmarks=True)(PORTRAIT).landmarks
    assert 0 < np.linalg.norm(points - expected, axis=1).mean() < 12


@pytest.mark.parametrize("name", ["run/last.safetensors", "float.onnx"])
def test_stored_model_keeps_validation_images(own_labels, name):
    (metrics,) = run_cli_json("eval", "boxes", own_labels, "--model", STORED / "version2" / name)
    assert (metrics["split"], metrics["images"]) == ("held-out", 3)


@pytest.mark.parametrize("name", ["run/last.safetensors", "landmarks/run/last.safetensors"])
def test_stored_checkpoint_exports(stored, tmp_path, name):
    assert run_cli("export", stored / "version2" / name, "--out", tmp_path / "new.onnx").exit_code == 0
    outputs = open_backend(tmp_path / "new.onnx", "cpu", 1).run(NETWORK_INPUT)
    output = "landmarks" if "landmarks" in name else "scores"
    expected = load_file(STORED / "version2" / "outputs.safetensors")[f"{name}:{output}"]
    np.testing.assert_allclose(outputs[output], expected, atol=1e-3)


@pytest.mark.parametrize("version", ["version1", "version2"])
def test_stored_recipe_equals_resolved_recipe(version):
    assert load_recipe(STORED / version / "recipe.yaml") == load_recipe(STORED / version / "run" / "recipe.yaml")


def test_stored_recipe_keeps_every_value():
    from ruamel.yaml import YAML

    path = STORED / "version2" / "recipe.yaml"
    stored_fields, fields = YAML(typ="safe").load(path), load_recipe(path).model_dump(mode="json")
    for key in stored_fields.keys() - {"format_version", "views", "doubtful"}:
        assert fields[key if key in fields else RENAMED_RECIPE_KEYS[key]] == stored_fields[key], key


@pytest.mark.parametrize("recipe", ["recipe.yaml", "run/recipe.yaml"])
@pytest.mark.parametrize("version", ["version1", "version2"])
def test_stored_detector_run_resumes(stored, own_labels, monkeypatch, version, recipe):
    monkeypatch.chdir(stored / version)
    shutil.copy(STORED / "version1" / "run" / "last.safetensors", "teacher.safetensors")
    save_test_image(Path("negatives/wall.jpg"), PORTRAIT[400:, :200])
    result = run_cli("train", recipe, "--data", own_labels, "--out", "run", "--resume")
    assert result.exit_code == 0, result.stderr
    expected, stopped = STORED / version / "resumed.safetensors", STORED / version / "run" / "last.safetensors"
    assert compute_weight_distance("run/last.safetensors", expected) < 0.5 * compute_weight_distance(stopped, expected)


def test_stored_landmark_run_resumes(stored, own_labels, monkeypatch):
    monkeypatch.chdir(stored / "version2" / "landmarks")
    assert run_cli("detect", own_labels / "images", "--labels", "points", "--landmarks").exit_code == 0
    for kind in ("faces", "others"):
        save_test_image(Path("doubtful", kind, "0.png"), PORTRAIT[:232, 109:341])
    (stopped,) = run_cli_json("eval", "landmarks", "points", "--model", "run/last.safetensors")
    result = run_cli("train", "run/recipe.yaml", "--data", "points", "--out", "run", "--resume")
    assert result.exit_code == 0, result.stderr
    (resumed,) = run_cli_json("eval", "landmarks", "points", "--model", "run/last.safetensors")
    assert resumed["box_error"] != stopped["box_error"]
    assert resumed["box_error"] < 1.2 * stopped["box_error"] < 0.1


def test_stored_faces_are_read_back(stored_job):
    lines = run_cli_json("detect", "--faces", "faces.jsonl", "--blur", "new")
    assert [line["faces"] for line in lines] == [line["faces"] for line in stored_job]
    for name in ("photo.jpg", "clip.mp4"):
        for frame in read_frames(Path("new", name)):
            assert measure_sharpness(frame.pixels, stored_job[0]["faces"][0]["box"]) < 5


@pytest.mark.parametrize("options", [[], ["--resume"]])
def test_stored_manifest_allows_repeating_job(stored_job, options):
    lines = run_cli_json("detect", "sources", "--blur", "anonymised", "--landmarks", *options)
    assert [(line["source"], len(line["faces"])) for line in lines] == [(line["source"], 1) for line in stored_job]
    assert run_cli("detect", "sources/photo.jpg", "--crop", "crops", *options).exit_code == 0
    assert list_files(Path("anonymised")) == ["clip.mp4", "photo.jpg"]
    assert list_files(Path("crops")) == ["photo-face1.jpg"]


def test_stored_manifest_protects_modified_output(stored_job):
    modified = save_test_image(Path("anonymised/photo.jpg")).read_bytes()
    assert_cli_error(run_cli("detect", "sources", "--blur", "anonymised"), "photo.jpg", "--overwrite")
    assert Path("anonymised/photo.jpg").read_bytes() == modified
