"""Average precision on any labels, and the comparison of two detectors."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from faster_coco_eval import COCO, COCOeval_faster
from support import make_scenes, run_cli, run_cli_json, write_yolo

from unitbox import Detector, Faces, boxes
from unitbox.datasets import Annotations, ImageRecord
from unitbox.evaluation import evaluate, format_comparison
from unitbox.evaluation.boxes import compute_average_precisions, match_detections, score_boxes
from unitbox.evaluation.comparison import compare_detections


def make_faces(xyxy, scores):
    return Faces(np.array(xyxy, float).reshape(-1, 4), np.array(scores, float), 0, 0)


def make_random_records(rng, image_count):
    records = []
    for face_count in rng.integers(12, size=image_count):
        xyxy = boxes.from_xywh(rng.uniform(15, 60, (face_count, 4)))
        records.append(ImageRecord(None, 200, 200, Annotations.of(xyxy, rng.random(face_count) < 0.1)))
    return records


def make_random_detections(rng, records, noise=3.0):
    detections = []
    for record in records:
        xyxy = np.repeat(record.labels.xyxy, rng.integers(3, size=len(record.labels.xyxy)), axis=0)
        detections.append(make_faces(xyxy + rng.uniform(-noise, noise, xyxy.shape), rng.random(len(xyxy))))
    return detections


def compute_reference_precisions(records, detections, sizes):
    """Return faster-coco-eval's AP at each IoU threshold."""

    def make_dataset(boxes_by_image, key):
        annotations = [
            {"image_id": index, "category_id": 1, "bbox": box, "area": box[2] * box[3], "iscrowd": 0, key: value}
            for index, (xyxy, values) in enumerate(boxes_by_image)
            for box, value in zip(boxes.to_xywh(xyxy.astype(float)).tolist(), values.tolist(), strict=True)
        ]
        return COCO(
            {
                "images": [{"id": index} for index in range(len(records))],
                "categories": [{"id": 1, "name": "face"}],
                "annotations": [{"id": number, **annotation} for number, annotation in enumerate(annotations, 1)],
            }
        )

    labels = make_dataset([(record.labels.xyxy, record.labels.ignored.astype(int)) for record in records], "iscrowd")
    predictions = make_dataset([(faces.xyxy, faces.scores) for faces in detections], "score")
    evaluator = COCOeval_faster(labels, predictions, "bbox", print_function=lambda *_: None)
    evaluator.params.maxDets = [1000]
    evaluator.params.areaRng = [[sizes[0] ** 2, sizes[1] ** 2]]
    evaluator.params.areaRngLbl = ["all"]
    evaluator.evaluate()
    evaluator.accumulate()
    return evaluator.eval["precision"].reshape(10, -1).mean(axis=1)


@pytest.mark.parametrize("sizes", [(0, 1e5), (30, 45)])
def test_weighted_ap_matches_coco_on_resampled_images(sizes):
    for seed in range(25):
        rng = np.random.default_rng(seed)
        records = make_random_records(rng, 12)
        detections = make_random_detections(rng, records, noise=rng.uniform(1, 7))
        weights = np.array([np.ones(12, int), rng.multinomial(12, [1 / 12] * 12)])
        precisions = compute_average_precisions(match_detections(records, detections, sizes), weights)
        for row, counts in zip(precisions, weights, strict=True):
            indices = np.repeat(np.arange(12), counts)
            expected = compute_reference_precisions(
                [records[i] for i in indices], [detections[i] for i in indices], sizes
            )
            assert row == pytest.approx(expected, abs=1e-6), seed


def test_box_ap_memory_is_linear_in_faces():
    peaks = []
    for row_count in (20, 80):
        corners = np.mgrid[:50, :row_count].reshape(2, -1).T * 20.0
        xyxy = np.hstack([corners, corners + 15])
        tracemalloc.start()
        metrics = score_boxes([ImageRecord(None, 0, 0, Annotations.of(xyxy))], [make_faces(xyxy, np.ones(len(xyxy)))])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert metrics["ap50_95"] == 1
    assert peaks[1] < 5 * peaks[0]


