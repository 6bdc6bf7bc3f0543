"""`cv2.FaceDetectorYN`'s interface, so that a script written for it runs with that one name changed."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from unitbox.detection.detector import Detector

# Our scores, and those at which OpenCV's detector finds as many WIDER FACE validation faces, or slightly fewer.
_OWN_SCORES, _OPENCV_SCORES = (0.0, 0.3, 0.47, 0.64, 0.77, 1.0), (0.0, 0.3, 0.6, 0.8, 0.9, 1.0)
_MIN_THRESHOLD = 0.02
_OPENCV_MODEL_PREFIX = "face_detection_yunet"


class FaceDetectorYN:
    """It runs the bundled models on the CPU: the model, config, backend and target that it is given are not used."""

    def __init__(
        self,
        model: Any = "",
        config: Any = "",
        input_size: Sequence[int] = (320, 320),
        score_threshold: float = 0.9,
        nms_threshold: float = 0.3,
        top_k: int = 5000,
        backend_id: int = 0,
        target_id: int = 0,
        engine: int = 0,
    ) -> None:
        name = Path(model).name if isinstance(model, str | Path) else "the model buffer"
        if name and not name.startswith(_OPENCV_MODEL_PREFIX):
            message = f"{name} is not used: unitbox.opencv runs the bundled model; use Detector(model) for your own"
            warnings.warn(message, skip_file_prefixes=(str(Path(__file__).parent),), stacklevel=2)
        self._detector = Detector(landmarks=True)
        self._nms_threshold, self._top_k = nms_threshold, top_k
        self.setInputSize(input_size)
        self.setScoreThreshold(score_threshold)

    @classmethod
    def create(cls, *arguments: Any, **keywords: Any) -> "FaceDetectorYN":
        """Also takes OpenCV's other form, which begins with `framework`, `bufferModel` and `bufferConfig`."""
        from_buffers = len(arguments) > 1 and not isinstance(arguments[1], str)
        keywords = {
            name: value for name, value in keywords.items() if name not in ("framework", "bufferModel", "bufferConfig")
        }
        return cls(*arguments[from_buffers:], **keywords)

    def detect(self, image: np.ndarray | cv2.UMat | None, faces: Any = None) -> tuple[int, np.ndarray | None]:
        """Rows (n, 15) of left, top, width, height, five points and the score, for a BGR image of any size."""
        image = image.get() if isinstance(image, cv2.UMat) else image
        if image is None or not image.size:
            return 0, None
        detections = self._detector(image, bgr=True)
        if not len(detections) or detections.landmarks is None:
            return 1, None
        scores = np.interp(detections.scores, _OWN_SCORES, _OPENCV_SCORES)
        rows = np.column_stack([detections.xywh, detections.landmarks.reshape(-1, 10), scores]).astype(np.float32)
        kept = cv2.dnn.NMSBoxes(rows[:, :4], rows[:, 14], 0.0, self._nms_threshold, top_k=max(0, self._top_k))  # type: ignore[arg-type]
        return 1, rows[np.asarray(kept, int)]

    def setInputSize(self, input_size: Sequence[int]) -> None:
        width, height = input_size
        self._input_size = int(width), int(height)

    def getInputSize(self) -> tuple[int, int]:
        return self._input_size

    def setScoreThreshold(self, score_threshold: float) -> None:
        self._score_threshold = score_threshold
        threshold = float(np.interp(score_threshold, _OPENCV_SCORES, _OWN_SCORES))
        self._detector = self._detector.with_threshold(max(threshold, _MIN_THRESHOLD))

    def getScoreThreshold(self) -> float:
        return self._score_threshold

    def setNMSThreshold(self, nms_threshold: float) -> None:
        self._nms_threshold = nms_threshold

    def getNMSThreshold(self) -> float:
        return self._nms_threshold

    def setTopK(self, top_k: int) -> None:
        self._top_k = top_k

    def getTopK(self) -> int:
        return self._top_k


FaceDetectorYN_create = FaceDetectorYN.create
