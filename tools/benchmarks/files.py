"""Wall time and peak memory of `unitbox detect` for each output, beside a hand-written OpenCV script.

The inputs are made from one group photo. Both sides run as fresh processes on all cores. The script sees each image
whole, at the size of our finest pyramid level if that is smaller. It runs on Linux.
"""

import argparse
import multiprocessing
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

OUTPUTS = ["json", "draw", "blur", "crop", "heatmap"]
# Name: file or directory, image size, image count, and --max-size.
CASES = {
    "sample": ("astronaut.png", (512, 512), 1, None),
    "thumbnail": ("thumbnail.jpg", (160, 120), 1, None),
    "12MP": ("12mp.jpg", (4000, 3000), 1, None),
    "100MP": ("100mp.jpg", (11548, 8660), 1, None),
    "10-files": ("10", (320, 240), 10, None),
    "10000-files": ("10000", (320, 240), 10_000, None),
    "1-minute": ("1.mp4", (480, 270), 60 * 12, None),
    "10-minutes": ("10.mp4", (480, 270), 600 * 12, None),
    "1000x12MP": ("1000", (4000, 3000), 1000, 1024),
}


def prepare_input(photo, path, size, count, max_size):
    """Create the input if it is missing. Return the longer side of our finest level, or its own if that is less."""
    import av
    import cv2
    import numpy as np

    from unitbox import Detector, read_image
    from unitbox.media.sources import SAMPLE
    from unitbox.outputs import save_image

    if not path.exists():
        pixels = cv2.resize(read_image(photo), size, interpolation=cv2.INTER_AREA)
        if path.name == SAMPLE.name:
            shutil.copy(SAMPLE, path)
        elif path.suffix == ".mp4":
            with av.open(str(path), "w") as video:
                stream = video.add_stream(
                    "libx264", rate=12, width=size[0], height=size[1], options={"preset": "ultrafast"}
                )
                for index in range(count):
                    video.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(pixels, 2 * index, 1), format="rgb24")))
                video.mux(stream.encode())
        else:
            # Grain, because an enlarged photo is smoother, and so faster to decode, than a camera's.
            pixels = cv2.add(pixels, np.random.default_rng(0).integers(0, 6, pixels.shape, np.uint8))
            save_image(first := path if count == 1 else path / "0.jpg", pixels)
            for index in range(1, count):
                first.with_stem(str(index)).hardlink_to(first)
    return round(max(size) * min(1, Detector(max_size=max_size).compute_max_scale(*size)))


def iterate_cases(options):
    """Yield each case's name and path, the script's max size and ours, and its repeat count."""
    for case in options.cases:
        name, size, count, max_size = CASES[case]
        # In another process, because a child's peak memory starts at its parent's.
        with multiprocessing.Pool(1) as pool:
            script_max_size = pool.apply(prepare_input, (options.photo, options.work / name, size, count, max_size))
        yield case, options.work / name, script_max_size, max_size, 3 if size[0] * size[1] * count < 2e7 else 1
    for path in options.real:
        yield path.name, path, sys.maxsize, None, 1


def run(command, out):
    """Seconds and peak megabytes."""
    start_time = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *map(str, command)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start_time
    shutil.rmtree(out, ignore_errors=True)
    if status:
        sys.exit(f"failed: {command}")
    return seconds, usage.ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--photo", "--rivals", "--work"):
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES)[:-1])
    parser.add_argument("--outputs", nargs="+", choices=OUTPUTS, default=OUTPUTS)
    parser.add_argument("--real", type=Path, nargs="+", default=[], help="also these small videos and flat directories")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    out, script = (
        options.work / "out",
        [Path(__file__).with_name("opencv_script.py"), options.rivals / "yunet_s_dynamic.onnx"],
    )

    print(
        "| Input |",
        " | ".join(f"`--{output}`" for output in options.outputs),
        "|\n|---" + "|---" * len(options.outputs) + "|",
    )
    for case, source, script_max_size, max_size, repeats in iterate_cases(options):
        cells = []
        for output in options.outputs:
            commands = [["-m", "unitbox", "detect", source, f"--{output}"]]
            if output != "json":
                commands[0].append(out)
            if max_size:
                commands[0] += ["--max-size", max_size]
            if output in OUTPUTS[:3]:
                commands.append([*script, script_max_size, source, *([] if output == "json" else [output, out])])
            rounds = [[run(command, out) for command in commands] for _ in range(repeats)]
            best, *rival = (
                f"{seconds:.2f} s, {megabytes:.0f} MB" for seconds, megabytes in map(min, zip(*rounds, strict=True))
            )
            cells.append(best + "".join(f" ({text})" for text in rival))
        print(f"| {case} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
