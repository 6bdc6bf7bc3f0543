"""One directory of photos through each interface, on all cores: the CLI, a resumed job, Ray and a standalone file."""

import argparse
import os
import sys
import time
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from timing import measure_command_seconds, measure_milliseconds, use_one_thread

from unitbox import Detector
from unitbox.detection.backends.runtime import open_session
from unitbox.media.sources import find_sources
from unitbox.opencv import FaceDetectorYN


def measure_ray_rate(directory):
    """Files a second, over the rows after the first tenth: by then every worker has started."""
    from unitbox.ray import detect_dataset

    import ray  # isort: skip

    ray.init(include_dashboard=False, log_to_driver=False)
    timestamps = [time.perf_counter() for _ in detect_dataset(directory).iter_rows()]
    ray.shutdown()
    return (len(timestamps) - 1 - len(timestamps) // 10) / (timestamps[-1] - timestamps[len(timestamps) // 10])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--standalone", type=Path, help="a file from unitbox export --standalone")
    options = parser.parse_args()
    files, command = find_sources([options.directory]).files, [sys.executable, "-m", "unitbox", "detect"]
    print(f"{len(files)} files, {os.cpu_count()} cores")
    start_up, labels = measure_command_seconds([*command, files[0]]), ["--labels", options.work / "labels", "--resume"]
    rates = {
        name: len(files) / max(measure_command_seconds([*command, options.directory, *words]) - start_up, 1e-3)
        for name, words in {"--csv": ["--csv"], "--labels": labels, "--resume, all whole": labels}.items()
    }
    rates["Ray"] = measure_ray_rate(options.directory)
    for name, rate in rates.items():
        print(f"{name}: {rate:.0f} files a second, {rate / rates['--csv']:.2f} of --csv's rate")

    print(use_one_thread())
    opencv, detector = FaceDetectorYN.create("", "", (320, 320)), Detector(threads=1)
    opencv._detector = Detector(landmarks=True, threads=1, threshold=opencv._detector.threshold)
    calls = {"Detector": partial(detector, bgr=True), "FaceDetectorYN": opencv.detect}
    if options.standalone:
        session = open_session(options.standalone.read_bytes(), 1)
        calls["standalone"] = lambda bgr: session.run(None, {"pixels": cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)})
    photos = (cv2.imread(str(path)) for path in files[:: max(1, len(files) // 20)])
    times = np.mean(
        [measure_milliseconds([partial(call, bgr) for call in calls.values()], 3) for bgr in photos], axis=0
    )
    print(", ".join(f"{name} {ms:.1f} ms" for name, ms in zip(calls, times, strict=True)))


if __name__ == "__main__":
    main()
