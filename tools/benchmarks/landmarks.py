"""The landmarks' error on Helen's test set, and their cost, beside YuNet-n's.

Each detector finds its own boxes, and only faces that all of them find count. YuNet-n runs at several sizes, because
Helen's faces are larger than it likes.
"""

import argparse
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from rivals import OnnxYuNet
from timing import measure_milliseconds, use_one_thread

from unitbox import Detector
from unitbox.datasets.helen import match_helen_face
from unitbox.media.images import read_frame

RIVAL_SIZES = (160, 256, 320, 640)


def compute_error(photo, faces):
    """Over the distance between the eyes; NaN if the face was not found."""
    if (match := match_helen_face(photo, faces)) is None:
        return np.nan
    row, expected = match
    return np.linalg.norm(faces.landmarks[row] - expected, axis=1).mean() / np.linalg.norm(expected[0] - expected[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--helen", type=Path, required=True, help="the test set: photos with .pts files")
    parser.add_argument("--photos", type=Path, nargs="*", default=[], help="photos to time")
    parser.add_argument("--rivals", type=Path, required=True)
    parser.add_argument("--model", type=Path)
    options = parser.parse_args()
    print(use_one_thread())
    ours, plain = Detector(landmarks=options.model or True, threads=1), Detector(threads=1)
    detectors = {"unitbox": lambda bgr: ours(bgr, bgr=True)}
    detectors |= {f"YuNet-n at {size} px": OnnxYuNet(options.rivals, size, 0.4, True) for size in RIVAL_SIZES}
    errors = []
    for path in sorted(options.helen.glob("*.jpg")):
        bgr = cv2.imread(str(path))
        errors.append([compute_error(path, detect(bgr)) for detect in detectors.values()])
    errors = np.array(errors)
    means = errors[np.isfinite(errors).all(axis=1)].mean(axis=0)
    for name, mean, detections in zip(detectors, means, np.isfinite(errors).sum(axis=0), strict=True):
        print(f"{name}: {mean:.2%}, with {detections} of {len(errors)} faces found")
    print(f"unitbox's error is {means[0] / means[1:].min():.2f} of YuNet-n's least")
    for path in options.photos:
        frame, bgr, rival = read_frame(path), cv2.imread(str(path)), OnnxYuNet(options.rivals, None, 0.4, True)
        faces = plain(frame.pixels)
        jobs = [partial(ours.add_landmarks, [frame], [faces]), partial(ours, bgr, bgr=True), partial(rival, bgr)]
        alone, whole, theirs = measure_milliseconds(jobs, 30)
        print(
            f"{path.name}, {len(faces)} faces: {alone / max(1, len(faces)):.3f} ms a face; "
            f"with detection {whole:.1f} ms, YuNet-n {theirs:.1f}"
        )


if __name__ == "__main__":
    main()
