"""The scripts in tools/experiments, at budgets of a few steps."""

import importlib
import sys
from pathlib import Path

import numpy as np
import pytest
from support import (
    PORTRAIT,
    assert_boxes_match,
    list_files,
    make_scenes,
    make_test_image,
    save_test_image,
    write_fddb,
    write_wider,
)

from unitbox import read_image
from unitbox.datasets import read_splits

LARGE_FACE = make_test_image(420, 420, [(160, 20, 20), (24, 350, 350)])


@pytest.fixture
def run_script(monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "tools" / "experiments")

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        importlib.import_module(name).main()
        return capsys.readouterr().out

    return run


@pytest.fixture
def wider(tmp_path):
    for split in ("train", "val"):
        write_wider(tmp_path / "wider", {"large": (LARGE_FACE[0], LARGE_FACE[1].round()), **make_scenes(2)}, split)
    return tmp_path / "wider"


@pytest.fixture
def run_arguments(wider, tmp_path):
    fields = ["init=bundled", "batch_size=2", "crop_size=64", "workers=0", "validations=1", "val_images=1"]
    fields += ["learning_rate=1e-5", "threads=1", "val_max_size=64"]
    return ["--data", wider, "--out", tmp_path / "out", "--recipe", "finetune", "--steps", 1, "--set", *fields]


def test_iou_versus_l2_draws_figures_and_resumes(run_script, run_arguments, tmp_path):
    fddb = write_fddb(tmp_path / "fddb", [1], images=2)
    arguments = [*run_arguments, "--fddb", fddb, "--folds", 1, "--search-steps", 1, "--l2-weights", 1e-4, 1e-3]
    output = run_script("iou_versus_l2", *arguments)
    checkpoint = tmp_path / "out" / "l2" / "last.safetensors"
    mtime = checkpoint.stat().st_mtime_ns
    assert run_script("iou_versus_l2", *arguments) == output
    assert checkpoint.stat().st_mtime_ns == mtime
    assert output.count("search/l2") == 2
    labels = [line.split(" | ")[0] for line in output.splitlines()[-4:]]
    assert labels == ["| -ln IoU", "| l2", "| Focaler-IoU", "| -ln IoU, second seed"]
    assert {path.name for path in (tmp_path / "out").glob("*.png")} == {"convergence.png", "scales.png"}


def test_paper_scores_measure_rates_and_ious(run_script, wider, tmp_path):
    fddb = write_fddb(tmp_path / "fddb", [1], images=3)
    header, _, row = run_script("paper_scores", "lite", "--data", wider, "--fddb", fddb, "--folds", 1).splitlines()
    scores = dict(zip(header.split(" | "), row.split(" | "), strict=True))
    assert float(scores["FDDB at 1000"]) == 1 and float(scores["IoU at 64 px"]) > 0.7


def test_focaler_tables_have_row_for_each_loss(run_script, run_arguments, tmp_path):
    output = run_script("focaler_tables", *run_arguments, "--init", "bundled", "--seeds", 2, "--val-every", 3)
    assert output.count(" ± ") == 6 * 4
    assert (tmp_path / "out" / "focaler.png").exists()


def test_prepare_photos_excludes_copies_of_test_images(run_script, tmp_path):
    save_test_image(tmp_path / "test" / "a.png", PORTRAIT)
    save_test_image(tmp_path / "source" / "copy.jpg", PORTRAIT[::2, ::2], quality=40)
    save_test_image(tmp_path / "source" / "mirrored.jpg", PORTRAIT[:, ::-1])
    save_test_image(tmp_path / "source" / "excluded" / "a.jpg", PORTRAIT[300:])
    save_test_image(tmp_path / "source" / "other.jpg", PORTRAIT[:256])
    arguments = [tmp_path / "source", "--out", tmp_path / "out", "--prefix", "x", "--test-images", tmp_path / "test"]
    arguments += ["--max-side", 256, "--exclude", "^excluded/"]
    assert run_script("prepare_photos", *arguments) == "2 near a test image, 1 written\n"
    assert list_files(tmp_path / "out") == ["x-00000.jpg"]
    assert read_image(tmp_path / "out" / "x-00000.jpg").shape == (128, 256, 3)
    with pytest.raises(SystemExit, match="already contains"):
        run_script("prepare_photos", *arguments)


def test_label_photos_extends_wider_face(run_script, wider, tmp_path):
    save_test_image(tmp_path / "photos" / "faces.jpg", LARGE_FACE[0])
    save_test_image(tmp_path / "photos" / "blank.jpg", np.full((100, 100, 3), 130, np.uint8))
    arguments = ["--model", "lite", "--data", wider, "--out", tmp_path / "out", "--wider-repeats", 2]
    run_script("label_photos", tmp_path / "photos", *arguments)
    splits = read_splits(tmp_path / "out" / "labelled")
    *original, added = splits["train"].records
    assert (len(original), len(splits["val"].records), added.path.name) == (6, 3, "faces.jpg")
    assert_boxes_match(added.labels.faces, LARGE_FACE[1])
    assert list_files(tmp_path / "out" / "negatives") == ["blank.jpg"]
