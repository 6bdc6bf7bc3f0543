"""Frames a second at 640x480 in Chromium, for standalone files and for YuNet-n, on one thread of onnxruntime-web.

Time runs from RGBA pixels to final boxes. Run `npm install` in examples/browser first.
"""

import argparse
import shutil
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from playwright.sync_api import sync_playwright
from rivals import NMS
from timing import use_one_thread

from unitbox import read_image
from unitbox.export.bundled import get_standalone_path
from unitbox.media.saving import encode_pixels

EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "examples" / "browser"
ORIGIN = "http://localhost/"  # Playwright answers every request itself, so there is no server.
FRAME_SIZE = (640, 480)
YUNET_THRESHOLD = 0.4


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, nargs="+", help="each is scaled and cropped to 640x480")
    parser.add_argument("--rivals", type=Path, required=True)
    parser.add_argument("--models", type=Path, nargs="+", default=[get_standalone_path(landmarks=False)])
    parser.add_argument("--node-modules", type=Path, default=EXAMPLE_DIRECTORY / "node_modules")
    parser.add_argument("--rounds", type=int, default=30)
    options = parser.parse_args()
    models = {f"model{index}.onnx": path for index, path in enumerate(options.models)}
    files = {
        "detector.js": EXAMPLE_DIRECTORY / "detector.js",
        "browser.js": Path(__file__).with_suffix(".js"),
        "yunet.onnx": options.rivals / "yunet_n_dynamic.onnx",
        **models,
    }
    frames = {
        f"{index}.png": encode_pixels(np.asarray(ImageOps.fit(Image.fromarray(read_image(path)), FRAME_SIZE)), ".png")
        for index, path in enumerate(options.images)
    }

    def serve_request(route):
        name = route.request.url.removeprefix(ORIGIN)
        if not name:
            route.fulfill(body="", content_type="text/html")
        elif name in frames:
            route.fulfill(body=frames[name])
        else:
            route.fulfill(path=files.get(name) or options.node_modules / name.removeprefix("node_modules/"))

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page()
        page.route("**/*", serve_request)
        page.goto(ORIGIN)
        settings = {
            "models": list(models),
            "images": list(frames),
            "rounds": options.rounds,
            "scoreThreshold": YUNET_THRESHOLD,
            "iouThreshold": NMS,
        }
        results = page.evaluate("async (settings) => (await import('./browser.js')).runBenchmark(settings)", settings)
        print(f"{use_one_thread()}; Chromium {browser.version}; frames a second (faces)\n")
    measure_milliseconds = np.median([[result["milliseconds"] for result in row] for row in results], axis=2)
    print("| Image |", *(f"{path.name} |" for path in options.models), "YuNet-n |")
    print("|---" * (len(models) + 2) + "|")
    for path, row, times in zip(options.images, results, measure_milliseconds, strict=True):
        cells = (f"{1000 / time:.1f} ({result['faceCount']}) |" for result, time in zip(row, times, strict=True))
        print(f"| {path.name} |", *cells)
    print("| All |", *(f"{1000 / time:.1f} |" for time in measure_milliseconds.mean(axis=0)))


if __name__ == "__main__":
    main()
