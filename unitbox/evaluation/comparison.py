"""A paired bootstrap of the difference in average precision between two detectors."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from unitbox.datasets import ImageRecord
from unitbox.evaluation.boxes import compute_average_precisions, compute_metrics, match_detections
from unitbox.evaluation.metrics import format_metrics
from unitbox.faces import Faces

_SAMPLE_COUNT = 1000
_PERCENTILES = (2.5, 97.5)
_MIN_IMAGES_WITH_FACES = 10  # With fewer, a percentile interval is much too narrow.
_METRIC_LABELS = {"ap50": "AP50", "ap50_95": "AP50:95"}
_VERDICT_TEXTS = {
    "better": "the model is better than the baseline",
    "worse": "the model is worse than the baseline",
    "mixed": "the model is better than the baseline on one metric and worse on the other",
    "inconclusive": "no significant difference between the model and the baseline",
    "too few images": f"none; an interval needs at least {_MIN_IMAGES_WITH_FACES} images with faces",
}


def compare_detections(
    records: Sequence[ImageRecord], detections: Sequence[Faces], baseline_detections: Sequence[Faces]
) -> dict[str, Any]:
    """Return the metrics of `detections`, with `images`, `baseline`, `difference`, `interval` and `verdict`.

    `baseline` has the metrics of `baseline_detections`. For `ap50` and `ap50_95`, `difference` is model minus baseline
    and `interval` is its 95% interval [low, high], from resampling the images. With too few images, `interval` is None.
    """
    matches, baseline_matches = match_detections(records, detections), match_detections(records, baseline_detections)
    metrics, baseline_metrics = compute_metrics(matches), compute_metrics(baseline_matches)
    intervals = None
    if np.count_nonzero(matches.face_counts) >= _MIN_IMAGES_WITH_FACES:
        image_count = len(records)
        weights = np.random.default_rng(0).multinomial(image_count, [1 / image_count] * image_count, _SAMPLE_COUNT)
        weights = weights[weights @ matches.face_counts > 0]
        samples = compute_average_precisions(matches, weights) - compute_average_precisions(baseline_matches, weights)
        intervals = {
            "ap50": np.percentile(samples[:, 0], _PERCENTILES).tolist(),
            "ap50_95": np.percentile(samples.mean(axis=1), _PERCENTILES).tolist(),
        }
    return {
        "images": len(records),
        **metrics,
        "baseline": baseline_metrics,
        "difference": {name: metrics[name] - baseline_metrics[name] for name in _METRIC_LABELS},
        "interval": intervals,
        "verdict": _decide_verdict(intervals),
    }


def format_comparison(comparison: Mapping[str, Any]) -> str:
    """Format a result of `compare_detections` as four lines: baseline, model, change and verdict."""
    changes = []
    for name, label in _METRIC_LABELS.items():
        changes.append(f"{label} {comparison['difference'][name]:+.4f}")
        if comparison["interval"]:
            changes[-1] += " (95% interval {:+.4f} to {:+.4f})".format(*comparison["interval"][name])
    return (
        f"baseline: {format_metrics(comparison['baseline'])}\n"
        f"model:    {format_metrics(comparison)}\n"
        f"change:   {', '.join(changes)}, on {comparison['images']} images\n"
        f"verdict:  {_VERDICT_TEXTS[comparison['verdict']]}"
    )


def _decide_verdict(intervals: Mapping[str, Sequence[float]] | None) -> str:
    if intervals is None:
        return "too few images"
    has_gain = any(low > 0 for low, _ in intervals.values())
    has_loss = any(high < 0 for _, high in intervals.values())
    if has_gain and has_loss:
        return "mixed"
    if has_gain or has_loss:
        return "better" if has_gain else "worse"
    return "inconclusive"
