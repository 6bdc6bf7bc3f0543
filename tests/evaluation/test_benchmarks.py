import math

import numpy as np
import pytest
import scipy.io
from support import (
    assert_cli_error,
    list_files,
    make_scenes,
    run_cli,
    run_cli_json,
    write_fddb,
    write_text,
    write_wider,
    write_wider_truth,
)

from unitbox import Faces
from unitbox.datasets.fddb import FddbImage
from unitbox.evaluation.ellipses import to_ellipse_rows
from unitbox.evaluation.fddb import score_fddb
from unitbox.evaluation.wider import WiderImage, read_ground_truth, score_wider, write_detections


def make_faces(xyxy, metrics):
    return Faces(np.array(xyxy, float).reshape(-1, 4), np.array(metrics, float), 0, 0)


@pytest.fixture
def fddb(tmp_path):
    return write_fddb(tmp_path, (1, 2))


@pytest.mark.parametrize("shape", ["rect", "ellipse"])
@pytest.mark.parametrize(("name", "tolerance", "faces"), [("yunet", 2e-4, 0), ("edge", 3e-3, 3)])
def test_fddb_matches_official_curves(data, tmp_path, name, tolerance, faces, shape):
    stem = data / "fddb-reference" / f"{name}_{shape}"
    (line,) = run_cli_json(
        "eval", "fddb", data / "fddb", "--folds", "1,2", "--detections", f"{stem}.txt", "--out", tmp_path
    )
    assert line["shape"] == shape
    for curve in ("DiscROC.txt", "ContROC.txt"):
        actual, official = np.loadtxt(tmp_path / curve), np.loadtxt(f"{stem}_{curve}")
        assert actual.shape == official.shape
        assert np.abs(actual[:, 0] - official[:, 0]).max() <= tolerance
        assert np.abs(actual[:, 1] - official[:, 1]).max() <= faces
        assert np.array_equal(actual[:, 2:], official[:, 2:])


def test_fddb_reassigns_face_to_higher_iou():
    image = FddbImage("x", 1, None, 100, 100, np.array([[30, 20, math.pi / 2, 50, 50]]))
    roc = score_fddb([image], [np.array([[25, 20, math.pi / 2, 50, 50, 0.9], [30, 20, math.pi / 2, 50, 50, -3]])])
    assert (roc.thresholds.tolist(), roc.false_positives.tolist(), roc.discrete.tolist()) == ([-3, 0.9], [1, 0], [1, 1])
    assert roc.continuous == pytest.approx([1, 25 / 30], abs=0.02)


def test_fddb_ground_truth_scores_one(fddb):
    labels = fddb / "FDDB-folds" / "FDDB-fold-01-ellipseList.txt"
    (line,) = run_cli_json("eval", "fddb", fddb, "--folds", "1", "--detections", labels)
    assert line["discrete"]["50"] == line["continuous"]["50"] == 1
    assert_cli_error(run_cli("eval", "fddb", fddb, "--folds", "1,2", "--detections", labels), "lacks 4 images")
    renamed = write_text(fddb / "renamed.txt", labels.read_text().replace("img_2", "img_2.jpg"))
    assert_cli_error(
        run_cli("eval", "fddb", fddb, "--folds", "1", "--detections", renamed), "renamed.txt, line 7", "img_2.jpg"
    )
    assert_cli_error(run_cli("eval", "fddb", fddb, "--folds", "0,11"), "--folds")


