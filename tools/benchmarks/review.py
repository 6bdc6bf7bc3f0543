"""Times the review page in Chromium, without a GPU, on 5,000 photos and on an hour of video with 2,000 tracks.

    python tools/benchmarks/review.py

The faces are synthetic, and all previews repeat the bundled sample. An edit is timed from its key event to the end of
the next rendered frame, with the preview of the masks on. "CPU" is the page's main thread, which other load on the
machine affects less than it does the elapsed time. Exits with 1 if a median elapsed time misses its target.
"""

import argparse
import json
import shutil
import statistics
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import av
import cv2
import numpy as np
from playwright.sync_api import sync_playwright

from unitbox import read_image
from unitbox.media.saving import save_image
from unitbox.media.sources import SAMPLE
from unitbox.output_writer import JobSummary
from unitbox.review import ReviewWriter
from unitbox.review.writer import RECORD_NAME, get_source_directory

PHOTO_COUNT, FACES_PER_PHOTO = 5000, 3
FRAME_RATE, FRAME_COUNT, TRACK_COUNT, FRAMES_PER_TRACK = 25, 90_000, 2000, 180
OPEN_TARGET_MS, EDIT_TARGET_MS = 3000, 100
REPEAT_COUNT = 5

# Each edit's name, the keys that prepare it, and its key.
COMMON_EDITS = [
    ("keep", ["ArrowDown"], "v"),
    ("delete", ["ArrowDown"], "Delete"),
    ("move a box", ["ArrowDown"], "Shift+ArrowRight"),
    ("new box", [], "n"),
    ("undo", [], "Control+z"),
    ("redo", [], "Control+y"),
]
VIDEO_EDITS = [("split", ["Shift+R", "Escape", "ArrowDown", "l"], "x")]
BULK_EDITS = [("keep all", ["Shift+A", "h"], "v"), ("edit after that", ["Escape", "ArrowDown", "h"], "Delete")]

WAIT_UNTIL_IDLE = "application?.player.isReady && !application.storage.isWriting"
TIME_NEXT_FRAME = "new Promise((resolve) => requestAnimationFrame(() => setTimeout(() => resolve(performance.now()))))"
TIME_KEY = f"""async (keyEvent) => {{
    const [revision, start] = [application.editor.revision, performance.now()];
    document.body.dispatchEvent(new KeyboardEvent("keydown", {{ ...keyEvent, bubbles: true }}));
    if (application.editor.revision === revision) throw new Error(`${{keyEvent.key}} made no edit`);
    return (await {TIME_NEXT_FRAME}) - start;
}}"""


class DirectoryOutputs:
    """The part of `SourceOutputs` that `ReviewWriter.finish` uses."""

    def __init__(self, directory):
        self._directory = directory

    @contextmanager
    def write_atomically(self, kind, name):
        yield self._directory / name, self._directory / name


def create_face(rng, **fields):
    x, y, side = rng.uniform(0, 1100), rng.uniform(0, 550), rng.uniform(20, 150)
    return {"box": np.round([x, y, x + side, y + side], 2).tolist(), "score": round(rng.uniform(0.35, 1), 4), **fields}


def write_source(review_directory, name, lines, thumbnail_faces):
    """Write a source's record, link its thumbnails, and return its directory."""
    directory = review_directory / get_source_directory(name)
    directory.mkdir(parents=True)
    properties = {"path": f"/{name}", "fingerprint": name, "digest": "0", "isVideo": len(lines) > 1}
    records = [*lines, properties | {"thumbnailFaces": thumbnail_faces}]
    (directory / RECORD_NAME).write_text("\n".join(json.dumps(record, separators=(",", ":")) for record in records))
    for frame_index, face_index in thumbnail_faces:
        (directory / f"face-{frame_index}-{face_index}.jpg").hardlink_to(review_directory / "thumbnail.jpg")
    return directory


def write_photos(review_directory, rng):
    save_image(review_directory / "photo.jpg", cv2.resize(read_image(SAMPLE), (1600, 1200)))
    names = [f"IMG_{index}.jpg" for index in range(PHOTO_COUNT)]
    for name in names:
        line = {"width": 1600, "height": 1200, "faces": [create_face(rng) for _ in range(FACES_PER_PHOTO)]}
        directory = write_source(review_directory, name, [line], [(0, index) for index in range(FACES_PER_PHOTO)])
        (directory / "0.jpg").hardlink_to(review_directory / "photo.jpg")
    return names


