"""Fuzz tests: each parser returns a valid result or raises `UnitBoxError`, and each written format round-trips."""

import json
import os
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from support import (
    make_scenes,
    save_test_image,
    write_coco,
    write_text,
    write_voc,
    write_wider,
    write_yolo,
)

from unitbox import Faces, UnitBoxError, boxes
from unitbox.datasets import read_splits
from unitbox.datasets.fddb import FddbImage
from unitbox.evaluation import fddb
from unitbox.jobs.detection_file import DetectionFile
from unitbox.jobs.labelling import format_yolo_rows
from unitbox.jobs.manifest import Manifest
from unitbox.metadata import ModelMetadata
from unitbox.training.recipe import Recipe, load_recipe

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
# Set UNITBOX_FUZZ to a count for a longer, unseeded search.
EXAMPLE_COUNT = int(os.environ.get("UNITBOX_FUZZ", 0))
fuzz_settings = settings(
    max_examples=EXAMPLE_COUNT or 40,
    derandomize=not EXAMPLE_COUNT,
    deadline=None,
    database=None,
    phases=[Phase.generate],  # Shrinking a failure can take minutes.
    suppress_health_check=list(HealthCheck),
)
FUZZ_TOKENS = [
    "",
    "nan",
    "-1",
    "0",
    "1e999",
    "1e38",
    "9" * 5000,
    "null",
    "true",
    "[",
    "]",
    "{}",
    "[]",
    '"',
    ",",
    ":",
    "\n",
    " ",
    "\0",
    "../",
    "/",
    "*a",
    "&a ",
    "!!binary ",
    "<",
    "#",
    "٣",
    "²",
]
EDITS = st.lists(
    st.tuples(st.floats(0, 1), st.integers(0, 12), st.sampled_from(FUZZ_TOKENS) | st.text(max_size=4)), max_size=3
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=6,
)
BOXES = st.lists(st.tuples(*[st.integers(0, 50)] * 2, *[st.integers(2, 40)] * 2), max_size=5, unique=True)
FRAME = SimpleNamespace(name="a.jpg", frame_index=None, width=100, height=100)


def apply_edits(text, edits):
    for position, length, token in edits:
        start = int(position * len(text))
        text = text[:start] + token + text[start + length :]
    return text


def replace_nested_value(content, path, value):
    """Return a copy of `content` in which the nested element that `path` selects is `value`."""
    if not path or not content or not isinstance(content, dict | list):
        return value
    key = (list(content) if isinstance(content, dict) else range(len(content)))[path[0] % len(content)]
    changed = content.copy()
    changed[key] = replace_nested_value(content[key], path[1:], value)
    return changed


PATHS = st.lists(st.integers(0, 60), min_size=1, max_size=4)


def make_faces(xywh):
    xyxy = boxes.from_xywh(np.array(xywh, np.float32).reshape(-1, 4))
    return Faces(
        xyxy, np.full(len(xyxy), 0.5, np.float32), 100, 100, np.repeat(boxes.get_box_centres(xyxy)[:, None], 5, axis=1)
    )


@pytest.fixture(scope="module")
def label_files(tmp_path_factory):
    root, scenes = tmp_path_factory.mktemp("formats"), {"a": list(make_scenes(2).values())[1]}
    for write_dataset in (write_yolo, write_coco, write_voc, write_wider):
        write_dataset(root / write_dataset.__name__, scenes)
    write_text(
        root / "write_yolo" / "data.yaml", "path: .\ntrain: [images]\nval: val.txt\nnames: {0: face}\nkpt_shape: [5, 3]"
    )
    write_text(root / "write_yolo" / "val.txt", "./images/a.jpg")
    write_text(root / "write_voc" / "ImageSets" / "Main" / "val.txt", "a 1")
    save_test_image(root / "retinaface" / "images" / "a.jpg")
    write_text(root / "retinaface" / "label.txt", "# a.jpg\n1 2 30 40 " + "5 6 0 " * 5 + "1")
    return root, {path: path.read_text("utf-8") for path in sorted(root.rglob("*.*")) if path.suffix != ".jpg"}


@pytest.mark.parametrize("file_index", range(8))
@fuzz_settings
@given(edits=EDITS, path=PATHS, value=VALUES)
def test_label_readers_accept_or_reject_fuzzed_file(label_files, file_index, edits, path, value):
    root, (file, text) = label_files[0], list(label_files[1].items())[file_index]
    changed = (
        json.dumps(replace_nested_value(json.loads(text), path, value))
        if file.suffix == ".json" and not edits
        else text
    )
    write_text(file, apply_edits(changed, edits))
    try:
        with suppress(UnitBoxError):
            for split in read_splits(root / file.relative_to(root).parts[0]).values():
                assert all(np.isfinite(record.labels.xyxy).all() for record in split.records)
    finally:
        write_text(file, text)


