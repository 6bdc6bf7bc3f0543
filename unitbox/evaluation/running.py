"""Running detectors on labelled images."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from unitbox.datasets import ImageRecord, Split, read_evaluation_split
from unitbox.detection.detector import Detector
from unitbox.evaluation.boxes import score_boxes
from unitbox.evaluation.comparison import compare_detections
from unitbox.faces import Faces
from unitbox.media.files import PathLike

# Average precision ranks all detections, so it needs those below a model's own threshold too.
EVALUATION_THRESHOLD = 0.02


def evaluate(
    detector: Detector,
    data: PathLike,
    split: str | None = "val",
    *,
    classes: Collection[str] = (),
    baseline: Detector | None = None,
) -> dict[str, Any]:
    """Score `detector` on `split` ("train", "val", "test" or "all") of the dataset at `data`.

    Return `split`, `images`, `ap50`, `ap50_95` and `miss_rate`. With a `baseline`, add the keys of `compare_detectors`.
    """
    for name, value in (("detector", detector), ("baseline", detector if baseline is None else baseline)):
        if not isinstance(value, Detector):
            raise TypeError(f"{name} must be a Detector, got {type(value).__name__}")
    classes = [classes] if isinstance(classes, str) else [str(name) for name in classes]
    name, labels = select_split(detector, baseline, Path(data), classes, split)
    if baseline is None:
        metrics = score_boxes(labels.records, list(detect_records(detector, labels.records)))
    else:
        metrics = compare_detectors(detector, baseline, labels.records)
    return {"split": name, "images": len(labels.records), **metrics}


def compare_detectors(detector: Detector, baseline: Detector, records: Sequence[ImageRecord]) -> dict[str, Any]:
    """Run both detectors on `records` at `EVALUATION_THRESHOLD`, and return the result of `compare_detections`."""
    return compare_detections(records, list(detect_records(detector, records)), list(detect_records(baseline, records)))


def select_split(
    detector: Detector, baseline: Detector | None, root: Path, classes: Collection[str], split: str | None
) -> tuple[str, Split]:
    """Read `split`. Its held-out images are those of `detector`'s training run, or else those of `baseline`'s."""
    hashes = detector.metadata.validation_image_hashes or (
        baseline.metadata.validation_image_hashes if baseline else ""
    )
    return read_evaluation_split(root, classes, hashes, split=split)


def detect_records(detector: Detector, records: Sequence[ImageRecord]) -> Iterator[Faces]:
    return detector.with_threshold(EVALUATION_THRESHOLD).stream(record.path for record in records)
