"""The standalone file in onnxruntime-web: the manual's Node.js example, and examples/browser in Chromium."""

import json
import re
import shutil
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import cv2
import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from support import assert_boxes_match, make_test_image, run_cli, save_test_image

ROOT = Path(__file__).parents[2]
NODE_MODULES = ROOT / ".venv" / "node_modules"
PHOTO, PHOTO_BOXES = make_test_image(700, 420, [(116, 10, 10), (60, 300, 30), (24, 520, 60)])
TIMEOUT_MS = 120_000

pytestmark = pytest.mark.skipif(
    not (NODE_MODULES / "onnxruntime-web").is_dir(), reason="needs `npm install --prefix .venv onnxruntime-web jpeg-js`"
)


@pytest.fixture
def site(tmp_path):
    """A copy of examples/browser with its dependencies and model."""
    ignored = shutil.ignore_patterns("node_modules", "*.onnx")
    directory = shutil.copytree(ROOT / "examples" / "browser", tmp_path / "site", ignore=ignored)
    (directory / "node_modules").symlink_to(NODE_MODULES)
    assert run_cli("export", "lite", "--standalone", "--landmarks", "--out", directory / "faces.onnx").exit_code == 0
    return directory


@pytest.fixture
def page(site, tmp_path):
    """The loaded page, whose fake camera shows two faces."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on the PATH")
    frame = cv2.cvtColor(make_test_image(640, 480, [(160, 20, 60), (70, 420, 200)])[0], cv2.COLOR_RGB2YUV_I420)
    (tmp_path / "camera.y4m").write_bytes(b"YUV4MPEG2 W640 H480 F30:1 Ip A1:1 C420jpeg\nFRAME\n" + frame.tobytes())
    flags = ["--use-fake-device-for-media-stream", f"--use-file-for-fake-video-capture={tmp_path / 'camera.y4m'}"]
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=site)) as server,
        sync_playwright() as playwright,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        page = playwright.chromium.launch(executable_path=chromium, args=flags).new_page(permissions=["camera"])
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        origin = f"http://127.0.0.1:{server.server_port}/"
        page.goto(origin)
        wait_for_status(page, "Ready")
        assert all(url.startswith(origin) for url in requests)
        requests.clear()
        yield page
        server.shutdown()
        assert requests == [] and errors == []


def wait_for_status(page, text):
    expect(page.get_by_role("status")).to_contain_text(text, timeout=TIMEOUT_MS)


def test_manual_example_runs_under_node(site):
    (example,) = re.findall(r"```js\n(.*?)```", (ROOT / "docs" / "exporting.md").read_text("utf-8"), re.DOTALL)
    (site / "detect.mjs").write_text(example)
    save_test_image(site / "party.jpg", PHOTO)
    lines = subprocess.check_output(["node", "detect.mjs"], cwd=site, text=True, timeout=120).splitlines()
    assert_boxes_match(np.array([json.loads(line)["box"] for line in lines]), PHOTO_BOXES)


def test_page_detects_in_camera_and_photos_without_requests(page, tmp_path):
    page.get_by_text("Start the camera", exact=True).click()
    wait_for_status(page, "2 faces in 640×480")

    content = list(save_test_image(tmp_path / "party.jpg", PHOTO).read_bytes())
    transfer = page.evaluate_handle(
        """(bytes) => {
            const transfer = new DataTransfer();
            transfer.items.add(new File([new Uint8Array(bytes)], "party.jpg"));
            return transfer;
        }""",
        content,
    )
    page.dispatch_event("body", "drop", {"dataTransfer": transfer})
    wait_for_status(page, "3 faces in 700×420")
    expect(page.locator("#camera")).to_have_text("Start the camera")

    page.set_input_files("#file", {"name": "<b>notes.txt", "mimeType": "text/plain", "buffer": b"not an image"})
    wait_for_status(page, "<b>notes.txt: ")
