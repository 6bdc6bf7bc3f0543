"""The fraction of WIDER FACE's validation faces found at default settings, by their labels and the photo's turn."""

import argparse
from pathlib import Path

import numpy as np

from unitbox import Detector, boxes, read_image
from unitbox.datasets import Annotations
from unitbox.datasets.fddb import read_fddb_boxes
from unitbox.datasets.text import read_blocks
from unitbox.datasets.wider import get_image_directory, get_label_path
from unitbox.media.images import read_frame

MIN_FACE_SIZE = 20
INVALID = 7
# Each label's column, and its values.
LABELS = {
    "blur": (4, ("clear", "some", "heavy")),
    "lighting": (6, ("normal", "extreme")),
    "occlusion": (8, ("none", "partial", "heavy")),
    "pose": (9, ("typical", "atypical")),
}


def detections(labels, faces):
    return boxes.match_by_iou(labels.xyxy, faces.xyxy)[1] >= 0.5


def report_rotations(name, detector, photos):
    """`photos` are pairs of a path and its labels."""
    totals = np.zeros((2, 4), int)
    for path, labels in photos:
        pixels = read_image(path)
        for quarter_turns in range(4):
            (hidden,) = detector.detect_batch([read_frame(pixels)], for_anonymisation=True)
            totals[:, quarter_turns] += [detections(labels, faces).sum() for faces in (detector(pixels), hidden.faces)]
            pixels, labels = np.rot90(pixels), labels.transform([[0, 1, 0], [-1, 0, pixels.shape[1]]])
    for what, counts in zip(("found", "hidden by --blur"), totals, strict=True):
        fractions = ", ".join(
            f"{90 * quarter_turns}° {counts[quarter_turns] / counts[0]:.1%}" for quarter_turns in (1, 2, 3)
        )
        print(f"{name}, {what}, against {counts[0]} upright: {fractions}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wider", type=Path, required=True)
    parser.add_argument("--fddb", type=Path, help="turn its photos too")
    parser.add_argument("--model", type=Path)
    parser.add_argument("--every", type=int, default=4, help="use every Nth image")
    parser.add_argument("--turn-every", type=int, default=4, help="turn every Nth of those")
    options = parser.parse_args()
    detector, table, photos = Detector(options.model), [], []
    blocks = list(read_blocks(get_label_path(options.wider, "val"), [10], "a WIDER FACE row"))[:: options.every]
    for name, rows in blocks:
        rows = rows[(rows[:, 2:4].max(axis=1) >= MIN_FACE_SIZE) & (rows[:, INVALID] == 0)]
        path, labels = (
            get_image_directory(options.wider, "val") / name.text,
            Annotations.of(boxes.from_xywh(rows[:, :4])),
        )
        table.append(np.column_stack([rows, detections(labels, detector(path))]))
        photos.append((path, labels))
    table = np.concatenate(table)
    for label, (column, values) in LABELS.items():
        parts = ((value, table[table[:, column] == index, -1]) for index, value in enumerate(values))
        print(f"{label}:", ", ".join(f"{value} {hits.mean():.1%} of {len(hits)}" for value, hits in parts if len(hits)))
    report_rotations("WIDER FACE", detector, photos[:: options.turn_every])
    if options.fddb:
        records = read_fddb_boxes(options.fddb).records[:: options.every]
        report_rotations("FDDB", detector, [(record.path, record.labels) for record in records])


if __name__ == "__main__":
    main()
