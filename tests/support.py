"""Test images, labels and videos, all made from the bundled sample."""

import json
import subprocess
import sys
from dataclasses import replace
from fractions import Fraction

import cv2
import numpy as np
from click.testing import CliRunner
from PIL import Image

from unitbox import boxes, read_image
from unitbox.cli import main
from unitbox.detection.backends import open_backend
from unitbox.media.sources import SAMPLE, open_media
from unitbox.metadata import BUNDLED_ONNX, ModelMetadata
from unitbox.pyramid import PyramidConfig

PORTRAIT = read_image(SAMPLE)
PORTRAIT.flags.writeable = False
FACE = np.array([178.0, 62.0, 272.0, 178.0])
LITE = ModelMetadata("lite", 8, "nms", 0.5, PyramidConfig())
PAPER = ModelMetadata("vgg16", 1, "ellipse", 0.5, PyramidConfig())
UNITBOX = [sys.executable, "-m", "unitbox"]


class RecordingBackend:
    """The bundled backend, noting the shape of all that it is given."""

    checksum = 0

    def __init__(self, path=BUNDLED_ONNX, batch_size=1, **policy):
        self._backend, self.shapes, self.batch_size = open_backend(path, "cpu", 1), [], batch_size
        self.metadata = replace(self._backend.metadata, pyramid=replace(self._backend.metadata.pyramid, **policy))

    def run(self, pixels):
        self.shapes.append(pixels.shape[:3])
        return self._backend.run(pixels)

    @property
    def pixels(self):
        return np.prod(self.shapes, axis=1).sum()


def run_cli(*arguments, **options):
    return CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False, **options)


def run_cli_process(*arguments, **options):
    return subprocess.run([*UNITBOX, *map(str, arguments)], capture_output=True, text=True, **options)


def run_cli_json(*arguments):
    result = run_cli(*arguments, "--json")
    assert result.exit_code == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def run_cli_boxes(path, *arguments):
    (line,) = run_cli_json("detect", path, *arguments)
    return np.array([face["box"] for face in line["faces"]]).reshape(-1, 4)


def assert_cli_error(result, *expected_texts):
    assert result.exit_code != 0
    (line,) = [line for line in result.stderr.splitlines() if line.startswith("unitbox: ")]
    assert all(str(text) in line for text in expected_texts), line


def assert_boxes_match(actual, expected, min_iou=0.6):
    """Assert that the counts are equal, and that each box of `expected` has a box of `actual` with `min_iou`."""
    expected = np.reshape(expected, (-1, 4))
    assert len(actual) == len(expected), (len(actual), len(expected), actual[:5])
    ious = boxes.compute_iou(actual[:, None], expected).max(axis=0, initial=0)
    assert (ious >= min_iou).all(), (actual[:5], expected[:5])


def save_test_image(path, pixels=PORTRAIT, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.ascontiguousarray(pixels)).save(path, **options)
    return path


def list_files(directory):
    """Return the relative paths of the non-hidden files below `directory`."""
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("[!.]*") if path.is_file())


def read_files(directory):
    return {name: (directory / name).read_bytes() for name in list_files(directory)}


def read_frames(path):
    with open_media(path) as clip:
        return list(clip.frames())


def measure_sharpness(pixels, box):
    """Return the standard deviation of the Laplacian in `box`: under 5 for a hidden face, over 10 for a visible one."""
    left, top, right, bottom = np.array(box).clip(0).astype(int)
    return cv2.Laplacian(pixels, cv2.CV_32F)[top:bottom, left:right].std()


