"""Test-time augmentation over quarter turns."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import cv2
import numpy as np

from unitbox import boxes
from unitbox.detection.multiscale import Detection
from unitbox.faces import Faces
from unitbox.media.frames import Frame

_ROTATE_CODES = {1: cv2.ROTATE_90_COUNTERCLOCKWISE, 2: cv2.ROTATE_180, 3: cv2.ROTATE_90_CLOCKWISE}


def detect_with_rotations(
    detect: Callable[[Sequence[Frame], int], list[Detection]], frames: Sequence[Frame], quarter_turns: Sequence[int]
) -> list[Detection]:
    """Call `detect` with `frames` rotated anticlockwise by each of `quarter_turns`, and merge the faces by NMS."""
    if list(quarter_turns) == [0]:
        return detect(frames, 0)
    results = [
        [
            _rotate_back(detection, turns)
            for detection in detect([_rotate_frame(frame, turns) for frame in frames], turns)
        ]
        for turns in quarter_turns
    ]
    merged = []
    for detections in zip(*results, strict=True):
        faces = Faces.concatenate([detection.faces for detection in detections])
        merged.append(Detection(faces[boxes.nms(faces.xyxy, faces.scores)], detections[0].confidence_maps))
    return merged


def _rotate_frame(frame: Frame, turns: int) -> Frame:
    width, height = (frame.height, frame.width) if turns % 2 else (frame.width, frame.height)
    return Frame(frame.name, width, height, cv2.rotate(frame.pixels, _ROTATE_CODES[turns])) if turns else frame


def _rotate_back(detection: Detection, turns: int) -> Detection:
    faces = detection.faces
    for _ in range(turns):  # Clockwise: the point (x, y) moves to (height - y, x).
        xyxy = faces.xyxy[:, [3, 0, 1, 2]] * np.float32((-1, 1, -1, 1)) + np.float32((faces.height, 0, faces.height, 0))
        ellipses = faces.ellipses
        if ellipses is not None:
            ellipses = ellipses[:, [0, 1, 2, 4, 3]] * np.float32((1, 1, 1, -1, 1)) + np.float32(
                (0, 0, np.pi / 2, faces.height, 0)
            )
        faces = replace(faces, xyxy=xyxy, ellipses=ellipses, width=faces.height, height=faces.width)
    return Detection(faces, [np.rot90(scores, -turns) for scores in detection.confidence_maps])