def write_video(review_directory, rng):
    lines = [
        {"frame": index, "time": index / FRAME_RATE, "width": 1280, "height": 720, "faces": []}
        for index in range(FRAME_COUNT)
    ]
    thumbnail_faces = []
    for track_id, start in enumerate(np.sort(rng.integers(FRAME_COUNT - FRAMES_PER_TRACK, size=TRACK_COUNT)), 1):
        face = create_face(rng, id=track_id)
        thumbnail_faces.append((int(start), len(lines[start]["faces"])))
        for line in lines[start : start + FRAMES_PER_TRACK]:
            line["faces"].append(face)
    directory = write_source(review_directory, "film.mp4", lines, thumbnail_faces)
    with av.open(str(directory / "preview.mp4"), "w") as container:
        options = {"preset": "superfast", "crf": "35", "bf": "0"}
        stream = container.add_stream("libx264", rate=FRAME_RATE, width=1280, height=720, options=options)
        pixels = cv2.resize(read_image(SAMPLE), (1280, 720))
        frames = (av.VideoFrame.from_ndarray(pixels, format="rgb24") for _ in range(FRAME_RATE))
        one_second = [packet for frame in [*frames, None] for packet in stream.encode(frame)]
        for index in range(FRAME_COUNT):
            original = one_second[index % FRAME_RATE]
            packet = av.Packet(bytes(original))
            packet.pts = packet.dts = index
            packet.stream, packet.time_base, packet.is_keyframe = stream, original.time_base, original.is_keyframe
            container.mux(packet)
    return ["film.mp4"]


def measure_review(browser, url, edits):
    """Yield the name, the target, and the `(elapsed, CPU)` samples of each measurement, in milliseconds."""
    with browser.new_context(viewport={"width": 1440, "height": 900}) as context:
        page = context.new_page()
        page.set_default_timeout(300_000)
        session = context.new_cdp_session(page)
        session.send("Performance.enable", {"timeDomain": "threadTicks"})

        def get_cpu_ms():
            metrics = session.send("Performance.getMetrics")["metrics"]
            return 1000 * next(metric["value"] for metric in metrics if metric["name"] == "TaskDuration")

        def measure_open():
            page.goto(url)
            page.wait_for_function(WAIT_UNTIL_IDLE)
            return page.evaluate(TIME_NEXT_FRAME), get_cpu_ms()  # A navigation resets both clocks.

        def measure_edit(preparation_keys, combination):
            for key in preparation_keys:
                page.keyboard.press(key)
            page.wait_for_function(WAIT_UNTIL_IDLE)
            page.evaluate(TIME_NEXT_FRAME)
            *modifiers, key = combination.split("+")
            key_event = {"key": key, "ctrlKey": "Control" in modifiers, "shiftKey": "Shift" in modifiers}
            start_cpu_ms = get_cpu_ms()
            return page.evaluate(TIME_KEY, key_event), get_cpu_ms() - start_cpu_ms

        yield "open", OPEN_TARGET_MS, [measure_open() for _ in range(REPEAT_COUNT)]
        page.keyboard.press("p")
        for name, preparation_keys, key in edits:
            yield name, EDIT_TARGET_MS, [measure_edit(preparation_keys, key) for _ in range(REPEAT_COUNT)]
        page.wait_for_function(WAIT_UNTIL_IDLE)
        yield "reopen, all edited", OPEN_TARGET_MS, [measure_open() for _ in range(REPEAT_COUNT)]


def main():
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    jobs = [
        ("5,000 photos", write_photos, COMMON_EDITS + BULK_EDITS),
        ("1 hour of video", write_video, COMMON_EDITS + VIDEO_EDITS + BULK_EDITS),
    ]
    meets_targets = True
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"]) as browser,
    ):
        print(f"Chromium {browser.version}; milliseconds, {REPEAT_COUNT} runs each\n")
        print("| Job | Action | Median | Maximum | Median CPU | Target |\n|---|---|--:|--:|--:|--:|")
        for job_name, write_sources, edits in jobs:
            with tempfile.TemporaryDirectory() as temporary_name:
                directory = Path(temporary_name)
                save_image(directory / "thumbnail.jpg", cv2.resize(read_image(SAMPLE), (96, 96)))
                names = write_sources(directory, np.random.default_rng(0))
                ReviewWriter("blur", 0.5).finish(DirectoryOutputs(directory), JobSummary(["/"], None, names, []))
                for name, target, samples in measure_review(browser, (directory / "index.html").as_uri(), edits):
                    elapsed, cpu = zip(*samples, strict=True)
                    figures = statistics.median(elapsed), max(elapsed), statistics.median(cpu), target
                    print(f"| {job_name} | {name} | {' | '.join(f'{value:.0f}' for value in figures)} |", flush=True)
                    meets_targets &= statistics.median(elapsed) < target
    sys.exit(not meets_targets)


if __name__ == "__main__":
    main()
