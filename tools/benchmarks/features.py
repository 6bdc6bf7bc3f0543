"""Milliseconds an image for detection alone, with landmarks, tracked, anonymised, and in the standalone file."""

import argparse
import itertools
from pathlib import Path

from inputs import read_frames
from timing import measure_milliseconds, use_one_thread

from unitbox import Detector, read_image
from unitbox.detection.backends.runtime import open_session
from unitbox.export.bundled import get_standalone_path
from unitbox.media.sources import find_sources
from unitbox.outputs import anonymise


def read_images(source, count):
    """Return the first `count` frames of a video, or `count` evenly spaced photos of a directory."""
    if source.is_dir():
        paths = find_sources([source]).files
        return [read_image(path) for path in paths[:: max(1, len(paths) // count)][:count]]
    return [pixels.copy() for pixels in itertools.islice(read_frames(source), count)]


def measure_features(images, rounds):
    detector, landmark_detector = Detector(threads=1), Detector(threads=1, landmarks=True)
    session = open_session(get_standalone_path(landmarks=False).read_bytes(), 1)
    input_name = session.get_inputs()[0].name
    jobs = {
        "boxes": lambda: [detector(pixels) for pixels in images],
        "landmarks": lambda: [landmark_detector(pixels) for pixels in images],
        "track": lambda: list(detector.track(images)),
        "anonymise": lambda: [anonymise(pixels, detector) for pixels in images],
        "standalone": lambda: [session.run(None, {input_name: pixels}) for pixels in images],
    }
    return dict(zip(jobs, measure_milliseconds(list(jobs.values()), rounds) / len(images), strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", type=Path, nargs="+", help="videos, and directories of photos")
    parser.add_argument("--images", type=int, default=30, help="from each source")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(use_one_thread())
    for source in options.sources:
        milliseconds = measure_features(read_images(source, options.images), options.rounds)
        print(f"{source.name}:", ", ".join(f"{name} {value:.1f} ms" for name, value in milliseconds.items()))


if __name__ == "__main__":
    main()