def make_test_image(width, height, placements):
    """Return a grey image with a head for each (face height, left, top) in `placements`, and the face boxes."""
    pixels = np.full((height, width, 3), 130, np.uint8)
    xyxy = []
    for size, left, top in placements:
        scale = size / (FACE[3] - FACE[1])
        head = cv2.resize(PORTRAIT[:260, 110:340], None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        pixels[top : top + head.shape[0], left : left + head.shape[1]] = head
        xyxy.append((FACE - [110, 0, 110, 0]) * scale + [left, top, left, top])
    return pixels, np.reshape(xyxy, (-1, 4))


def make_scenes(count, seed=0):
    """Return `count` pairs of an image and its integer boxes, by name. Every sixth image has no face."""
    rng, scenes = np.random.default_rng(seed), {}
    for index in range(count):
        heads = [(rng.integers(24, 48), rng.integers(20) + 125 * k, rng.integers(50)) for k in range(-index % 6 and 2)]
        pixels, xyxy = make_test_image(256, 160, heads)
        scenes[f"사진 é {index:02}"] = pixels, xyxy.round()
    return scenes


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def write_yolo(root, scenes, split=""):
    for name, (pixels, xyxy) in scenes.items():
        save_test_image(root / "images" / split / f"{name}.jpg", pixels)
        rows = np.hstack([boxes.get_box_centres(xyxy), boxes.get_box_sizes(xyxy)]) / (pixels.shape[1::-1] * 2)
        write_text(root / "labels" / split / f"{name}.txt", "".join(f"0 {' '.join(map(str, row))}\n" for row in rows))


def write_coco(root, scenes, split="all"):
    images, annotations = [], []
    for number, (name, (pixels, xyxy)) in enumerate(scenes.items()):
        save_test_image(root / split / f"{name}.jpg", pixels)
        images.append({"id": number, "file_name": f"{name}.jpg", "width": pixels.shape[1], "height": pixels.shape[0]})
        annotations += [{"image_id": number, "category_id": 7, "bbox": box} for box in boxes.to_xywh(xyxy).tolist()]
    content = {"images": images, "annotations": annotations, "categories": [{"id": 7, "name": "face"}]}
    return write_text(root / "annotations" / f"instances_{split}.json", json.dumps(content, indent=1))


def write_voc(root, scenes, split=""):
    for name, (pixels, xyxy) in scenes.items():
        save_test_image(root / split / "JPEGImages" / f"{name}.jpg", pixels)
        box = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
        objects = "".join(f"<object><name>face</name><bndbox>{box.format(*row)}</bndbox></object>\n" for row in xyxy)
        size = f"<size><width>{pixels.shape[1]}</width><height>{pixels.shape[0]}</height></size>"
        write_text(root / split / "Annotations" / f"{name}.xml", f"<annotation>\n{size}\n{objects}</annotation>\n")


def write_wider(root, scenes, split="val"):
    lines = []
    for name, (pixels, xyxy) in scenes.items():
        save_test_image(root / f"WIDER_{split}" / "images" / "0--Event" / f"{name}.jpg", pixels)
        rows = [f"{' '.join(map(str, row))} 0 0 0 0 0 0 " for row in boxes.to_xywh(xyxy).astype(int)]
        lines += [f"0--Event/{name}.jpg", str(len(rows)), *(rows or ["0 " * 10])]
    return write_text(root / "wider_face_split" / f"wider_face_{split}_bbx_gt.txt", "\n".join(lines) + "\n")


def write_video(path, frames, rate=Fraction(12), rotation=0, audio=False, codec="libx264", options=None):
    """`frames` are upright. With a `rotation`, they are stored sideways, as a phone stores them."""
    import av

    stored = [np.ascontiguousarray(np.rot90(frame, -rotation // 90)) for frame in frames]
    with av.open(str(path), "w") as container:
        container.metadata["location"] = "+48.8577+002.2950/"
        video = container.add_stream(codec, rate=rate, options=options or {})
        context = video.codec_context
        context.height, context.width = stored[0].shape[:2]
        context.pix_fmt = "yuv444p" if context.width % 2 or context.height % 2 else "yuv420p"
        if rotation:
            video.set_display_rotation(rotation)
        if audio:
            stream = container.add_stream("libopus" if path.suffix == ".webm" else "aac", rate=48000, layout="mono")
            wave = np.sin(np.arange(int(48000 * len(frames) / rate)) / 20, dtype=np.float32)[None]
            samples = av.AudioFrame.from_ndarray(wave, format="fltp", layout="mono")
            samples.sample_rate, samples.pts = 48000, 0
            container.mux(stream.encode(samples) + stream.encode())
        for frame in stored:
            container.mux(video.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(video.encode())
    return path


def write_fddb(root, folds, images=4):
    for fold in folds:
        lines = []
        for index, (pixels, xyxy) in enumerate(make_scenes(images, fold).values()):
            save_test_image(root / "originalPics" / f"2002/{fold}/img_{index}.jpg", pixels)
            lines += [f"2002/{fold}/img_{index}", str(len(xyxy))]
            for (x, y), (width, height) in zip(boxes.get_box_centres(xyxy), boxes.get_box_sizes(xyxy), strict=True):
                lines.append(f"{height * 0.65} {width * 0.55} 1.5708 {x} {y - height * 0.1}  1")
        write_text(root / "FDDB-folds" / f"FDDB-fold-{fold:02}-ellipseList.txt", "\n".join(lines))
    return root


def write_wider_truth(root, scenes):
    import scipy.io

    def to_cell_array(values):
        column = np.empty((len(values), 1), object)
        for index, value in enumerate(values):
            column[index, 0] = value
        return column

    (directory := root / "eval_tools" / "ground_truth").mkdir(parents=True)
    xywh = [boxes.to_xywh(xyxy) for _, xyxy in scenes.values()]
    ground_truth = {
        "event_list": ["0--Event"],
        "file_list": [to_cell_array(list(scenes))],
        "face_bbx_list": [to_cell_array(xywh)],
    }
    scipy.io.savemat(
        directory / "wider_face_val.mat", {name: to_cell_array(values) for name, values in ground_truth.items()}
    )
    for level in ("easy", "medium", "hard"):
        face_indices = to_cell_array([to_cell_array([np.arange(len(rows))[:, None] + 1 for rows in xywh])])
        scipy.io.savemat(directory / f"wider_{level}_val.mat", {"gt_list": face_indices})