def test_comparison_reports_direction_of_difference():
    rng = np.random.default_rng(0)
    records = make_random_records(rng, 40)
    accurate, noisy = make_random_detections(rng, records, 1), make_random_detections(rng, records, 7)
    gain, loss = compare_detections(records, accurate, noisy), compare_detections(records, noisy, accurate)
    assert (gain["verdict"], loss["verdict"]) == ("better", "worse")
    low, high = gain["interval"]["ap50_95"]
    assert 0 < low < gain["difference"]["ap50_95"] < high
    assert f"{low:+.4f} to {high:+.4f}" in format_comparison(gain)
    # Paired resampling cancels the variance between images.
    identical = compare_detections(records, noisy, noisy)
    assert (identical["verdict"], identical["interval"]) == ("inconclusive", {"ap50": [0, 0], "ap50_95": [0, 0]})
    small = compare_detections(records[:5], accurate[:5], noisy[:5])
    assert (small["verdict"], small["interval"]) == ("too few images", None)
    assert "at least 10 images" in format_comparison(small)


def test_evaluate_matches_command(tmp_path, detector):
    write_yolo(tmp_path, make_scenes(12), "val")
    (line,) = run_cli_json("eval", "boxes", tmp_path)
    metrics = evaluate(detector, str(tmp_path))
    assert metrics == {key: line[key] for key in ("split", "images", "ap50", "ap50_95", "miss_rate")}
    assert (metrics["images"], detector.threshold) == (12, Detector().threshold)
    with pytest.raises(TypeError, match="detector must be a Detector, got str"):
        evaluate("lite", tmp_path)


def test_evaluate_does_not_import_pytorch(own_labels):
    script = """
import sys
from unitbox import Detector
from unitbox.evaluation import evaluate
assert evaluate(Detector(), sys.argv[1], baseline=Detector())["ap50"] > 0.9
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, own_labels], check=True)


def test_baseline_is_scored_on_validation_images_of_model(own_labels, detector, request):
    model = request.config.rootpath / "tests/stored/version2/float.onnx"  # Its training seed is not the default.
    (alone,) = run_cli_json("eval", "boxes", own_labels, "--model", model)
    (line,) = run_cli_json("eval", "boxes", own_labels, "--baseline", model)
    assert line["baseline"] == {key: alone[key] for key in ("ap50", "ap50_95", "miss_rate")}
    assert evaluate(detector, own_labels, baseline=Detector(model)).items() <= line.items()
    assert "95% interval" in run_cli("eval", "boxes", own_labels, "--baseline", model, "--split", "all").stdout


def test_box_ap_has_no_detection_limit_and_skips_ignored_boxes():
    xyxy = np.array([[0, 0, 10, 10]]) + np.arange(300)[:, None] * 20.0
    record = ImageRecord(None, 9000, 9000, Annotations.of(xyxy, np.arange(300) < 100))
    assert score_boxes([record], [make_faces(xyxy, np.linspace(1, 0.1, 300))]) == {
        "ap50": 1,
        "ap50_95": 1,
        "miss_rate": 0,
    }
    assert score_boxes([record], [make_faces(xyxy + [0, 0, 0, 3], np.ones(300))]) == pytest.approx(
        {"ap50": 1, "ap50_95": 0.6, "miss_rate": 0}, abs=0.03
    )
    assert score_boxes([record], [make_faces([], [])]) == {"ap50": 0, "ap50_95": 0, "miss_rate": 1}


def test_miss_rate_allows_one_false_positive_per_image():
    xyxy = np.array([[0, 0, 10, 10]]) + np.arange(6)[:, None] * 20.0
    detections = make_faces(xyxy[[0, 4, 1, 5, 2]], [0.9, 0.8, 0.7, 0.6, 0.5])
    metrics = score_boxes([ImageRecord(None, 200, 200, Annotations.of(xyxy[:4]))], [detections])
    assert metrics["miss_rate"] == pytest.approx(0.5, abs=0.011)
