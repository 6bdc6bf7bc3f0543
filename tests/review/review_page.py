"""The review page as a user operates it, and inputs with known faces."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from review.drivers import wait_until
from support import measure_sharpness, run_cli, save_test_image, write_text, write_video

from unitbox import read_image

in_both_browsers = pytest.mark.parametrize("driver", ["chromium", "firefox"], indirect=True)

# Noise is sharp everywhere, so any box shows whether it is masked. No test that uses it runs the detector.
NOISE = np.random.default_rng(0).integers(256, size=(80, 160, 1), dtype=np.uint8).repeat(2, 0).repeat(2, 1).repeat(3, 2)
LEFT_BOX, MIDDLE_BOX, RIGHT_BOX = [30, 50, 70, 100], [140, 50, 180, 100], [250, 50, 290, 100]


def is_masked(pixels, box):
    sharpness = measure_sharpness(pixels, box)
    assert not 15 < sharpness < 60, f"box {box} is partly masked"
    return sharpness <= 15


def create_photo(name, *faces, pixels=NOISE):
    """Write a photo, and return its saved lines. A face is a box or a dictionary."""
    save_test_image(Path(name), pixels)
    return [{"source": name, "faces": [face if isinstance(face, dict) else {"box": face} for face in faces]}]


def create_video(name, frame_count, tracks=(), frames=None, **options):
    """Write a video at 12 frames per second, and return its saved lines. A track is `(box, frame range)`."""
    write_video(Path(name), frames or [NOISE] * frame_count, options={"preset": "ultrafast"}, **options)
    return [
        {
            "source": name,
            "frame": frame,
            "faces": [{"box": box, "id": index} for index, (box, span) in enumerate(tracks, 1) if frame in span],
        }
        for frame in range(frame_count)
    ]


def write_lines(path, lines):
    return write_text(Path(path).absolute(), "".join(json.dumps(line) + "\n" for line in lines))


class ReviewPage:
    """The working directory holds the sources, and the review is in review/."""

    def __init__(self, driver):
        self.driver = driver
        self.evaluate = driver.evaluate

    def open(self, lines, *arguments, exit_code=0):
        """Review the saved `lines`, or the detector's faces if `lines` is None."""
        faces_arguments = [] if lines is None else ["--faces", write_lines("input.jsonl", lines)]
        result = run_cli("detect", *faces_arguments, *arguments, "--review", "review")
        assert result.exit_code == exit_code, result.stderr
        self.reload()

    def reload(self):
        self.driver.load(Path("review/index.html").absolute().as_uri())
        self.wait_for("'ready' in document.body.dataset")
        self._wait_for_frame()

    def wait_for(self, expression):
        wait_until(lambda: self.evaluate(f"Boolean({expression})"))

    def wait_for_storage(self):
        self.wait_for("getElement('storage-status').textContent.startsWith('Edits are stored')")

    def get_text(self, selector):
        return "\n".join(self.get_texts(selector))

    def get_texts(self, selector):
        """Return the text or value of each visible match."""
        return self.evaluate(
            f"[...document.querySelectorAll({json.dumps(selector)})].filter((element) => element.checkVisibility())"
            ".map((element) => element.matches('input') ? element.value : element.textContent)"
        )

    def get_frame_range(self):
        return [int(text) for text in self.get_texts("#first-frame, #last-frame")]

    def press(self, *combinations):
        for combination in combinations:
            self.driver.press(combination)
        self._wait_for_frame()

    def click(self, selector):
        self.driver.click(selector)
        self._wait_for_frame()

    def enter_number(self, selector, number):
        self.click(selector)
        self.press("Control+a", *str(number), "Enter")

    def to_window(self, coordinates):
        """Convert a point or a box from the source's pixels."""
        return self.evaluate(
            f"application.viewport.toStage({np.asarray(coordinates, float).tolist()})"
            ".map((value, index) => value + getElement('stage').getBoundingClientRect()[index % 2 ? 'top' : 'left'])"
        )

    def drag(self, coordinates):
        """Drag from the first point of `coordinates` to the second."""
        x0, y0, x1, y1 = self.to_window(coordinates)
        self.driver.drag((x0, y0), (x1, y1))

    def click_box(self, box, slip=(0, 0)):
        point = self.to_window(np.reshape(box, (2, 2)).mean(axis=0))
        self.driver.drag(point, np.add(point, slip).tolist())

    def drag_timeline(self, lane, start_frame, end_frame):
        """Drag along `lane`, between fractional frames, while the timeline shows the whole video."""
        left, top, width, frame_count, padding, ruler_height, lane_height = self.evaluate(
            "(({left, top, width}) => [left, top, width, application.editor.source.frames.length, TIMELINE_PADDING,"
            " RULER_HEIGHT, LANE_HEIGHT])(getElement('timeline-canvas').getBoundingClientRect())"
        )
        y = top + ruler_height + (lane + 0.5) * lane_height
        xs = [left + padding + frame * (width - 2 * padding) / frame_count for frame in (start_frame, end_frame)]
        self.driver.drag((xs[0], y), (xs[1], y))
        self._wait_for_frame()

    def capture_frame(self):
        """Return the frame's pixels from a screenshot."""
        size = self.evaluate("application.editor.frameSize")
        left, top, right, bottom = np.round(self.to_window([0, 0, size["width"], size["height"]])).astype(int)
        return read_image(self.driver.take_screenshot())[top:bottom, left:right]

    def open_saved_file(self, path):
        """Return the page's message."""
        self.evaluate("showMessage('')")
        self.driver.upload("#open-input", path)
        return wait_until(lambda: self.get_text("#message-text"))

    def save(self, cancel=False):
        """Return the saved lines, and remember the commands and notes that the page shows."""
        self.saved_path = self.driver.download("#save", cancel)
        self.commands = {kind: self.get_text(f"#{kind}-command") for kind in ("blur", "labels")}
        self.notes = self.get_text("#save-notes")
        self.click("#save-dialog .primary")
        return None if cancel else [json.loads(line) for line in self.saved_path.read_text("utf-8").splitlines()]

    def run_command(self, kind="blur", exit_code=0):
        """Run the command of the last save, as a real shell splits it, and return the output directory."""
        script = 'unitbox() { printf "%s\\0" "$@"; }; ' + self.commands[kind]
        output = subprocess.run(["sh", "-c", script], capture_output=True, check=True).stdout
        with contextlib.chdir(self.driver.download_directory):
            self.result = run_cli(*os.fsdecode(output).split("\0")[:-1])
        assert self.result.exit_code == exit_code, self.result.stderr
        return self.driver.download_directory / {"blur": "anonymised", "labels": "labelled"}[kind]

    def _wait_for_frame(self):
        self.wait_for("getElement('stage').ariaBusy !== 'true'")
