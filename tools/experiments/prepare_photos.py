"""Copy training photos as small JPEGs, without those whose perceptual hash is near that of a test image."""

import argparse
import re
import sys
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from unitbox import UnitBoxError, read_image
from unitbox.datasets.index import DatasetIndex
from unitbox.media.files import write_atomically
from unitbox.media.resizing import resize
from unitbox.parallel import get_cpu_count, ordered_map

MAX_DUPLICATE_DISTANCE = 8  # In bits, of 64.
MIN_SIDE = 96
JPEG_QUALITY = 72


def compute_perceptual_hash(pixels: np.ndarray) -> np.uint64:
    """Return the signs, about their median, of the 8 × 8 lowest DCT coefficients."""
    grey = cv2.resize(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), (32, 32), interpolation=cv2.INTER_AREA)
    coefficients = cv2.dct(grey.astype(np.float32))[:8, :8].ravel()
    return np.packbits(coefficients > np.median(coefficients)).view(np.uint64)[0]


def compute_test_hashes(directories: Iterable[Path]) -> np.ndarray:
    """Return the hash of every image under `directories`, and of its mirror image."""

    def hash_image(path: Path) -> list[np.uint64]:
        pixels = read_image(path)
        return [compute_perceptual_hash(pixels), compute_perceptual_hash(cv2.flip(pixels, 1))]

    paths = [path for directory in directories for path in list_images(directory)]
    return np.array(list(ordered_map(hash_image, paths, get_cpu_count()))).ravel()


def list_images(directory: Path) -> list[Path]:
    if not (paths := sorted(DatasetIndex(directory).images)):
        sys.exit(f"{directory}: contains no images")
    return paths


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="a directory of photos")
    parser.add_argument("--out", type=Path, required=True, help="the output directory; sources may share it")
    parser.add_argument("--prefix", required=True, help="of the output names, different for each source")
    parser.add_argument("--test-images", type=Path, nargs="+", required=True, help="FDDB and WIDER_val")
    parser.add_argument("--max-side", type=int, default=1024)
    parser.add_argument("--every", type=int, default=1, help="take every Nth photo")
    parser.add_argument("--exclude", metavar="REGEX", help="skip the relative paths that match")
    options = parser.parse_args()
    if any(options.out.glob(f"{options.prefix}-*.jpg")):
        sys.exit(f"{options.out}: already contains photos with --prefix {options.prefix}")
    test_hashes = compute_test_hashes(options.test_images)
    paths = [
        path
        for path in list_images(options.source)
        if not (options.exclude and re.search(options.exclude, path.relative_to(options.source).as_posix()))
    ]
    counts: Counter[str] = Counter()
    for path in paths[:: options.every]:
        try:
            pixels = read_image(path)
        except UnitBoxError:
            counts["unreadable"] += 1
            continue
        height, width = pixels.shape[:2]
        scale = min(1.0, options.max_side / max(width, height))
        pixels = resize(pixels, max(1, round(width * scale)), max(1, round(height * scale)))
        if min(width, height) < MIN_SIDE:
            counts["too small"] += 1
        elif np.bitwise_count(test_hashes ^ compute_perceptual_hash(pixels)).min() <= MAX_DUPLICATE_DISTANCE:
            counts["near a test image"] += 1
        else:
            with write_atomically(options.out / f"{options.prefix}-{counts['written']:05}.jpg") as temporary_path:
                Image.fromarray(pixels).save(temporary_path, "JPEG", quality=JPEG_QUALITY, optimize=True)
            counts["written"] += 1
    print(", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items())))


if __name__ == "__main__":
    main()
