"""Accuracy against time, for us and both YuNets, on WIDER FACE validation and FDDB.

Time runs from a decoded full-size array to final boxes, on one thread. Every detector sees each image in turn, so a
busy machine slows them alike. Timing uses a working threshold; accuracy uses the low one that scoring needs.
"""

import argparse
import json
import time
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from rivals import OnnxYuNet, OpenCvYuNet
from timing import use_one_thread
from tqdm import tqdm

from unitbox import Detector
from unitbox.datasets.fddb import read_fddb
from unitbox.evaluation import EVALUATION_THRESHOLD
from unitbox.evaluation.ellipses import to_rectangle_rows
from unitbox.evaluation.fddb import score_fddb
from unitbox.evaluation.plots import create_panels, save_figure
from unitbox.evaluation.wider import read_ground_truth, score_wider
from unitbox.media.files import write_file

OURS, OPENCV, ONNX = "unitbox", "YuNet-s, OpenCV", "YuNet-n, ONNX Runtime"
WORKING_THRESHOLD = 0.4
RIVAL_SIZE = 640
# The longer side in pixels. None is our default, and a rival's whole image.
WIDER_SIZES = {OURS: [640, 720, None], OPENCV: [RIVAL_SIZE], ONNX: [RIVAL_SIZE]}
FDDB_SIZES = {OURS: [None], OPENCV: [None], ONNX: [256, 320, None]}


def create_detector(options, name, size, threshold):
    if name == OURS:
        return partial(Detector(options.model, threshold=threshold, max_size=size, threads=1), bgr=True)
    return (OpenCvYuNet if name == OPENCV else OnnxYuNet)(options.rivals, size, threshold)


def measure_detectors(options, images, sizes, score):
    """A row of name, size, accuracy and mean milliseconds for each detector at each of its sizes."""
    entries = [(name, size) for name in sizes for size in sizes[name]]
    scoring, timed = (
        [create_detector(options, *entry, limit) for entry in entries]
        for limit in (EVALUATION_THRESHOLD, WORKING_THRESHOLD)
    )
    detections, seconds = [[] for _ in entries], [[] for _ in entries]
    rng = np.random.default_rng(0)
    for image_index, image in enumerate(tqdm(images, mininterval=5)):
        bgr = cv2.imread(str(image.path))
        for results, detect in zip(detections, scoring, strict=True):
            results.append(detect(bgr))
        if image_index % options.time_every == 0:
            for index in rng.permutation(len(entries)):
                timed[index](bgr)  # Warms the caches and lets OpenCV rebuild its network for this size, untimed.
                start_time = time.perf_counter()
                timed[index](bgr)
                seconds[index].append(time.perf_counter() - start_time)
    return [
        {"name": name, "size": size, "accuracy": score(images, faces), "ms": 1000 * float(np.mean(times))}
        for (name, size), faces, times in zip(entries, detections, seconds, strict=True)
    ]


def compute_wider_accuracy(images, detections):
    return 100 * float(np.mean([curve.average_precision for curve in score_wider(images, detections).values()]))


def compute_fddb_accuracy(images, detections):
    return 100 * score_fddb(images, to_rectangle_rows(detections)).get_rates_at(round(1000 * len(images) / 2845))[0]


def interpolate_milliseconds(rows, name, accuracy):
    """A detector's milliseconds at an accuracy, between its two nearest sizes. None if no size reaches it."""
    best, points = -np.inf, []
    for row in sorted((row for row in rows if row["name"] == name), key=lambda row: row["ms"]):
        if row["accuracy"] > best:
            points.append((best := row["accuracy"], row["ms"]))
    return float(np.interp(accuracy, *zip(*points, strict=True))) if best >= accuracy else None


def describe_speedups(rows):
    by_entry = {(row["name"], row["size"]): row for row in rows}
    default = by_entry[OURS, None]
    for rival in (OPENCV, ONNX):
        theirs = interpolate_milliseconds(rows, rival, default["accuracy"])
        yield f"at our defaults, {rival} " + (
            f"takes {theirs / default['ms']:.2f}x our time to match us" if theirs else "never matches us"
        )
        if fixed := by_entry.get((rival, RIVAL_SIZE)):
            ours = interpolate_milliseconds(rows, OURS, fixed["accuracy"])
            yield f"at {RIVAL_SIZE} px, {rival} " + (
                f"takes {fixed['ms'] / ours:.2f}x our time at its accuracy" if ours else "is never matched"
            )


def plot_results(path, results, title):
    figure, axes = create_panels(len(results), title)
    for panel, (measure_name, rows) in zip(axes, results.items(), strict=True):
        label_height = 0.03 * np.ptp([row["accuracy"] for row in rows])
        for name in (OURS, OPENCV, ONNX):
            points = [row for row in rows if row["name"] == name]
            panel.plot(
                [row["ms"] for row in points], [row["accuracy"] for row in points], "o-", label=name, markersize=4
            )
            labelled = -np.inf
            for row in points:
                if row["accuracy"] - labelled > label_height:
                    labelled = row["accuracy"]
                    panel.annotate(
                        row["size"] or "default", (row["ms"], labelled), (4, -9), textcoords="offset points", fontsize=7
                    )
        panel.set(xlabel="milliseconds per image (points: longer side in pixels)", ylabel=measure_name)
        panel.set_xlim(left=0)
        panel.legend(loc="lower right")
    save_figure(figure, path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--wider", "--fddb", "--rivals", "--out"):
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--model")
    parser.add_argument("--every", type=int, default=1, help="use every Nth WIDER FACE image")
    parser.add_argument("--time-every", type=int, default=8, help="time every Nth image of those used")
    options = parser.parse_args()
    title = use_one_thread() + f"; one WIDER FACE image in {options.every}" * (options.every > 1)
    wider, fddb = read_ground_truth(options.wider)[:: options.every], read_fddb(options.fddb)
    results = {
        "WIDER FACE, mean of easy, medium and hard AP": measure_detectors(
            options, wider, WIDER_SIZES, compute_wider_accuracy
        ),
        "FDDB, discrete rate at 1000 false positives (%)": measure_detectors(
            options, fddb, FDDB_SIZES, compute_fddb_accuracy
        ),
    }
    write_file(options.out / "benchmark.json", json.dumps({"setting": title, **results}, indent=1))
    plot_results(options.out / "benchmark.png", results, title)
    print(title)
    for measure_name, rows in results.items():
        table = (f"  {r['name']:22} {r['size'] or 'default':>7} {r['accuracy']:6.2f} {r['ms']:7.2f} ms" for r in rows)
        print(measure_name, *table, *describe_speedups(rows), sep="\n")


if __name__ == "__main__":
    main()
