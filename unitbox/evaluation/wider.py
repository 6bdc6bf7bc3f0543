"""The official WIDER FACE metric: average precision on the easy, medium and hard faces of the validation set."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import scipy.io

from unitbox import boxes
from unitbox.datasets.text import read_blocks
from unitbox.datasets.wider import get_image_directory
from unitbox.errors import UnitBoxError, format_exception_reason
from unitbox.faces import Faces
from unitbox.media.files import walk_visible_files, write_file

LEVELS = ("easy", "medium", "hard")
_THRESHOLDS = 1 - np.arange(1, 1001) / 1000
_MIN_IOU = 0.5
_GROUND_TRUTH_DIRECTORIES = ("ground_truth", "eval_tools/ground_truth", "wider_eval_tools/ground_truth")


@dataclass(frozen=True)
class WiderImage:
    """`levels` (3, n) is a mask of the boxes that count at each difficulty level."""

    path: Path
    xyxy: np.ndarray
    levels: np.ndarray

    @property
    def detection_file_name(self) -> str:
        return f"{self.path.parent.name}/{self.path.stem}.txt"


@dataclass(frozen=True)
class PrecisionRecall:
    precision: np.ndarray
    recall: np.ndarray

    @property
    def average_precision(self) -> float:
        envelope = np.maximum.accumulate(self.precision[::-1])[::-1]
        return float((np.diff(self.recall, prepend=0) * envelope).sum())


def read_ground_truth(root: Path) -> list[WiderImage]:
    """Read the validation images in name order from the .mat files of the official evaluation tools."""
    directory = next(
        (root / name for name in _GROUND_TRUTH_DIRECTORIES if (root / name).is_dir()),
        root / _GROUND_TRUTH_DIRECTORIES[0],
    )
    events, names, all_boxes = _read_mat(directory / "wider_face_val.mat", "event_list", "file_list", "face_bbx_list")
    level_indices = [_read_mat(directory / f"wider_{level}_val.mat", "gt_list")[0] for level in LEVELS]
    images = []
    for event, (event_name,) in enumerate(events):
        for index, ((name,),) in enumerate(names[event]):
            xyxy = boxes.from_xywh(all_boxes[event][index, 0].reshape(-1, 4).astype(float))
            face_numbers = np.arange(1, len(xyxy) + 1)
            masks = [np.isin(face_numbers, level[event][index, 0]) for level in level_indices]
            levels = np.array(masks)
            images.append(WiderImage(get_image_directory(root, "val") / event_name / f"{name}.jpg", xyxy, levels))
    return sorted(images, key=lambda image: image.path.as_posix())


def _read_mat(path: Path, *names: str) -> list[np.ndarray]:
    if not path.is_file():
        raise UnitBoxError(f"{path}: no such file; it comes with WIDER FACE's evaluation tools (see data/README.md)")
    try:
        content = scipy.io.loadmat(path)
        return [content[name][:, 0] for name in names]
    except Exception as error:  # SciPy reports damage with many exception types.
        raise UnitBoxError(f"{path}: not WIDER FACE's ground truth ({format_exception_reason(error)})") from error


def read_detections(directory: Path, images: Sequence[WiderImage]) -> list[Faces]:
    """Read EVENT/IMAGE.txt files, each with a name, a count, and rows of left, top, width, height and score."""
    files = {path.stem: path for path in walk_visible_files(directory) if path.suffix.lower() == ".txt"}
    if unknown_names := files.keys() - {image.path.stem for image in images}:
        raise UnitBoxError(f"{files[min(unknown_names)]}: no validation image has this name")
    if missing := [image.path.stem for image in images if image.path.stem not in files]:
        raise UnitBoxError(f"{directory}: {len(missing)} images have no detection file, such as {missing[0]}.txt")
    return [_read_detection_file(files[image.path.stem]) for image in images]


def _read_detection_file(path: Path) -> Faces:
    blocks = list(read_blocks(path, [5], "left, top, width, height and score"))
    if len(blocks) != 1:
        raise UnitBoxError(f"{path}: expected the detections of one image, found {len(blocks)}")
    rows = blocks[0].rows
    return Faces(boxes.from_xywh(rows[:, :4]), rows[:, 4], 0, 0).sort_by_score()


def write_detections(directory: Path, images: Sequence[WiderImage], detections: Sequence[Faces]) -> None:
    for image, faces in zip(images, detections, strict=True):
        rows = np.column_stack([boxes.to_xywh(faces.xyxy), faces.scores])
        lines = [image.path.stem, str(len(rows)), *(" ".join(f"{value:.7g}" for value in row) for row in rows)]
        write_file(directory / image.detection_file_name, "\n".join(lines) + "\n")


def score_wider(images: Sequence[WiderImage], detections: Sequence[Faces]) -> Mapping[str, PrecisionRecall]:
    matches = [_match_image(image, faces) for image, faces in zip(images, detections, strict=True)]
    true_positives, counted = (np.concatenate(column, axis=1) for column in zip(*matches, strict=True))
    scores = np.concatenate([faces.scores for faces in detections]).astype(float)
    if len(scores):
        scores = (scores - scores.min()) / (np.ptp(scores) or 1)
    order = boxes.argsort_by_score(scores)
    active = np.searchsorted(-scores[order], -_THRESHOLDS, side="right")
    true_positives, counted = (
        np.pad(flags[:, order].cumsum(axis=1), ((0, 0), (1, 0)))[:, active] for flags in (true_positives, counted)
    )
    faces = sum(image.levels.sum(axis=1, keepdims=True) for image in images)
    precisions, recalls = true_positives / np.maximum(counted, 1), true_positives / np.maximum(faces, 1)
    return dict(zip(LEVELS, map(PrecisionRecall, precisions, recalls), strict=True))


def _match_image(image: WiderImage, faces: Faces) -> tuple[np.ndarray, np.ndarray]:
    """Return two masks (levels, detections): the true positives, and the detections that are not ignored."""
    true_positives = np.zeros((len(LEVELS), len(faces)), bool)
    if not len(faces) or not len(image.xyxy):
        return true_positives, true_positives  # The official tool skips an image without faces.
    inclusive = np.array([0, 0, 1, 1])  # It counts both ends of a side as pixels.
    face_indices, ious = boxes.match_by_iou(faces.xyxy + inclusive, image.xyxy + inclusive)
    matched = np.flatnonzero(ious >= _MIN_IOU)
    face_indices = face_indices[matched]
    counted = ~true_positives
    counted[:, matched] = image.levels[:, face_indices]
    face, first = np.unique(face_indices, return_index=True)
    true_positives[:, matched[first]] = image.levels[:, face]
    return true_positives, counted
