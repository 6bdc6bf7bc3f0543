import json
import shutil
import unicodedata

import numpy as np
import pytest
from PIL import Image
from support import (
    assert_cli_error,
    make_scenes,
    run_cli,
    run_cli_json,
    save_test_image,
    write_coco,
    write_text,
    write_voc,
    write_wider,
    write_yolo,
)

from unitbox import UnitBoxError
from unitbox.datasets import read_evaluation_split, read_splits, read_training_splits

SAMPLES = make_scenes(7)
WRITERS = [write_yolo, write_coco, write_voc, write_wider]
FIRST, SECOND = list(SAMPLES)[:2]


def read_records_by_name(root, classes=()):
    records = read_evaluation_split(root, classes, split="all")[1].records
    return {
        unicodedata.normalize("NFC", r.path.stem): (r.width, r.height, r.labels.faces.round(2).tolist())
        for r in records
    }


def find_label_files(root):
    return [path for path in root.rglob("*") if path.suffix in (".txt", ".json", ".xml")]


EXPECTED = {name: (256, 160, xyxy.tolist()) for name, (_, xyxy) in SAMPLES.items()}


def test_readers_give_same_records_and_ap(tmp_path):
    metrics = []
    for write_dataset in WRITERS:
        write_dataset(tmp_path / write_dataset.__name__, SAMPLES)
        assert read_records_by_name(tmp_path / write_dataset.__name__) == EXPECTED
        (line,) = run_cli_json("eval", "boxes", tmp_path / write_dataset.__name__, "--split", "all")
        metrics.append((line["ap50"], line["ap50_95"]))
    assert len(set(metrics)) == 1
    assert metrics[0][0] > 0.99 > metrics[0][1] > 0.3


@pytest.mark.parametrize("write_dataset", WRITERS)
@pytest.mark.parametrize(
    "transform_text",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text,
        lambda text: "\n" + text.replace("\n", "\n\n"),
        lambda text: text.replace(" 0 ", "\t0\t").replace(" 0.", "\t0.").replace("\n", " \n"),
        str.rstrip,
    ],
    ids=["crlf", "bom", "blank lines", "tabs", "no last newline"],
)
def test_readers_accept_text_variants(tmp_path, write_dataset, transform_text):
    write_dataset(tmp_path, SAMPLES)
    for path in find_label_files(tmp_path):
        write_text(path, transform_text(path.read_text("utf-8")))
    write_text(tmp_path / "labels" / "._junk.txt", "\0")
    assert read_records_by_name(tmp_path) == EXPECTED


@pytest.mark.parametrize("write_dataset", WRITERS)
def test_readers_report_utf16(tmp_path, write_dataset):
    write_dataset(tmp_path, {SECOND: SAMPLES[SECOND]})
    (path,) = find_label_files(tmp_path)
    path.write_text(path.read_text("utf-8"), "utf-16")
    if write_dataset is write_voc:
        assert read_records_by_name(tmp_path) == {SECOND: EXPECTED[SECOND]}
    else:
        assert_cli_error(run_cli("eval", "boxes", tmp_path), path.name, "UTF-8")


@pytest.mark.parametrize("write_dataset", WRITERS[:3])
def test_readers_match_nfd_file_names(tmp_path, write_dataset):
    write_dataset(tmp_path, SAMPLES)
    for path in list(tmp_path.rglob("*.jpg")):
        path.rename(path.with_name(unicodedata.normalize("NFD", path.stem) + ".JPG"))
    assert read_records_by_name(tmp_path) == EXPECTED


@pytest.mark.parametrize("write_dataset", WRITERS)
def test_readers_apply_exif_orientation(tmp_path, write_dataset):
    write_dataset(tmp_path, SAMPLES)
    exif = Image.Exif()
    exif[0x0112] = 6
    for path in tmp_path.rglob("*.jpg"):
        save_test_image(path, np.rot90(SAMPLES[path.stem][0]), exif=exif)
    assert read_records_by_name(tmp_path) == EXPECTED
    assert run_cli_json("eval", "boxes", tmp_path)[0]["ap50"] > 0.99


