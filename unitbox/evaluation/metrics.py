"""Operations on a dictionary of box metrics or of landmark metrics."""

from collections.abc import Mapping


def get_selection_metric(metrics: Mapping[str, float]) -> float:
    """Return the scalar by which checkpoints are compared. Higher is better."""
    return -metrics["box_error"] if "box_error" in metrics else metrics["ap50"] + metrics["ap50_95"]


def format_metrics(metrics: Mapping[str, float]) -> str:
    if "box_error" in metrics:
        return f"error {metrics['error']:.2%} of the distance between the eyes, {metrics['box_error']:.2%} of the box"
    return f"AP50 {metrics['ap50']:.4f}, AP50:95 {metrics['ap50_95']:.4f}"
