"""Model-label photos, and write the training data of the recipe lite-gpu. The images are linked, not copied.

OUT/labelled is WIDER FACE plus the photos with a box, in WIDER FACE's layout. A box that scores under --positive-score
is marked invalid, so that training ignores it. OUT/negatives has the other photos.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import torch
from prepare_photos import list_images

from unitbox import boxes, read_image
from unitbox.datasets.wider import get_image_directory, get_label_path
from unitbox.media.files import read_text, write_file
from unitbox.metadata import ModelMetadata, resolve_model_path
from unitbox.networks import Network
from unitbox.networks.devices import as_input, autocast, find_device
from unitbox.nn.checkpoints import load_checkpoint
from unitbox.nn.pyramid import run_dense_pyramid
from unitbox.parallel import get_cpu_count, ordered_map

EVENT_NAME = "extra"
SCALES = [0.4, 0.8, 1.6]


@torch.inference_mode()
def detect_faces(network: Network, metadata: ModelMetadata, pixels: np.ndarray, threshold: float) -> np.ndarray:
    """Return a row of left, top, width, height and score for each face."""
    device = next(network.parameters()).device
    with autocast(device, mixed=True):
        detections = run_dense_pyramid(
            network, metadata, as_input(torch.tensor(pixels[None]), device), threshold, SCALES
        )
    return np.column_stack([boxes.to_xywh(detections.xyxy.cpu().numpy()), detections.scores.cpu().numpy()])


def link_dataset(wider_root: Path, photo_directory: Path, output_root: Path) -> None:
    write_file(get_label_path(output_root, "val"), read_text(get_label_path(wider_root, "val")))
    get_image_directory(output_root, "val").parent.symlink_to(get_image_directory(wider_root, "val").parent.resolve())
    events = {path.name: path for path in get_image_directory(wider_root, "train").iterdir()}
    get_image_directory(output_root, "train").mkdir(parents=True)
    for name, path in (events | {EVENT_NAME: photo_directory}).items():
        (get_image_directory(output_root, "train") / name).symlink_to(path.resolve())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="the output of prepare_photos.py")
    parser.add_argument("--model", required=True, help="a checkpoint, such as that of the recipe large")
    parser.add_argument("--data", type=Path, required=True, help="WIDER FACE")
    parser.add_argument("--out", type=Path, required=True, help="a new directory")
    parser.add_argument("--wider-repeats", type=int, default=3, help="how many times each WIDER FACE image is listed")
    parser.add_argument("--positive-score", type=float, default=0.45)
    parser.add_argument("--ignore-score", type=float, default=0.25, help="lower scores count as background")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    if options.out.exists():
        sys.exit(f"{options.out}: already exists")
    lines = read_text(get_label_path(options.data, "train")).strip().splitlines() * options.wider_repeats
    network, metadata = load_checkpoint(resolve_model_path(options.model, checkpoint=True))
    network.to(find_device(options.device), memory_format=torch.channels_last)
    paths = list_images(options.photos)
    face_count, negative_paths = 0, []
    for path, pixels in zip(paths, ordered_map(read_image, paths, get_cpu_count()), strict=True):
        rows = detect_faces(network, metadata, pixels, options.ignore_score)
        if not len(rows):
            negative_paths.append(path)
            continue
        lines += [f"{EVENT_NAME}/{path.relative_to(options.photos).as_posix()}", str(len(rows))]
        for *xywh, score in rows:
            is_invalid = int(score < options.positive_score)
            lines.append(" ".join(f"{value:.1f}" for value in xywh) + f" 0 0 0 {is_invalid} 0 0")
            face_count += 1 - is_invalid
    link_dataset(options.data, options.photos, options.out / "labelled")
    write_file(get_label_path(options.out / "labelled", "train"), "\n".join(lines) + "\n")
    for path in negative_paths:
        link = options.out / "negatives" / path.relative_to(options.photos)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path.resolve())
    print(f"{face_count} faces in {len(paths) - len(negative_paths)} photos; {len(negative_paths)} negatives")


if __name__ == "__main__":
    main()
