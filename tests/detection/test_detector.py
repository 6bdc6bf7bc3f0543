import itertools
import json
import multiprocessing
import pickle
import shutil
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from support import (
    FACE,
    PORTRAIT,
    assert_boxes_match,
    assert_cli_error,
    make_test_image,
    run_cli,
    run_cli_boxes,
    save_test_image,
)

from unitbox import Detector, Faces, UnitBoxError, boxes
from unitbox.datasets import read_splits
from unitbox.detection.backends import runtime
from unitbox.evaluation.boxes import score_boxes
from unitbox.metadata import BUNDLED_CHECKPOINT, BUNDLED_ONNX

MIXED_IMAGES = [PORTRAIT, PORTRAIT[:300], PORTRAIT[:, 100:350], cv2.resize(PORTRAIT, (96, 96)), PORTRAIT[300:]]


@pytest.fixture(params=["python", "command line"])
def detect(request, detector, tmp_path):
    if request.param == "python":
        return lambda pixels: detector(pixels).xyxy
    return lambda pixels: run_cli_boxes(save_test_image(tmp_path / "x.jpg", pixels, quality=92))


@pytest.mark.parametrize("size", [200, 1200, 3000])
@pytest.mark.parametrize("fraction", [0.5, 0.8, 1.0])
def test_a_face_that_fills_the_frame(detect, size, fraction):
    scale = size * fraction / (FACE[3] - FACE[1])
    shift = size / 2 - (FACE[:2] + FACE[2:]) / 2 * scale
    matrix = np.array([[scale, 0, shift[0]], [0, scale, shift[1]]])
    assert_boxes_match(
        detect(cv2.warpAffine(PORTRAIT, matrix, (size, size), flags=cv2.INTER_CUBIC)), FACE * scale + np.tile(shift, 2)
    )


@pytest.mark.parametrize(("width", "height"), [(4000, 3000), (12000, 1000)])
def test_small_faces_in_a_large_photo(detect, width, height):
    positions = itertools.product(range(37, width - 100, 487), range(11, height - 100, 433))
    pixels, faces = make_test_image(width, height, [(40, left, top) for left, top in positions])
    assert_boxes_match(detect(pixels), faces, 0.5)


def test_a_crowd_is_not_cut_short(detect):
    pixels, faces = make_test_image(3200, 2700, [(30, 80 * x, 90 * y) for x in range(40) for y in range(30)])
    assert_boxes_match(detect(pixels), faces, 0.5)


def test_every_size_in_between_gives_one_box(detector):
    for size in np.geomspace(20, 700, 25):
        pixels, faces = make_test_image(1700, 1600, [(size, 130, 20)])
        assert_boxes_match(detector(pixels).xyxy, faces, 0.55)


@pytest.mark.parametrize("degrees", [-30, 30])
def test_a_tilted_head(detect, degrees):
    assert_boxes_match(
        detect(cv2.warpAffine(PORTRAIT, cv2.getRotationMatrix2D((225, 120), degrees, 1), (512, 512))), FACE, 0.5
    )


