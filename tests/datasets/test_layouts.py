"""Splits, images, classes and geometries as common labelling tools export them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import (
    assert_cli_error,
    make_scenes,
    run_cli,
    save_test_image,
    write_coco,
    write_text,
    write_voc,
    write_yolo,
)

from unitbox import UnitBoxError
from unitbox.datasets import read_splits, read_training_splits
from unitbox.datasets.text import Line
from unitbox.datasets.yolo_rows import Row, infer_row_format, parse_annotations

SAMPLES = dict(zip("abcdef", make_scenes(7).values(), strict=False))
BLANK = np.zeros((100, 200, 3), np.uint8)


def read_stems_by_split(root):
    return {name: "".join(sorted(r.path.stem for r in split.records)) for name, split in read_splits(root).items()}


def select_samples(names):
    return {name: SAMPLES[name] for name in names}


@pytest.mark.parametrize(
    "line", ["./images/{}.jpg", "images/{}.jpg", "/elsewhere/set/images/{}.jpg", "data\\images\\{}.jpg"]
)
@pytest.mark.parametrize("base", ["", "path: .\n", "path: ../datasets/on-another-machine\n"])
def test_yolo_config_reads_image_lists(tmp_path, line, base):
    write_yolo(tmp_path, SAMPLES)
    for name, stems in {"one": "ab", "two": "c", "three": "d", "four": "e"}.items():
        write_text(tmp_path / f"{name}.txt", "\r\n".join(map(line.format, stems)))
    write_text(
        tmp_path / "data.yaml", base + "train: [one.txt, two.txt]\nval: three.txt\ntest: four.txt\nnames: [face]"
    )
    assert (
        read_stems_by_split(tmp_path)
        == read_stems_by_split(tmp_path / "data.yaml")
        == {"train": "abc", "val": "d", "test": "e"}
    )
    write_text(tmp_path / "three.txt", line.format("z"))
    assert_cli_error(run_cli("eval", "boxes", tmp_path), "three.txt, line 1", "missing")


def test_yolo_config_accepts_any_directory_name(tmp_path):
    for directory, stems in {"monday": "ab", "train": "cd", "friday": "ef"}.items():
        write_yolo(tmp_path / directory, select_samples(stems))
    write_text(tmp_path / "faces.yaml", "train: ../monday/images\nvalidation: friday\ntest: ../test/images")
    assert read_stems_by_split(tmp_path) == {"train": "ab", "val": "ef"}
    write_text(tmp_path / "faces.yaml", "train: monday\nval: sunday")
    assert_cli_error(run_cli("eval", "boxes", tmp_path), "faces.yaml", "sunday")


def test_split_overlap_is_removed_from_training(tmp_path):
    write_yolo(tmp_path, SAMPLES)
    write_text(tmp_path / "val.txt", "./images/b.jpg")
    write_text(tmp_path / "data.yaml", "train: images\nval: val.txt")
    assert read_stems_by_split(tmp_path) == {"train": "acdef", "val": "b"}
    write_text(tmp_path / "data.yaml", "train: images\nval: images")
    assert [len(split.records) for split in read_training_splits(tmp_path, [], 0)[:2]] == [4, 2]


@pytest.mark.parametrize("line", ["{}", "{}.jpg", "{} 1", "{} -1", "JPEGImages/{}"])
@pytest.mark.parametrize(
    "names", [("Train", "Validation", "Test"), ("trainval", "val", "test"), ("face_train", "face_val", "face_test")]
)
def test_voc_lists_define_splits(tmp_path, names, line):
    write_voc(tmp_path, SAMPLES)
    for name, stems in zip(names, ["abcd" if names[0] == "trainval" else "abc", "d", "e"], strict=True):
        path = write_text(tmp_path / "ImageSets" / "Main" / f"{name}.txt", "\n".join(map(line.format, stems)))
    assert read_stems_by_split(tmp_path) == {"train": "abc", "val": "d", "test": "e"}
    write_text(path, line.format("z"))
    assert_cli_error(run_cli("eval", "boxes", tmp_path), f"{path.name}, line 1", "missing")


def write_daily_directories(root, days):
    write_voc(root / "one", select_samples("b"))
    for day in range(days):
        for directory, name in (("JPEGImages", "b.jpg"), ("Annotations", "b.xml")):
            (root / "set" / directory / f"day{day}").mkdir(parents=True)
            shutil.copy(root / "one" / directory / name, root / "set" / directory / f"day{day}")
    return root / "set"


def test_voc_lists_accept_subdirectories(tmp_path):
    root = write_daily_directories(tmp_path, 3)
    write_text(root / "ImageSets" / "Main" / "val.txt", "day1/b")
    splits = read_splits(root)
    assert [[r.path.parent.name for r in splits[name].records] for name in ("train", "val")] == [
        ["day0", "day2"],
        ["day1"],
    ]
    (root / "JPEGImages" / "day1" / "b.jpg").unlink()
    with pytest.raises(UnitBoxError, match="day1"):
        read_splits(root)


def test_index_resolves_repeated_names_in_linear_time(tmp_path, monkeypatch):
    counts, relative_to = [], Path.relative_to
    monkeypatch.setattr(Path, "relative_to", lambda *arguments: counts.append(1) or relative_to(*arguments))
    call_counts = []
    for days in (10, 40):
        counts.clear()
        assert len(read_splits(write_daily_directories(tmp_path / str(days), days))["train"].records) == days
        call_counts.append(len(counts))
    assert call_counts[1] < 5 * call_counts[0]


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        (["driving-test", "Val-d'Isere", "train station"], {"train": "abc"}),
        (["train2017", "Validation", "test_set"], {"train": "a", "val": "b", "test": "c"}),
        (["night_train", "night_val", "contest"], {"train": "ac", "val": "b"}),
        (["WIDER_train", "WIDER_val"], {"train": "a", "val": "b"}),
    ],
)
def test_infer_splits_requires_split_name(tmp_path, directories, expected):
    for directory, name in zip(directories, "abc", strict=False):
        write_yolo(tmp_path / directory, select_samples(name))
    assert read_stems_by_split(tmp_path) == expected


@pytest.mark.parametrize("write_dataset", [write_coco, write_voc])
def test_index_does_not_match_image_of_other_split(tmp_path, write_dataset):
    write_dataset(tmp_path, select_samples("bc"), "train")
    write_dataset(tmp_path, select_samples("bd"), "val")
    next((tmp_path / "val").rglob("b.jpg")).unlink()
    assert_cli_error(run_cli("eval", "boxes", tmp_path), "b", "is missing")


def test_class_selection_rejects_single_non_face_class(tmp_path):
    write_yolo(tmp_path, SAMPLES)
    write_text(tmp_path / "data.yaml", "names: [car, face]")
    assert_cli_error(run_cli("eval", "boxes", tmp_path), "only car", "--classes")
    write_text(tmp_path / "data.yaml", "names: [face, car]")
    assert read_stems_by_split(tmp_path) == {"train": "abcdef"}


def test_voc_rejects_normalised_boxes(tmp_path):
    write_voc(tmp_path, {"a": (BLANK, np.array([[0.1, 0.1, 0.4, 0.5]]))})
    assert_cli_error(run_cli("eval", "boxes", tmp_path), "fractions")


def test_yolo_reads_labels_beside_images(tmp_path):
    for directory, name in (("obj_train_data", "a"), ("obj_train_data", "b"), ("obj_Validation_data", "c")):
        save_test_image(tmp_path / directory / f"{name}.jpg", BLANK)
    for name in ("obj_train_data/a.txt", "obj_Validation_data/c.txt"):
        write_text(tmp_path / name, "0 .5 .5 .2 .2")
    write_text(tmp_path / "obj.names", "face")
    assert read_stems_by_split(tmp_path) == {"train": "ab", "val": "c"}


POINTS = [(0.45, 0.45), (0.55, 0.45), (0.5, 0.5), (0.46, 0.55), (0.54, 0.55)]


@pytest.mark.parametrize(
    ("row", "has_points"),
    [
        ("0 .5 .5 .2 .2 " + " ".join(f"{x} {y} 2" for x, y in POINTS), True),
        ("0 .5 .5 .2 .2 " + " ".join(f"{x} {y}" for x, y in POINTS), True),
        ("0 .5 .5 .2 .2" + " -1" * 10, False),
        ("0 .5 .5 .2 .2" + " 0 0 0" * 5, False),
        ("0 .5 .5 .2 .2" + " .5 .5 1" * 68, False),
        ("0 .4 .4 .6 .4 .6 .6 .4 .6", False),
        ("0 .5 .4 .57 .43 .6 .5 .56 .57 .5 .6 .43 .56 .4 .48", False),
        ("0 .5 .5 .2 .2" + " -1 -1 -1" * 5, False),
        ("0 .5 .5 .2 .2" + " -1 -1 0" * 5, False),
        ("0 .5 .5 .2 .2 " + " ".join(f"{x} {y} 0.93" for x, y in POINTS), True),
    ],
    ids=["pose", "no flags", "unknown", "invisible", "68 points", "quadrangle", "heptagon", "-1", "-1 0", "predicted"],
)
@pytest.mark.parametrize("suffix", ["", " 0.87", " 3", " 0.87 3"])
def test_yolo_reads_keypoints_and_polygons(tmp_path, row, has_points, suffix):
    save_test_image(tmp_path / "images" / "a.jpg", BLANK)
    write_text(tmp_path / "labels" / "a.txt", f"{row}{suffix}\n0 .1 .1 .1 .1{suffix}")
    if suffix and len(row) > 500:
        assert_cli_error(run_cli("eval", "boxes", tmp_path), "line 1", "kpt_shape")
        write_text(tmp_path / "data.yaml", "names: [face]\nkpt_shape: [68, 3]")
    labels = read_splits(tmp_path)["train"].records[0].labels
    assert labels.xyxy == pytest.approx(np.array([[80, 40, 120, 60], [10, 5, 30, 15]]), abs=1e-3)
    assert (
        labels.landmarks[0] == pytest.approx(np.multiply(POINTS, (200, 100)))
        if has_points
        else labels.landmarks is None
    )


@pytest.mark.parametrize("suffix", [[], [0.87], [0.87, 4]])
def test_yolo_row_format_is_inferred_for_random_faces(suffix):
    rng = np.random.default_rng(0)
    for _ in range(40):
        sizes = rng.uniform(0.03, 0.5, (3, 1, 1)) * [0.8, 1]
        centres = rng.uniform(sizes / 2, 1 - sizes / 2)
        box_values = np.concatenate([centres, sizes], axis=2).reshape(3, 4)
        points = centres + sizes * (np.subtract(POINTS, 0.5) * 4 + rng.normal(0, 0.03, (3, 5, 2)))
        angles = np.linspace(0, 2 * np.pi, rng.integers(4, 13), endpoint=False) + 0.3
        outlines = centres + sizes / 2 * np.column_stack([np.cos(angles), np.sin(angles)])
        pose_xyxy = np.hstack([centres - sizes / 2, centres + sizes / 2]).reshape(3, 4)
        cases = [(outlines.reshape(3, -1), np.hstack([outlines.min(axis=1), outlines.max(axis=1)]))]
        for visibility in (np.zeros((3, 5, 0)), np.full((3, 5, 1), 2), rng.uniform(0.3, 1, (3, 5, 1))):
            cases.append((np.hstack([box_values, np.dstack([points, visibility]).reshape(3, -1)]), pose_xyxy))
        for values, expected in cases:
            rows = [Row(Line(None, 1, ""), "0", np.append(row, suffix).tolist()) for row in values]
            assert parse_annotations(rows, infer_row_format(rows, 0)).xyxy == pytest.approx(expected)


@pytest.mark.parametrize("suffix", ["0.87", "1", "12", "0.87 1", "1 1", "0.87 12.0"])
def test_yolo_reads_box_with_confidence_and_track_id(tmp_path, suffix):
    save_test_image(tmp_path / "images" / "a.jpg", BLANK)
    write_text(tmp_path / "labels" / "a.txt", f"0 .5 .5 .25 .5 {suffix}")
    assert read_splits(tmp_path)["train"].records[0].labels.xyxy.tolist() == [[75, 25, 125, 75]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("0 .5 .5 .4 .5 .87 .3", "triangle"),
        ("0 .4 .4 .6 .4 .6 .6 .4 .6 .5 1", "track id"),
        ("0 .4 .4 .6 .4 .6 .6 .4 .6 .3\n0 .4 .4 .6 .4 .6 .6 .4 .6", "an x and a y"),
        ("0 .8 .8 .2 .2" + " .75 .75 .85 .85 .85 .75 .75 .85" * 17, "kpt_shape"),
    ],
    ids=["triangle", "vertex or track id", "truncated polygon", "68 points without flags"],
)
def test_yolo_rejects_ambiguous_rows(tmp_path, text, cause):
    save_test_image(tmp_path / "images" / "a.jpg", BLANK)
    write_text(tmp_path / "labels" / "a.txt", text)
    assert_cli_error(run_cli("eval", "boxes", tmp_path), "a.txt, line 1", cause)


@pytest.mark.parametrize("missing", ["-1 -1 -1", "-1 -1 2", "0 0 0"])
def test_yolo_keeps_known_points_beside_missing_one(tmp_path, missing):
    save_test_image(tmp_path / "images" / "a.jpg", BLANK)
    write_text(tmp_path / "labels" / "a.txt", f"0 .5 .5 .2 .2 {missing}" + " .5 .5 2" * 4)
    (landmarks,) = read_splits(tmp_path)["train"].records[0].labels.landmarks
    np.testing.assert_array_equal(landmarks, [[np.nan, np.nan]] + [[100, 50]] * 4)


@pytest.mark.parametrize(
    ("config_name", "config"),
    [
        ("set/data.yaml", "train: images/train\nval: images/val"),
        ("set/train.txt", "images/train/b.jpg\nimages/train/c.jpg"),
        ("configs/data.yaml", "path: ../set\ntrain: images/train\nval: images/val"),
    ],
    ids=["data.yaml", "Darknet list", "external directory"],
)
def test_yolo_rejects_orphan_label_with_declared_splits(tmp_path, config_name, config):
    write_yolo(tmp_path / "set", select_samples("bc"), "train")
    write_yolo(tmp_path / "set", select_samples("d"), "val")
    path = write_text(tmp_path / config_name, config)
    data = path if path.suffix == ".yaml" else path.parent
    write_text(tmp_path / "set/labels/train/README.txt", "Labelled in 2024")
    assert [len(record.labels.xyxy) for record in read_splits(data)["train"].records] == [2, 2]
    (tmp_path / "set/labels/train/b.txt").rename(tmp_path / "set/labels/train/b_old.txt")
    assert_cli_error(run_cli("eval", "boxes", data), "b_old.txt", "missing")


def test_yolo_rejects_orphan_label_beside_images(tmp_path):
    for image_stem, label_stem in (("a", "a"), ("b", "b_old")):
        save_test_image(tmp_path / f"{image_stem}.jpg", BLANK)
        write_text(tmp_path / f"{label_stem}.txt", "0 .5 .5 .2 .2")
    assert_cli_error(run_cli("eval", "boxes", tmp_path), "b_old.txt", "missing")


def test_yolo_reads_darknet_jpegimages(tmp_path):
    write_yolo(tmp_path, SAMPLES)
    (tmp_path / "images").rename(tmp_path / "JPEGImages")
    assert [len(record.labels.xyxy) for record in read_splits(tmp_path)["train"].records] == [0, 2, 2, 2, 2, 2]
    write_voc(tmp_path, SAMPLES)
    write_text(tmp_path / "ImageSets" / "Main" / "val.txt", "b")
    assert read_stems_by_split(tmp_path) == {"train": "acdef", "val": "b"}


@pytest.mark.parametrize(
    ("degrees", "expected"),
    [(0, [80, 40, 120, 60]), (90, [90, 30, 110, 70]), (330, [77.68, 31.34, 122.32, 68.66])],
)
def test_cvat_rotation_gives_enclosing_box(tmp_path, degrees, expected):
    samples = {"a": (BLANK, np.array([[80, 40, 120, 60]]))}
    path = write_coco(tmp_path / "coco", samples)
    write_text(path, path.read_text().replace('"bbox"', f'"attributes": {{"rotation": {degrees}}}, "bbox"'))
    write_voc(tmp_path / "voc", samples)
    path = tmp_path / "voc" / "Annotations" / "a.xml"
    attributes = f"<attributes><attribute><name>rotation</name><value>{degrees}</value></attribute></attributes>"
    write_text(path, path.read_text().replace("<bndbox>", f"{attributes}<bndbox>"))
    for name in ("coco", "voc"):
        assert read_splits(tmp_path / name)["train"].records[0].labels.xyxy[0] == pytest.approx(expected, abs=0.01)


def test_retinaface_reads_boxes_and_landmarks(tmp_path):
    for name in "abc":
        save_test_image(tmp_path / "train" / "images" / "0--Event" / f"{name}.jpg", BLANK)
    known, unknown = "10 10 50 60 " + "20.5 30 0.0 " * 5 + "0.8", "90 10 20 20 " + "-1.0 " * 15 + "0.2"
    write_text(
        tmp_path / "train" / "label.txt", f"# 0--Event/a.jpg\n# 0--Event/b.jpg\n{known}\n{unknown}\n# 0--Event/c.jpg\n"
    )
    assert [len(record.labels.xyxy) for record in read_splits(tmp_path)["train"].records] == [0, 2, 0]
    (record,) = read_splits(tmp_path, landmarks=True)["train"].records
    assert (record.labels.xyxy.tolist(), record.labels.landmarks.tolist()) == ([[10, 10, 60, 70]], [[[20.5, 30]] * 5])


def test_coco_skips_caption_and_keypoint_files(tmp_path):
    path = write_coco(tmp_path, SAMPLES, "val")
    content = json.loads(path.read_text())
    shutil.copy(path, path.with_name("person_keypoints_val.json"))
    write_text(
        path.with_name("captions_val.json"), json.dumps(content | {"annotations": [{"image_id": 0, "caption": "x"}]})
    )
    assert read_stems_by_split(tmp_path) == {"val": "abcdef"}


def test_coco_accepts_label_studio_size_before_exif_rotation(tmp_path):
    pixels, xyxy, exif = SAMPLES["b"][0], SAMPLES["b"][1][:1], Image.Exif()
    path = write_coco(tmp_path, {"b": (pixels, xyxy)})
    exif[0x0112] = 6
    save_test_image(tmp_path / "all" / "b.jpg", np.rot90(pixels), exif=exif)
    content = json.loads(path.read_text())
    content["images"][0] |= {"width": 160, "height": 256}
    write_text(path, json.dumps(content))
    assert_cli_error(run_cli("eval", "boxes", tmp_path), "EXIF")
    write_text(path, json.dumps(content | {"info": {"contributor": "Label Studio"}}))
    assert read_splits(tmp_path)["train"].records[0].labels.xyxy.tolist() == xyxy.tolist()


@pytest.mark.parametrize(
    ("name", "text"), [("data.yaml", "names: " + "[" * 9000), ("x.json", '{"images": ' + "[" * 10**5)], ids=range(2)
)
def test_readers_reject_deep_nesting(tmp_path, name, text):
    write_yolo(tmp_path, select_samples("b")) if name == "data.yaml" else save_test_image(tmp_path / "a.jpg", BLANK)
    assert_cli_error(run_cli("eval", "boxes", write_text(tmp_path / name, text).parent), name)
