"""Compare `unitbox detect --blur` with `deface`, from file to file, with YuNet-n as the reference detector.

A face shows where the reference detector finds one in the source, and the copy has the same fine detail there.
The masked area is what differs from the source, divided by the area of the reference boxes.
"""

import argparse
import itertools
import shlex
import sys
from pathlib import Path

import cv2
import numpy as np
from inputs import read_frames
from rivals import OnnxYuNet
from timing import measure_command_seconds, use_one_thread

from unitbox import boxes
from unitbox.media.saving import save_image

REFERENCE_THRESHOLD, REFERENCE_MAX_SIZE = 0.5, 640
SHEET_COLUMNS, SHEET_ROWS, SHEET_CELL_WIDTH = 6, 8, 320


def is_face_visible(source, copy, box):
    """Return whether the high frequencies in the centre of `box` are the same in `copy` as in `source`."""
    centre_box = boxes.cxcywh_to_xyxy(boxes.get_box_centres(box[None]), 0.7 * boxes.get_box_sizes(box[None]))[0]
    left, top, right, bottom = centre_box.clip(0).astype(int)
    crops = [
        cv2.resize(pixels[top : bottom + 1, left : right + 1], (24, 24), interpolation=cv2.INTER_AREA)
        for pixels in (source, copy)
    ]
    source_detail, copy_detail = ((crop - cv2.blur(crop.astype(float), (7, 7))).ravel() for crop in crops)
    return copy_detail.std() > 0.5 * source_detail.std() and np.corrcoef(source_detail, copy_detail)[0, 1] > 0.7


def evaluate_copy(source_path, copy_path, reference_boxes):
    """Return the indices of the frames in which a face shows, the masked area ratio, and the PSNR outside the masks."""
    # Where the audio starts first, deface repeats the first frame to fill that time.
    extra_frame_count = sum(1 for _ in read_frames(copy_path)) - len(reference_boxes)
    copies = itertools.islice(read_frames(copy_path), extra_frame_count, None)
    visible_indices = []
    masked_area = 0
    squared_errors = []
    for index, (source, copy, xyxy) in enumerate(zip(read_frames(source_path), copies, reference_boxes, strict=True)):
        height, width = source.shape[:2]
        copy = cv2.resize(copy, (width, height)) if copy.shape[0] > height + 1 else copy[:height, :width]
        xyxy = boxes.clip(xyxy, width - 1, height - 1)
        if any(is_face_visible(source, copy, box) for box in xyxy):
            visible_indices.append(index)
        is_changed = cv2.blur(cv2.absdiff(source, copy).max(axis=2), (7, 7)) > 10
        mask = cv2.morphologyEx(is_changed.view(np.uint8), cv2.MORPH_CLOSE, np.ones((15, 15)))
        masked_area += mask.sum()
        squared_errors.append(cv2.norm(source, copy, cv2.NORM_L2SQR, 1 - mask) / 3 / max(1, (1 - mask).sum()))
    face_area = sum(boxes.compute_box_areas(boxes.clip(xyxy, width, height)).sum() for xyxy in reference_boxes)
    return visible_indices, masked_area / max(face_area, 1), 10 * np.log10(255**2 / np.mean(squared_errors))


def save_contact_sheet(video_path, output_path):
    thumbnails = []
    for pixels in read_frames(video_path):
        size = SHEET_CELL_WIDTH, SHEET_CELL_WIDTH * pixels.shape[0] // pixels.shape[1]
        thumbnails.append(cv2.resize(pixels, size, interpolation=cv2.INTER_AREA))
    indices = np.linspace(0, len(thumbnails) - 1, SHEET_COLUMNS * SHEET_ROWS).astype(int)
    cells = [cv2.putText(thumbnails[index].copy(), str(index), (2, 14), 0, 0.5, (255, 255, 0)) for index in indices]
    save_image(output_path, np.vstack([np.hstack(row) for row in itertools.batched(cells, SHEET_COLUMNS)]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", type=Path, nargs="+", help="MP4 files")
    parser.add_argument("--rivals", type=Path, required=True, help="directory of the YuNet models")
    parser.add_argument("--work", type=Path, required=True, help="directory for the copies and their contact sheets")
    parser.add_argument("--deface", default="deface", help="command that runs deface, or '' to skip it")
    options = parser.parse_args()
    print(use_one_thread().removeprefix("One thread of "))
    detect = OnnxYuNet(options.rivals, REFERENCE_MAX_SIZE, REFERENCE_THRESHOLD)
    for clip in options.clips:
        reference_boxes = [detect(pixels[..., ::-1].copy()).xyxy for pixels in read_frames(clip)]
        for name in ("unitbox", "deface") if options.deface else ("unitbox",):
            copy_path = options.work / name / clip.name
            copy_path.parent.mkdir(parents=True, exist_ok=True)
            if name == "unitbox":
                seconds = measure_command_seconds(
                    [sys.executable, "-m", "unitbox", "detect", clip, "--blur", copy_path.parent]
                )
            else:
                seconds = measure_command_seconds(
                    [*shlex.split(options.deface), clip, "--keep-audio", "--output", copy_path]
                )
            visible_indices, area, psnr = evaluate_copy(clip, copy_path, reference_boxes)
            size = copy_path.stat().st_size / clip.stat().st_size
            print(f"{clip.name}, {name}: {seconds:.1f} s; masked {area:.2f}x; size {size:.2f}x at {psnr:.1f} dB")
            print(f"  a face shows in {len(visible_indices)} frames: {visible_indices[:30]}", flush=True)
            save_contact_sheet(copy_path, copy_path.with_suffix(".jpg"))


if __name__ == "__main__":
    main()
