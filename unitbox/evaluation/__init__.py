"""Evaluation on FDDB, WIDER FACE and any labelled boxes or landmarks. Nothing here imports PyTorch."""

from unitbox.evaluation.comparison import format_comparison
from unitbox.evaluation.metrics import format_metrics, get_selection_metric
from unitbox.evaluation.running import EVALUATION_THRESHOLD, compare_detectors, evaluate

__all__ = [
    "EVALUATION_THRESHOLD",
    "compare_detectors",
    "evaluate",
    "format_comparison",
    "format_metrics",
    "get_selection_metric",
]