def test_a_dark_photo(detect):
    assert_boxes_match(detect(PORTRAIT // 8), FACE)


@pytest.mark.parametrize(
    ("rows", "columns", "colour"),
    [(slice(122, 180), slice(180, 270), (160, 200, 230)), (slice(90, 185), slice(228, 280), (215, 170, 145))],
)
def test_a_half_covered_face(detect, rows, columns, colour):
    pixels = PORTRAIT.copy()
    pixels[rows, columns] = colour
    assert_boxes_match(detect(pixels), FACE, 0.45)


def test_a_face_cut_by_the_edge_has_a_box_inside_the_image(detect):
    (box,) = detect(PORTRAIT[80:, 200:])
    assert_boxes_match(box[None], [0, 0, 72, 98], 0.5)
    assert box.min() >= 0


@pytest.mark.parametrize("colour", [(0, 0, 0), (255, 255, 255), (128, 128, 128), (224, 172, 145), None])
def test_flat_colour_and_noise_have_no_faces(detect, colour):
    noise = np.random.default_rng(0).integers(0, 256, (480, 640, 3), np.uint8)
    assert detect(noise if colour is None else np.full_like(noise, colour)).shape == (0, 4)


@pytest.mark.parametrize(("width", "height"), [(1, 1), (7, 7), (2, 4000), (4000, 2), (33, 47), (641, 479)])
def test_odd_sizes(detect, width, height):
    assert detect(np.full((height, width, 3), 90, np.uint8)).shape == (0, 4)


def test_boxes_are_ordered_and_inside_any_image():
    rng, low_threshold_detector = np.random.default_rng(0), Detector(threshold=0.01)
    for _ in range(30):
        (top, left), (height, width) = rng.integers(0, 220, 2), rng.integers(1, 290, 2)
        pixels = PORTRAIT[top : top + height, left : left + width]
        faces = low_threshold_detector(pixels)
        assert faces.scores.shape == (len(faces.xyxy),)
        assert (np.diff(faces.scores) <= 0).all()
        assert np.array_equal(faces.xyxy, boxes.clip(faces.xyxy, width, height))
        assert all(pixels[y1:y2, x1:x2].size for x1, y1, x2, y2 in faces.xyxy.astype(int))


def test_the_sample_photos(data, detector):
    assert len(detector(data / "photos" / "apollo11_crew.jpg")) == 3
    assert len(detector(data / "photos" / "solvay_conference_1927.png")) == 29


def test_a_stream_gives_the_results_of_separate_calls(detector):
    assert list(detector.stream(MIXED_IMAGES)) == [detector(pixels) for pixels in MIXED_IMAGES]
    assert list(detector.stream([])) == []


def test_a_stream_is_lazy_and_survives_a_reused_buffer(detector):
    def camera(buffer):
        for index in itertools.count():
            buffer[:] = PORTRAIT * (index % 2)
            yield buffer

    counts = map(len, detector.stream(camera(np.empty_like(PORTRAIT))))
    assert list(itertools.islice(counts, 6)) == [0, 1] * 3


def test_a_stream_stops_at_the_bad_image(detector):
    results = detector.stream([PORTRAIT, "missing.jpg", PORTRAIT])
    assert len(next(results)) == 1
    with pytest.raises(UnitBoxError, match=r"missing\.jpg"):
        next(results)


def test_threads_and_processes_give_serial_results(detector):
    expected = [detector(pixels) for pixels in MIXED_IMAGES * 4]
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(detector, MIXED_IMAGES * 4)) == expected
    for method in multiprocessing.get_all_start_methods():
        with ProcessPoolExecutor(2, multiprocessing.get_context(method)) as processes:
            assert list(processes.map(detector, MIXED_IMAGES)) == expected[: len(MIXED_IMAGES)]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_levels_off_over_many_sizes():
    script = """
import numpy as np, pathlib, unitbox
detector, rng = unitbox.Detector(), np.random.default_rng(0)
for index, size in enumerate(rng.permutation(1000)):
    detector(np.zeros((100 + size % 40 * 9, 100 + size // 40 * 17, 3), np.uint8))
    if index in (299, 999):
        print(pathlib.Path("/proc/self/statm").read_text().split()[1])
"""
    early, late = map(int, subprocess.check_output([sys.executable, "-c", script]).split())
    assert late < early * 1.15


def test_the_bundled_files_are_one_model(detector):
    checkpoint = Detector(BUNDLED_CHECKPOINT)
    assert checkpoint.metadata == detector.metadata
    for pixels in MIXED_IMAGES:
        assert_boxes_match(checkpoint(pixels).xyxy, detector(pixels).xyxy, 0.93)  # The ONNX file is INT8.


def test_the_ellipse_decoder_works_with_the_bundled_network():
    assert_boxes_match(Detector(decoder="ellipse")(PORTRAIT).xyxy, FACE)


def test_the_heatmap_peaks_on_the_face(detector):
    heatmap = detector.heatmap(PORTRAIT)
    y, x = np.array(np.unravel_index(heatmap.argmax(), heatmap.shape)) * 512 / len(heatmap)
    assert FACE[0] < x < FACE[2] and FACE[1] < y < FACE[3]


@pytest.mark.parametrize(
    ("content", "word"),
    [
        (None, "No such file"),
        (b"", "not a whole"),
        (b"hello, world", "not a whole"),
        (BUNDLED_ONNX.read_bytes()[:50000], "not a whole"),
        (BUNDLED_CHECKPOINT.read_bytes()[:50000], "not a whole"),
        (BUNDLED_ONNX.read_bytes().replace(b"unitbox", b"another"), "not a unitbox model"),
        (BUNDLED_CHECKPOINT.read_bytes().replace(b"unitbox", b"another"), "not a unitbox model"),
        (
            BUNDLED_ONNX.read_bytes()
            .replace(b'"format_version": 3', b'"format_version": 9')
            .replace(b'"format_version": 2', b'"format_version": 9'),
            "upgrade",
        ),
    ],
    ids=range(8),
)
def test_bad_models_are_named(tmp_path, content, word):
    if content is not None:
        (tmp_path / "model").write_bytes(content)
    assert_cli_error(run_cli("detect", "--model", tmp_path / "model"), tmp_path / "model", word)


@pytest.mark.parametrize(
    ("option", "value", "word"),
    [
        ("--device", "cuda:99", "CUDA"),
        ("--device", "tpu", "tpu"),
        ("--threshold", 50, "[0, 1]"),
        ("--max-size", 0, "max_size"),
        ("--threads", "x", "integer"),
    ],
)
def test_bad_settings_are_named(option, value, word):
    assert_cli_error(run_cli("detect", option, value), word)


@pytest.mark.parametrize("model", [0.9, True, b"checkpoint", object(), torch.nn.Linear(1, 1)], ids=range(5))
def test_a_model_of_an_unknown_type_is_a_type_error(model):
    with pytest.raises(TypeError, match="model must be"):
        Detector(model)


def test_a_device_is_a_name_an_index_or_a_torch_device():
    assert Detector(device=torch.device("cpu")).device == "cpu"
    for device in (1.0, True, ["cpu"]):
        with pytest.raises(TypeError, match="device must be"):
            Detector(device=device)
    with pytest.raises(UnitBoxError, match="cuda:99"):
        Detector(device=99)
    if not torch.cuda.is_available():
        with pytest.raises(UnitBoxError, match="cuda:0"):
            Detector(device=0)


def test_bundled_models_open_by_name(detector):
    assert Detector("lite")(PORTRAIT) == pickle.loads(pickle.dumps(Detector("lite")))(PORTRAIT) == detector(PORTRAIT)
    assert_boxes_match(Detector("paper")(PORTRAIT[:256, 96:352]).xyxy, FACE - (96, 0, 96, 0))


def test_faces_behave_like_a_sequence():
    faces = Faces(np.float32([[1, 2, 3, 4], [5, 6, 7, 8]]), np.float32([0.75, 0.5]), 20, 10)
    assert list(faces) == [((1, 2, 3, 4), 0.75), faces[-1]]
    assert faces[faces.scores > 0.6] == faces[:1] != faces
    assert repr(faces) == "Faces(2 in 20x10: [1, 2, 3, 4] 0.75, [5, 6, 7, 8] 0.50)"
    assert json.loads(json.dumps(faces[1:].to_dict())) == {
        "width": 20,
        "height": 10,
        "faces": [{"box": [5, 6, 7, 8], "score": 0.5}],
    }
    assert faces[:0] == Faces.empty(20, 10)


@pytest.mark.cuda
def test_cuda_gives_the_boxes_of_the_cpu():
    detector = Detector(BUNDLED_CHECKPOINT)
    for on_gpu, pixels in zip(Detector(device="cuda").stream(MIXED_IMAGES * 8), MIXED_IMAGES * 8, strict=True):
        assert_boxes_match(on_gpu.xyxy, detector(pixels).xyxy, 0.95)


def test_too_many_faces_are_refused_not_dropped(monkeypatch, tmp_path):
    monkeypatch.setattr(boxes, "MAX_FACES", 2)
    path = save_test_image(tmp_path / "x.png", make_test_image(400, 200, [(40, 100 * k, 10) for k in range(3)])[0])
    assert_cli_error(run_cli("detect", path), path, "limit of 2")
    assert_cli_error(run_cli("detect", path, "--blur", tmp_path / "out"), path, "limit of 2")


def test_the_bundled_model_keeps_its_average_precision(data):
    records = read_splits(data / "wider-sample")["val"].records
    scores = score_boxes(records, list(Detector(threshold=0.02).stream(record.path for record in records)))
    assert scores["ap50"] > 0.74 and scores["ap50_95"] > 0.37


def test_few_face_free_pictures_get_a_box(data, detector):
    """The strips of real photos that lie well below their lowest face: clothes, hands, floors and streets."""
    strips = []
    for record in read_splits(data / "wider-sample")["val"].records:
        top = int(record.labels.xyxy[:, 3].max(initial=0)) + 20
        if record.height - top > 100:
            strips += np.array_split(np.asarray(Image.open(record.path).convert("RGB"))[top:], 3, axis=1)
    assert len(strips) > 100
    assert np.mean([len(faces) > 0 for faces in detector.stream(strips)]) < 0.05  # Mostly on limbs.


@pytest.mark.parametrize("image", [PORTRAIT, PORTRAIT[..., 0], Image.fromarray(PORTRAIT), "x.jpg", BUNDLED_ONNX])
def test_one_image_is_not_a_stream(detector, image):
    for method in (detector.stream, detector.track):
        with pytest.raises(TypeError, match="sequence"):
            method(image)


def test_a_stream_takes_a_stack_and_images_that_are_closed_at_once(detector, tmp_path):
    def open_images():
        for _ in range(6):
            with Image.open(tmp_path / "x.png") as image:
                yield image
            image.close()

    save_test_image(tmp_path / "x.png")
    assert (
        list(detector.stream(open_images()))
        == list(detector.stream(np.stack([PORTRAIT] * 6)))
        == [detector(PORTRAIT)] * 6
    )


def test_a_pickled_detector_has_the_same_model_or_fails(tmp_path, monkeypatch, detector):
    monkeypatch.chdir(tmp_path)
    shutil.copy(BUNDLED_ONNX, "m.onnx")
    pickles = [pickle.dumps(Detector("m.onnx", threads=threads)) for threads in (1, 2, 3)]
    monkeypatch.chdir(tmp_path.parent)
    assert pickle.loads(pickles[0])(PORTRAIT) == detector(PORTRAIT)
    shutil.copy(BUNDLED_CHECKPOINT, tmp_path / "m.onnx")
    with pytest.raises(UnitBoxError, match="has changed"):
        pickle.loads(pickles[1])
    (tmp_path / "m.onnx").unlink()
    with pytest.raises(UnitBoxError, match="No such file"):
        pickle.loads(pickles[2])


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_child_detects_and_exits():
    script = """
import os, sys, unitbox
from unitbox.media.sources import SAMPLE
detector = unitbox.Detector(threads=2)
detector(SAMPLE)
for attempt in range(12):
    if not os.fork():
        sys.exit(attempt % 2 and len(detector(SAMPLE)) != 1)
    assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


def test_threads_share_one_session_per_model(monkeypatch):
    open_session, sessions = runtime.open_session, []

    def open_session_slowly(*arguments):
        time.sleep(0.1)  # The other threads reach their first image meanwhile.
        sessions.append(session := open_session(*arguments))
        return session

    monkeypatch.setattr(runtime, "open_session", open_session_slowly)
    results = Detector(threads=4, landmarks=True).stream([PORTRAIT] * 8)
    assert [len(faces.landmarks) for faces in results] == [1] * 8
    assert len(sessions) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_child_forked_while_another_thread_opens_session_detects():
    script = """
import os, signal, threading, time, unitbox
from unitbox.detection.backends import runtime
from unitbox.media.sources import SAMPLE
open_session, is_opening = runtime.open_session, threading.Event()
runtime.open_session = lambda *arguments: is_opening.set() or time.sleep(0.3) or open_session(*arguments)
threading.Thread(target=unitbox.Detector(threads=1).heatmap, args=[SAMPLE]).start()
is_opening.wait()
if not os.fork():
    signal.alarm(30)
    os._exit(len(unitbox.Detector(threads=1)(SAMPLE)) != 1)
assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


def test_process_wide_settings_stay_as_they_were():
    before = torch.get_num_threads(), cv2.getNumThreads()
    Detector(BUNDLED_CHECKPOINT, threads=before[0] + 1)(PORTRAIT)
    assert (torch.get_num_threads(), cv2.getNumThreads()) == before


@pytest.mark.parametrize(
    ("change", "word"),
    [
        ({"stride": 0}, "stride 0"),
        ({"decoder": "magic"}, "magic"),
        ({"threshold": 7}, "threshold"),
        ({"format_version": 3, "pyramid": {"max_scale": 1000}}, "max_scale"),
        ({"format_version": 2, "views": {"largest_face": 1}}, "max_face_size"),
        ({"format_version": 2, "views": {"magic": 2}}, "magic"),
        ({"options": {"widths": [10**6] * 4}}, "widths"),
        ({"options": {"hidden32": [4096] * 64, "widths": [4096] * 4}}, "do not fit"),
    ],
)
def test_absurd_metadata_is_refused_at_once(tmp_path, change, word):
    from unitbox.nn.checkpoints import load_tensors, save_tensors

    tensors, metadata = load_tensors(BUNDLED_CHECKPOINT)
    save_tensors(tmp_path / "m", tensors, {"unitbox": json.dumps(json.loads(metadata["unitbox"]) | change)})
    assert_cli_error(run_cli("detect", "--model", tmp_path / "m"), tmp_path / "m", word)


def test_optional_arrays_follow_their_faces():
    points, ellipses = np.arange(20, dtype=np.float32).reshape(2, 5, 2), np.float32([[2, 1, 0.5, 2, 3]] * 2)
    faces = Faces(
        np.float32([[1, 2, 3, 4], [5, 6, 7, 9]]), np.float32([0.75, 0.5]), 20, 10, points, ellipses, np.array([7, 3])
    )
    assert faces.xywh.tolist() == [[1, 2, 2, 2], [5, 6, 2, 3]]
    assert (
        Faces.concatenate([faces[:1], faces[1:]]) == Faces.from_dict(json.loads(json.dumps(faces.to_dict()))) == faces
    )
    assert faces[[1]].to_dict()["faces"][0]["id"] == 3
    doubled = faces.rescale(40, 20)
    assert (doubled.landmarks == 2 * points).all() and doubled.ellipses[0].tolist() == [4, 2, 0.5, 4, 6]
