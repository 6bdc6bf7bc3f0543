"""What each threshold finds of WIDER FACE's easy faces, and how many photos without faces it puts a box on."""

import argparse
from pathlib import Path

import numpy as np

from unitbox import Detector, boxes
from unitbox.datasets import read_negatives
from unitbox.evaluation.wider import read_ground_truth

THRESHOLDS = (0.2, 0.3, 0.45, 0.5, 0.6, 0.7)


def compute_easy_face_scores(detector, images):
    """For each easy face, the best score of a box that overlaps it by half."""
    best = []
    for image, faces in zip(images, detector.stream(image.path for image in images), strict=True):
        hits = boxes.compute_iou(image.xyxy[image.levels[0], None], faces.xyxy) >= 0.5
        best.extend((hits * faces.scores).max(axis=1, initial=0))
    return np.array(best)


def compute_top_scores(detector, directory):
    paths = [record.path for record in read_negatives(directory).records]
    return np.array([faces.scores.max(initial=0) for faces in detector.stream(paths)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wider", type=Path, required=True)
    parser.add_argument("--face-free", type=Path, nargs="+", required=True, help="directories that were not trained on")
    parser.add_argument("--model", type=Path)
    parser.add_argument("--every", type=int, default=1, help="use every Nth WIDER FACE image")
    options = parser.parse_args()
    detector = Detector(options.model, threshold=min(THRESHOLDS))

    false_positive_scores = {
        f"{directory.name} with a box": compute_top_scores(detector, directory) for directory in options.face_free
    }
    rows = {
        "easy faces found": compute_easy_face_scores(detector, read_ground_truth(options.wider)[:: options.every]),
        "face-free photos with a box": np.concatenate(list(false_positive_scores.values())),
        **false_positive_scores,
    }
    print("| Threshold |", " | ".join(map(str, THRESHOLDS)), "|")
    for name, scores in rows.items():
        print(f"| {name}, of {len(scores)} |", " | ".join(f"{np.mean(scores >= t):.1%}" for t in THRESHOLDS), "|")


if __name__ == "__main__":
    main()
