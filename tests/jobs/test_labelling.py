"""`--labels`."""

import json

import numpy as np
import pytest
from PIL import Image
from support import list_files, make_scenes, run_cli, run_cli_json, save_test_image, write_text, write_video

from unitbox import read_image
from unitbox.datasets import read_splits
from unitbox.jobs.labelling import choose_split

SCENES = [pixels for pixels, _ in make_scenes(12).values()]


def test_labels_are_a_data_set_that_training_reads(tmp_path):
    for name in ("a.jpg", "a.png", "deep/b.webp", "c.jpg"):
        save_test_image(tmp_path / "in" / name, SCENES[0 if name == "c.jpg" else 1])
    write_video(tmp_path / "in" / "d.mp4", SCENES[2:3] * 2)
    lines = run_cli_json("detect", tmp_path / "in", "--labels", tmp_path / "set", "--landmarks")
    records = {record.path.name: record for split in read_splits(tmp_path / "set").values() for record in split.records}
    assert sorted(records) == ["a (2).png", "a.jpg", "b.jpg", "c.jpg", "d-frame000000.jpg", "d-frame000001.jpg"]
    labels = records["a (2).png"].labels
    assert labels.xyxy == pytest.approx(np.array([face["box"] for face in lines[1]["faces"]]), abs=0.02)
    assert labels.landmarks == pytest.approx(np.array([face["landmarks"] for face in lines[1]["faces"]]), abs=0.02)
    options = ["--steps", 1, "--batch-size", 2, "--export", "false", "--workers", 0]
    for recipe in ("finetune", "landmarks"):
        assert run_cli("train", recipe, "--data", tmp_path / "set", "--out", tmp_path / recipe, *options).exit_code == 0


def test_split_is_stable_and_keeps_a_video_on_one_side(tmp_path):
    for index in range(1, 12):
        save_test_image(tmp_path / "in" / f"{index}.bmp", SCENES[index])
    write_video(tmp_path / "in" / "clip.mp4", SCENES[1:7])
    assert run_cli("detect", tmp_path / "in", "--labels", tmp_path / "set").exit_code == 0
    names = list_files(tmp_path / "set" / "images")
    assert {name.split("/")[0] for name in names} == {"train", "val"}
    assert len({name.split("/")[0] for name in names if "clip" in name}) == 1
    save_test_image(tmp_path / "in" / "0.bmp", SCENES[0])
    assert run_cli("detect", tmp_path / "in", "--labels", tmp_path / "set").exit_code == 0
    assert [name for name in list_files(tmp_path / "set" / "images") if not name.endswith("/0.jpg")] == names


def test_split_assigns_a_fifth_to_validation():
    assert [choose_split(f"f{index:023x}") for index in range(5000)].count("val") == pytest.approx(1000, abs=90)


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_label_images_keep_their_pixels_and_lose_their_exif(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x010E] = "SECRET LOCATION"
    source = save_test_image(tmp_path / f"x{suffix}", SCENES[1], exif=exif)
    assert run_cli("detect", source, "--labels", tmp_path / "set").exit_code == 0
    (copy,) = tmp_path.glob(f"set/images/*/x{suffix}")
    assert b"SECRET" in source.read_bytes() and b"SECRET" not in copy.read_bytes()
    assert np.array_equal(read_image(copy), read_image(source))


@pytest.mark.parametrize(("options", "label_count"), [([], 3), (["--threshold", 0], 4)])
def test_labels_omit_saved_boxes_below_the_threshold_and_say_so(tmp_path, options, label_count):
    source = save_test_image(tmp_path / "x.png", SCENES[1])
    faces = [{"box": [10, 10, 50, 50], **score} for score in ({"score": 0.9}, {}, {"score": 0.1}, {"score": 0})]
    faces += [faces[2] | {"confident": True}, faces[0] | {"confident": False}]
    saved = write_text(tmp_path / "f.jsonl", json.dumps({"source": str(source), "faces": faces}))
    result = run_cli("detect", "--faces", saved, "--labels", tmp_path / "set", "--crop", tmp_path / "crops", *options)
    assert len(list_files(tmp_path / "crops")) == 6
    (label_file,) = tmp_path.glob("set/labels/*/x.txt")
    assert len(label_file.read_text().splitlines()) == label_count
    assert f"omit {6 - label_count} saved boxes" in result.stderr