def test_fddb_detection_file_round_trips(fddb):
    write_text(fddb / "published" / "Other_DiscROC.txt", "0.7 900 0.1\n0.5 10 0.9\n0 0 1.79769e+308\n")
    common = ["eval", "fddb", fddb, "--folds", "1,2"]
    text = run_cli(*common, "--shape", "ellipse", "--out", fddb / "out", "--compare", fddb / "published").stdout
    assert all(
        words in text for words in ("folds 1,2", "shape ellipse", "max size none", "threshold 0.02", "0.5000  0.7000")
    )
    # 900 false positives on ten folds are 180 on two.
    assert text.split("Other, discrete")[1].split()[:5] == ["0.5000", "0.5000", "0.7000", "0.7000", "0.7000"]
    assert {path.name for path in (fddb / "out").iterdir()} == {
        "detections.txt",
        "DiscROC.txt",
        "ContROC.txt",
        "roc.png",
        ".unitbox-eval",
    }
    (reloaded,) = run_cli_json(*common, "--detections", fddb / "out" / "detections.txt")
    assert f"{reloaded['continuous']['1000']:.4f}" in text
    assert reloaded["continuous"]["1000"] > run_cli_json(*common)[0]["continuous"]["1000"]


def test_ellipse_coefficients_come_from_other_folds():
    def make_image(number, height_ratio):
        return FddbImage("x", number, None, 200, 200, np.array([[40 * height_ratio, 15, math.pi / 2, 100, 100]]))

    first, _, second, _ = to_ellipse_rows(
        [make_image(1, 0.5)] * 2 + [make_image(2, 0.7)] * 2, [make_faces([85, 80, 115, 120], [1])] * 4
    )
    assert (first[0, 0], second[0, 0]) == pytest.approx((28, 20))


def test_wider_ap_matches_worked_example():
    xyxy = np.array([[0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 50, 10]], float)
    image = WiderImage(None, xyxy, np.array([[1, 0, 0], [1, 1, 0], [1, 1, 1]], bool))
    detections = make_faces([xyxy[1], [70, 0, 80, 10], xyxy[0], xyxy[0]], [0.9, 0.8, 0.7, 0.1])
    metrics = [curve.average_precision for curve in score_wider([image], [detections]).values()]
    assert metrics == pytest.approx([1 / 2, (1 + 2 / 3) / 2, (1 + 2 / 3) / 3])


def test_wider_ground_truth_scores_one(data, tmp_path):
    images = read_ground_truth(data / "wider")
    assert (len(images), sum(image.levels.sum(axis=1) for image in images).tolist()) == (3226, [7211, 13319, 31958])
    write_detections(tmp_path / "d", images, [make_faces(image.xyxy, np.ones(len(image.xyxy))) for image in images])
    (line,) = run_cli_json("eval", "wider", data / "wider", "--detections", tmp_path / "d", "--out", tmp_path)
    assert line["mean"] > 0.99
    assert (tmp_path / "precision-recall.png").exists()
    write_text(tmp_path / "d" / "unknown.txt", "unknown\n0\n")
    assert_cli_error(run_cli("eval", "wider", data / "wider", "--detections", tmp_path / "d"), "unknown.txt")


def test_wider_reports_invalid_ground_truth(tmp_path):
    assert_cli_error(run_cli("eval", "wider", tmp_path), "wider_face_val.mat")
    (tmp_path / "ground_truth").mkdir()
    scipy.io.savemat(tmp_path / "ground_truth" / "wider_face_val.mat", {"x": 1})
    assert_cli_error(run_cli("eval", "wider", tmp_path), "not WIDER FACE's ground truth")


@pytest.mark.parametrize(
    ("benchmark_name", "output_name"),
    [("fddb", "roc.png"), ("fddb", "detections.txt"), ("wider", "detections/0--Event/a.txt")],
)
def test_eval_out_replaces_only_unmodified_outputs(fddb, benchmark_name, output_name):
    samples = dict(zip("ab", make_scenes(2).values(), strict=True))
    write_wider(fddb, samples)
    write_wider_truth(fddb, samples)
    command = ["eval", benchmark_name, fddb, "--out", fddb / "out"] + (
        ["--folds", "1"] if benchmark_name == "fddb" else []
    )
    path = write_text(fddb / "out" / output_name, "user data")
    assert_cli_error(run_cli(*command), path, "--overwrite")
    assert (list_files(fddb / "out"), path.read_text()) == ([output_name], "user data")
    assert run_cli(*command, "--overwrite").exit_code == run_cli(*command).exit_code == 0
    write_text(path, "edited")
    assert_cli_error(run_cli(*command), path, "--overwrite")
