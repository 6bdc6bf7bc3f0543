"""JPEG files to boxes in a running program, beside `imread`, `resize` and OpenCV's detector, on one thread each."""

import argparse
from functools import partial
from pathlib import Path

import cv2
from rivals import OpenCvYuNet
from timing import measure_milliseconds, use_one_thread

from unitbox import Detector
from unitbox.media.images import read_image_size

OPENCV_THRESHOLD = 0.5


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, nargs="+")
    parser.add_argument("--rivals", type=Path, required=True)
    parser.add_argument("--max-size", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()
    print(use_one_thread())
    opencv = OpenCvYuNet(options.rivals, options.max_size, OPENCV_THRESHOLD)
    detectors = [Detector(max_size=options.max_size, threads=1), lambda path: opencv(cv2.imread(str(path)))]

    for path in options.photos:
        ours, theirs = measure_milliseconds([partial(detect, path) for detect in detectors], options.rounds)
        (width, height), megabytes = read_image_size(path), path.stat().st_size / 1e6
        print(f"{width}x{height}, {megabytes:.1f} MB: {ours:.1f} ms, OpenCV {theirs:.1f} ms, {theirs / ours:.2f}x")


if __name__ == "__main__":
    main()
