"""YuNet, as OpenCV runs it and on ONNX Runtime, called like a `Detector` on a BGR array.

The models are yunet_s_dynamic.onnx and yunet_n_dynamic.onnx from github.com/ShiqiYu/libfacedetection.train.
"""

import cv2
import numpy as np

from unitbox import Faces, boxes
from unitbox.detection.backends.runtime import open_session
from unitbox.media.resizing import pad, to_nchw_float

# The settings that YuNet's authors evaluate with.
SCORE, NMS = 0.02, 0.45
STRIDES = (8, 16, 32)


def downscale(bgr, max_size):
    scale = min(1.0, (max_size or np.inf) / max(bgr.shape))
    return bgr if scale == 1 else cv2.resize(bgr, (round(bgr.shape[1] * scale), round(bgr.shape[0] * scale)))


def create_faces(xywh, scores, landmarks, small, bgr):
    return Faces(boxes.from_xywh(xywh), scores, *small.shape[1::-1], landmarks).rescale(*bgr.shape[1::-1])


class OpenCvYuNet:
    def __init__(self, rivals, max_size, threshold=SCORE):
        # OpenCV reports the square root of the score.
        model = str(rivals / "yunet_s_dynamic.onnx")
        self.detector, self.max_size = cv2.FaceDetectorYN.create(model, "", (320, 320), threshold**0.5, NMS), max_size

    def __call__(self, bgr):
        small = downscale(bgr, self.max_size)
        self.detector.setInputSize(small.shape[1::-1])
        rows = self.detector.detect(small)[1]
        rows = np.zeros((0, 15)) if rows is None else rows
        return create_faces(rows[:, :4], rows[:, 14] ** 2, rows[:, 4:14].reshape(-1, 5, 2), small, bgr)


class OnnxYuNet:
    def __init__(self, rivals, max_size, threshold=SCORE, landmarks=False):
        self.session = open_session((rivals / "yunet_n_dynamic.onnx").read_bytes(), 1)
        self.max_size, self.threshold, self.landmarks = max_size, threshold, landmarks
        names = ("cls", "obj", "bbox", "kps")[: 3 + landmarks]
        self.outputs = [f"{name}_{stride}" for name in names for stride in STRIDES]

    def __call__(self, bgr):
        small = downscale(bgr, self.max_size)
        height, width = (side + -side % 32 for side in small.shape[:2])
        maps, detections = self.session.run(self.outputs, {"input": to_nchw_float(pad(small, height, width)[None])}), []
        for level, stride in enumerate(STRIDES):
            scores = (maps[level] * maps[3 + level]).ravel()
            cells = np.flatnonzero(scores >= self.threshold)
            offsets, sizes = maps[6 + level][0, cells, :2], np.exp(maps[6 + level][0, cells, 2:]) * stride
            cell_positions = np.column_stack(np.divmod(cells, width // stride)[::-1])
            points = [(maps[9 + level][0, cells] + np.tile(cell_positions, 5)) * stride] if self.landmarks else []
            detections.append(
                np.column_stack([(cell_positions + offsets) * stride - sizes / 2, sizes, scores[cells], *points])
            )
        rows = np.concatenate(detections)
        rows = rows[np.asarray(cv2.dnn.NMSBoxes(rows[:, :4], rows[:, 4], 0.0, NMS), int)]
        return create_faces(
            rows[:, :4], rows[:, 4], rows[:, 5:].reshape(-1, 5, 2) if self.landmarks else None, small, bgr
        )
