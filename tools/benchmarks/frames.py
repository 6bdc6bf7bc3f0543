"""Video frames to boxes at default settings, beside OpenCV's detector on the whole frame, on one thread each."""

import argparse
import itertools
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from inputs import read_frames
from rivals import OpenCvYuNet
from timing import measure_milliseconds, use_one_thread

from unitbox import Detector

OPENCV_THRESHOLD = 0.5


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", type=Path, nargs="+")
    parser.add_argument("--rivals", type=Path, required=True)
    parser.add_argument("--every", type=int, default=40, help="time every Nth frame")
    options = parser.parse_args()
    print(use_one_thread())
    detectors = [partial(Detector(threads=1), bgr=True), OpenCvYuNet(options.rivals, None, OPENCV_THRESHOLD)]
    for path in options.clips:
        frames = [pixels[..., ::-1].copy() for pixels in itertools.islice(read_frames(path), 0, 400, options.every)]
        for height in (360, 720, 1080):
            resized = (cv2.resize(bgr, (height * 16 // 9, height)) for bgr in frames)
            ours, theirs = np.mean(
                [measure_milliseconds([partial(run, bgr) for run in detectors], 3) for bgr in resized], axis=0
            )
            print(f"{path.name}, {height}p: {ours:.1f} ms, OpenCV {theirs:.1f} ms, {theirs / ours:.2f}x")


if __name__ == "__main__":
    main()