@fuzz_settings
@given(edits=EDITS, path=PATHS, value=VALUES)
def test_load_recipe_accepts_or_rejects_fuzzed_file(tmp_path, edits, path, value):
    recipe = load_recipe("lite")
    for text in (
        apply_edits(recipe.to_yaml(), edits),
        json.dumps(replace_nested_value(recipe.model_dump(mode="json"), path, value)),
    ):
        with suppress(UnitBoxError):
            assert isinstance(load_recipe(write_text(tmp_path / "r.yaml", text)), Recipe)


@fuzz_settings
@given(classes=st.lists(st.text()), learning_rate=st.floats(1e-9, 10), init=st.text(min_size=1))
def test_recipe_round_trips(tmp_path, classes, learning_rate, init):
    recipe = load_recipe("lite", {"classes": classes, "learning_rate": learning_rate, "init": init})
    assert load_recipe(write_text(tmp_path / "r.yaml", recipe.to_yaml())) == recipe


@fuzz_settings
@given(path=PATHS, value=VALUES)
def test_metadata_accepts_or_rejects_fuzzed_values(detector, path, value):
    fields = replace_nested_value(json.loads(detector.metadata.to_metadata()["unitbox"]), path, value)
    with suppress(UnitBoxError):
        metadata = ModelMetadata.from_metadata({"unitbox": json.dumps(fields)}, "m")
        assert (metadata.pyramid.max_scale or 1) <= 4 and metadata.stride == 8


@fuzz_settings
@given(xywh=BOXES, edits=EDITS, path=PATHS, value=VALUES)
def test_detection_file_round_trips_and_validates_fuzzed_lines(tmp_path, xywh, edits, path, value):
    def read_faces(text):
        return next(DetectionFile(write_text(tmp_path / "f.jsonl", text)).read_detections(Path("a.jpg"), [FRAME]))[1]

    line = {"source": "a.jpg", **make_faces(xywh).to_dict()}
    assert np.array_equal(read_faces(json.dumps(line)).xyxy, make_faces(xywh).xyxy)
    for text in (apply_edits(json.dumps(line), edits), json.dumps(replace_nested_value(line, path, value))):
        with suppress(UnitBoxError):
            assert (boxes.compute_box_areas(read_faces(text).xyxy) > 0).all()


@fuzz_settings
@given(xywh=BOXES, edits=EDITS)
def test_fddb_detections_round_trip_and_validate_fuzzed_lines(tmp_path, xywh, edits):
    images = [FddbImage("2002/x", 1, None, 100, 100, np.array([[30.0, 20, 1.5, 50, 50]]))]
    rows = np.column_stack([np.reshape(xywh, (-1, 4)), np.linspace(0, 1, len(xywh))])
    fddb.write_detections(path := tmp_path / "d.txt", images, [rows])
    assert fddb.read_detections(path, images, set())[0].tolist() == rows.tolist()
    with suppress(UnitBoxError):
        detections = fddb.read_detections(write_text(path, apply_edits(path.read_text(), edits)), images, set())
        assert fddb.score_fddb(images, detections).discrete.max() <= 1


@fuzz_settings
@given(xywh=BOXES)
def test_yolo_rows_round_trip(tmp_path, xywh):
    save_test_image(tmp_path / "images" / "a.png", np.zeros((100, 100, 3), np.uint8))
    write_text(tmp_path / "labels" / "a.txt", format_yolo_rows(faces := make_faces(xywh)))
    labels = read_splits(tmp_path)["train"].records[0].labels
    assert labels.xyxy == pytest.approx(faces.xyxy, abs=1e-3)
    assert not xywh or labels.landmarks == pytest.approx(faces.landmarks, abs=1e-3)


@fuzz_settings
@given(edits=EDITS)
def test_fuzzed_manifest_never_claims_foreign_file(tmp_path, edits):
    text = '["a","begin",null]\n["a","file",["a.jpg",12]]\n["a","result",{}]\n["a","done","x"]\n'
    write_text(tmp_path / ".unitbox", apply_edits(text, edits))
    assert not Manifest(tmp_path).is_unmodified_output(write_text(tmp_path / "a.jpg", "user data").name)
