"""The bundled landmark network's data set: WIDER FACE with RetinaFace's points, and Helen's training set.

Helen's boxes come from the bundled detector. Validation is the fifth of WIDER FACE that training on it alone holds out.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from unitbox import Detector, boxes
from unitbox.datasets import read_training_splits
from unitbox.datasets.helen import match_helen_face
from unitbox.media.files import write_file


def format_entry(path: Path, xyxy: np.ndarray, landmarks: np.ndarray) -> str:
    points = np.concatenate([landmarks, np.zeros((len(xyxy), 5, 1))], axis=2).reshape(-1, 15)
    rows = (" ".join(f"{value:.2f}" for value in row) for row in np.hstack([boxes.to_xywh(xyxy), points]))
    return "\n".join([f"# {path.resolve()}", *rows, ""])


def iterate_helen_entries(directory: Path) -> Iterator[str]:
    paths = sorted(directory.glob("*.jpg"))
    for path, faces in zip(paths, Detector(min_face=80).stream(paths), strict=True):
        if match := match_helen_face(path, faces):
            yield format_entry(path, faces.xyxy[[match[0]]], match[1][None])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--wider", "--helen", "--out"):
        parser.add_argument(name, type=Path, required=True)
    options = parser.parse_args()
    splits = read_training_splits(options.wider, [], 0, landmarks=True)[:2]
    for name, split in zip(("train", "val"), splits, strict=True):
        entries = [format_entry(record.path, record.labels.xyxy, record.labels.landmarks) for record in split.records]
        if name == "train":
            entries += iterate_helen_entries(options.helen)
        write_file(options.out / name / "label.txt", "".join(entries))
        print(f"{name}: {len(entries)} images")


if __name__ == "__main__":
    main()