@pytest.mark.parametrize("write_dataset", WRITERS)
def test_readers_report_missing_image(tmp_path, write_dataset):
    write_dataset(tmp_path, SAMPLES)
    next(tmp_path.rglob(f"{SECOND}.jpg")).unlink()
    assert_cli_error(run_cli("train", "finetune", "--data", tmp_path, "--out", tmp_path / "run"), SECOND)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("write_dataset", [write_coco, write_voc])
def test_readers_reject_size_mismatch(tmp_path, write_dataset):
    write_dataset(tmp_path, SAMPLES)
    save_test_image(next(tmp_path.rglob(f"{SECOND}.jpg")))
    assert_cli_error(run_cli("eval", "boxes", tmp_path), "256x160", "512x512")


@pytest.mark.parametrize("write_dataset", WRITERS)
def test_readers_separate_equal_names_by_split(tmp_path, write_dataset):
    validation_samples = make_scenes(3, seed=1)
    write_dataset(tmp_path, SAMPLES, "train")
    write_dataset(tmp_path, validation_samples, "val")
    training, validation, _ = read_training_splits(tmp_path, [], 0)
    assert (len(training.records), len(validation.records)) == (7, 3)
    assert all("val" in str(record.path.relative_to(tmp_path)) for record in validation.records)
    assert validation.records[1].labels.faces == pytest.approx(validation_samples[SECOND][1])


def test_yolo_reads_split_directories(tmp_path):
    for split in ("train", "valid", "test"):
        write_yolo(tmp_path / split, SAMPLES)
    assert {name: len(labels.records) for name, labels in read_splits(tmp_path).items()} == {
        "train": 7,
        "val": 7,
        "test": 7,
    }


def test_training_splits_sample_validation_with_seed(own_labels):
    def read_paths(seed):
        return [{record.path for record in labels.records} for labels in read_training_splits(own_labels, [], seed)[:2]]

    training, validation = read_paths(0)
    assert (len(training), len(validation), len(training | validation)) == (9, 3, 12)
    assert read_paths(0) == [training, validation] != read_paths(1)


def test_evaluation_split_equals_training_validation_split(own_labels):
    def read_paths(hashes="", split=None):
        return [record.path for record in read_evaluation_split(own_labels, [], hashes, split=split)[1].records]

    for seed in (0, 1):
        training, validation, hashes = read_training_splits(own_labels, [], seed)
        assert read_paths(hashes) == read_paths(hashes, "val") == [record.path for record in validation.records]
        assert read_paths(hashes, "train") == [record.path for record in training.records]
    assert read_paths() == read_paths(read_training_splits(own_labels, [], 0)[2])
    assert len(read_paths(split="all")) == 12


@pytest.mark.parametrize("write_dataset", WRITERS)
def test_evaluation_split_selects_declared_split(tmp_path, write_dataset):
    write_dataset(tmp_path, SAMPLES, "train")
    write_dataset(tmp_path, make_scenes(3), "val")
    for split, image_count in {"train": 7, "val": 3, "all": 10}.items():
        assert len(read_evaluation_split(tmp_path, split=split)[1].records) == image_count
    assert_cli_error(run_cli("eval", "boxes", tmp_path, "--split", "test"), "no test split")
    assert_cli_error(run_cli("eval", "boxes", tmp_path, "--split", "dev"), "train, val, test, all", "dev")


@pytest.mark.parametrize("position", range(3))
@pytest.mark.parametrize("empty", ["0\n" + "0 " * 10, "1\n" + "0 " * 10, "0"])
def test_wider_reads_entries_without_faces(tmp_path, position, empty):
    path = write_wider(tmp_path, SAMPLES)
    entries = [f"0--Event/{SECOND}.jpg\n2\n1 2 3 4 0 0 0 0 0 0\n5 6 7 8 0 0 0 1 0 0"] * 2
    entries.insert(position, f"0--Event/{FIRST}.jpg\n{empty}")
    write_text(path, "\n".join(entries))
    expected = [[False, True]] * 2
    expected.insert(position, [])
    assert [record.labels.ignored.tolist() for record in read_splits(tmp_path)["val"].records] == expected


@pytest.mark.parametrize("write_dataset", WRITERS)
def test_split_counts_box_corrections(tmp_path, write_dataset):
    xyxy = np.array([[8, 8, 40, 40], [8, 8, 40, 40], [64, 64, 64, 80], [240, -16, 272, 32]])
    write_dataset(tmp_path, {"x": (SAMPLES[FIRST][0], xyxy)})
    labels = read_evaluation_split(tmp_path, split="all")[1]
    assert labels.records[0].labels.faces.tolist() == [[8, 8, 40, 40], [240, 0, 256, 32]]
    assert "1 dropped as empty or outside the image, 1 dropped as duplicates, 1 clipped" in labels.format_summary()


@pytest.mark.parametrize(
    "row",
    [
        "0 120 80 30 40",
        "0 0.5 0.5 0.1",
        "0 0,5 0,5 0,1 0,1",
        "face 0.5 0.5 0.1 0.1",
        "0 nan 0.5 0.1 0.1",
        "0.5 0.5 0.1 0.1 0",
        "0 .1 .1 .2 .1 2.5",
        "0 10 10 20 10 20 20",
    ],
)
def test_yolo_reports_line_of_malformed_row(tmp_path, row):
    write_yolo(tmp_path, SAMPLES)
    path = write_text(tmp_path / "labels" / f"{FIRST}.txt", f"0 .5 .5 .1 .1\n\n{row}\n")
    assert_cli_error(run_cli("train", "finetune", "--data", tmp_path, "--out", tmp_path / "run"), path, "line 3")


@pytest.mark.parametrize(("count", "line"), [("1", 4), ("3", 2), ("two", 2)])
def test_wider_reports_line_of_wrong_count(tmp_path, count, line):
    path = write_wider(tmp_path, {SECOND: SAMPLES[SECOND]})
    write_text(path, path.read_text("utf-8").replace("\n2\n", f"\n{count}\n"))
    assert_cli_error(run_cli("eval", "boxes", tmp_path), path, f"line {line}")


def test_class_selection_is_required_for_several_classes(tmp_path):
    write_yolo(tmp_path, SAMPLES)
    write_text(tmp_path / "labels" / f"{FIRST}.txt", "1 .5 .5 .25 .25")
    write_text(tmp_path / "data.yaml", "names: [face, hand]")
    assert_cli_error(run_cli("eval", "boxes", tmp_path), "face (0), hand (1)", "--classes")
    assert_cli_error(run_cli("eval", "boxes", tmp_path, "--classes", "Fcae"), "Fcae")
    assert read_records_by_name(tmp_path, ["face"]) == read_records_by_name(tmp_path, ["0"]) == EXPECTED
    assert read_records_by_name(tmp_path, ["face", "hand"])[FIRST][2] == [[96, 60, 160, 100]]


def test_coco_ignores_crowds_and_rejects_unknown_image_id(tmp_path):
    path = write_coco(tmp_path, SAMPLES)
    content = json.loads(path.read_text())
    content["annotations"][0]["iscrowd"] = 1
    content["images"][1]["file_name"] = f"C:\\Users\\me\\{SECOND}.jpg"
    write_text(path, json.dumps(content))
    assert read_splits(tmp_path)["train"].records[1].labels.ignored.tolist() == [True, False]
    content["annotations"][0]["image_id"] = 99
    write_text(path, json.dumps(content))
    with pytest.raises(UnitBoxError, match="no image has the id 99"):
        read_splits(tmp_path)


def test_readers_treat_unlabelled_image_as_negative(tmp_path):
    for write_dataset in (write_yolo, write_voc):
        write_dataset(tmp_path / "set", SAMPLES)
        next(path for path in find_label_files(tmp_path) if path.stem == FIRST).unlink()
        assert read_records_by_name(tmp_path / "set") == EXPECTED
        shutil.rmtree(tmp_path / "set")


def test_read_splits_rejects_directory_without_labels(tmp_path):
    assert_cli_error(run_cli("eval", "boxes", save_test_image(tmp_path / "x.jpg").parent), "no labels")


def test_readers_read_official_datasets(data):
    assert {name: len(labels.records) for name, labels in read_splits(data / "wider-sample").items()} == {
        "train": 60,
        "val": 61,
    }
    assert read_splits(data / "fddb")["test"].format_summary().startswith("2845 images (0 without faces), 5171 faces")


def test_wider_rejects_empty_label_file(tmp_path):
    path = write_text(write_wider(tmp_path, SAMPLES), "\n")
    assert_cli_error(run_cli("eval", "boxes", tmp_path), path.name, "empty")
