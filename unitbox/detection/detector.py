"""`Detector`: an image in, its faces out."""

import copy
import functools
import numbers
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from unitbox import boxes
from unitbox.detection.backends import Backend, open_backend
from unitbox.detection.decoding import DECODERS
from unitbox.detection.landmarks import add_landmarks
from unitbox.detection.multiscale import Detection, DetectionConfig, detect_multiscale
from unitbox.detection.rotation import detect_with_rotations
from unitbox.detection.video import ANONYMISATION_THRESHOLD_RATIO, track_frames
from unitbox.errors import UnitBoxError
from unitbox.faces import Faces
from unitbox.media.files import PathLike
from unitbox.media.frames import Frame
from unitbox.media.images import ImageSource, read_frame
from unitbox.metadata import resolve_model_path
from unitbox.parallel import batched_map, get_cpu_count, raise_if_error
from unitbox.pyramid import SCALE_FACTOR, compute_scales

_MAX_DEFAULT_THREADS = 8
_ANONYMISATION_PROPOSAL_RATIO = 0.45
_MIN_FACE_RATIO = 0.75  # A face of exactly `min_face` pixels may get a smaller box.


class Detector:
    """Detects faces. One instance may be shared by threads, or pickled for other processes.

    `model` is "lite" (the default), "paper", an ONNX file, a checkpoint or a `unitbox.nn` model. `threshold` (the
    lowest score reported) and `decoder` ("ellipse" or "nms") default to the model's own. `landmarks` is True, or a
    landmark model's file. `min_face` is the smallest face to detect, in image pixels, and `max_size` caps the longer
    side of the network's input. `device` is "cpu", "cuda", "cuda:1", a GPU index or a `torch.device`. `threads`
    defaults to the CPU count, up to 8.
    """

    def __init__(
        self,
        model: Any = None,
        *,
        threshold: float | None = None,
        landmarks: bool | PathLike = False,
        min_face: float | None = None,
        max_size: int | None = None,
        decoder: str | None = None,
        device: Any = None,
        threads: int | None = None,
    ) -> None:
        if threshold is not None and not 0 <= threshold <= 1:
            raise UnitBoxError(f"threshold must be in [0, 1], got {threshold}")
        if decoder is not None and decoder not in DECODERS:
            raise UnitBoxError(f"decoder must be one of {', '.join(DECODERS)}, got {decoder!r}")
        for name, value in (("min_face", min_face), ("max_size", max_size), ("threads", threads)):
            if value is not None and not 1 <= value < float("inf"):
                raise UnitBoxError(f"{name} must be at least 1, got {value}")
        if device is None and _is_module(model):
            device = next(model.parameters()).device
        self.min_face, self.max_size, self.device = min_face, max_size, _format_device(device)
        self.threads = threads or min(get_cpu_count(), _MAX_DEFAULT_THREADS)
        models = (
            {"faces": model, "landmarks": None if landmarks is True else landmarks} if landmarks else {"faces": model}
        )
        self._backends = {task: open_model(task, given, self.device, self.threads) for task, given in models.items()}
        self._models = {task: _make_absolute(given) for task, given in models.items()}
        self.metadata, self.batch_size = self._backends["faces"].metadata, self._backends["faces"].batch_size
        self.threshold = self.metadata.threshold if threshold is None else threshold
        self.decoder, self.landmarks = decoder or self.metadata.decoder, bool(landmarks)

    def __call__(self, image: ImageSource, *, bgr: bool = False) -> Faces:
        """Detect the faces in a path, a file, a PIL image, a tensor or an RGB array (BGR if `bgr` is true)."""
        return self.detect_batch([self._read_frame(image, bgr)])[0].faces

    def stream(self, images: Iterable[ImageSource], *, bgr: bool = False) -> Iterator[Faces]:
        """Yield the faces of each image, lazily and in order. Reading overlaps with the network."""
        _check_is_sequence(images)

        def detect(batch: list[ImageSource | Frame]) -> list[Detection]:
            return self.detect_batch([x if isinstance(x, Frame) else self._read_frame(x, bgr) for x in batch])

        sources = images if isinstance(images, list | tuple) else map(_copy_buffer, images)
        return (raise_if_error(result).faces for result in batched_map(detect, sources, self.batch_size, self.threads))

    def track(self, frames: Iterable[ImageSource], *, bgr: bool = False, fps: float = 30) -> Iterator[Faces]:
        """Yield the faces of each video frame, with `ids`. Each result comes before the next frame is read."""
        _check_is_sequence(frames)
        if not fps > 0:
            raise UnitBoxError(f"fps must be over 0, got {fps}")
        timed = (replace(self._read_frame(image, bgr), timestamp=index / fps) for index, image in enumerate(frames))
        return (
            self.add_landmarks([tracked.frame], [tracked.faces[tracked.faces.scores >= self.threshold]])[0]
            for tracked in track_frames(self.detect_boxes, self.threshold, timed)
        )

    def heatmap(self, image: ImageSource, *, bgr: bool = False) -> np.ndarray:
        """Return the network's confidence in 0..1 over the image, at the resolution of the first level's map."""
        return self.detect_boxes([self._read_frame(image, bgr)], self.threshold)[0].compute_heatmap()

    def with_threshold(self, threshold: float) -> "Detector":
        """Return a detector that shares this one's models, at another `threshold`."""
        other = copy.copy(self)
        other.threshold = threshold
        return other

    def detect_batch(self, frames: Sequence[Frame], for_anonymisation: bool = False) -> list[Detection]:
        """Detect faces and landmarks in `frames`.

        If `for_anonymisation` is true, lower both thresholds, run all four rotations, and ignore a `max_size` or a
        `min_face` that would skip faces.
        """
        if for_anonymisation:
            threshold = self.threshold * ANONYMISATION_THRESHOLD_RATIO
            detections = self.without_size_limits().detect_boxes(
                frames, threshold, range(4), _ANONYMISATION_PROPOSAL_RATIO
            )
        else:
            detections = self.detect_boxes(frames, self.threshold)
        if not self.landmarks:
            return detections
        all_faces = self.add_landmarks(frames, [detection.faces for detection in detections])
        return [detection._replace(faces=faces) for faces, detection in zip(all_faces, detections, strict=True)]

    def detect_boxes(
        self, frames: Sequence[Frame], threshold: float, quarter_turns: Sequence[int] = (0,), proposal_ratio: float = 1
    ) -> list[Detection]:
        """Detect at `threshold` in each of the `quarter_turns` rotations, without landmarks.

        `proposal_ratio` multiplies the proposal threshold of the upright pass.
        """
        backend = self._backends["faces"]
        config = DetectionConfig(self.metadata.pyramid, self.decoder, threshold, self.max_size, self.min_face)
        detect = getattr(backend, "detect", functools.partial(detect_multiscale, backend))
        upright = config
        if proposal_ratio != 1:
            proposal_threshold = config.pyramid.proposal_threshold * proposal_ratio
            upright = config._replace(pyramid=replace(config.pyramid, proposal_threshold=proposal_threshold))
        detections = detect_with_rotations(
            lambda rotated, turns: detect(rotated, config if turns else upright), frames, quarter_turns
        )
        if self.min_face is None:
            return detections
        min_size = self.min_face * _MIN_FACE_RATIO
        return [Detection(faces[boxes.get_max_sides(faces.xyxy) >= min_size], maps) for faces, maps in detections]

    def without_size_limits(self) -> "Detector":
        """Return a detector that finds every face that this one or the default settings would."""
        other = copy.copy(self)
        pyramid = self.metadata.pyramid
        is_finer = self.min_face and self.min_face * pyramid.min_scale * SCALE_FACTOR < pyramid.min_face_size
        other.min_face, other.max_size = 1 if is_finer else None, None
        return other

    def add_landmarks(self, frames: Sequence[Frame], all_faces: Sequence[Faces]) -> Sequence[Faces]:
        return add_landmarks(self._backends["landmarks"], frames, all_faces) if self.landmarks else all_faces

    def compute_max_scale(self, width: int, height: int) -> float:
        """Return the scale of the finest pyramid level, below which an image may be decoded at reduced size."""
        return compute_scales(self.metadata.pyramid, width, height, self.max_size, self.min_face)[-1]

    def get_fingerprint(self) -> dict[str, Any]:
        """Return every setting that the results depend on."""
        settings = {name: getattr(self, name) for name in ("threshold", "min_face", "max_size", "decoder")}
        return settings | {task: backend.checksum for task, backend in self._backends.items()}

    def __copy__(self) -> "Detector":
        other = object.__new__(type(self))
        other.__dict__.update(self.__dict__)
        return other

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_backends": {task: backend.checksum for task, backend in self._backends.items()}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._backends = {
            task: _reopen_model(task, self._models[task], self.device, self.threads, checksum, os.getpid())
            for task, checksum in state["_backends"].items()
        }

    def _read_frame(self, image: ImageSource, bgr: bool) -> Frame:
        return read_frame(image, bgr=bgr, scale=self.compute_max_scale)


def open_model(task: str, model: Any, device: str, threads: int) -> Backend:
    """Open a `model` for the `task` "faces" or "landmarks". None stands for the bundled one."""
    if hasattr(model, "run") and hasattr(model, "metadata"):
        return model
    if model is None or isinstance(model, str | os.PathLike):
        default = "lite" if task == "faces" else "landmarks"
        model = resolve_model_path(default if model is None else model, checkpoint=device != "cpu")
    elif not _is_module(model):
        raise TypeError(f"model must be a name, a path or a unitbox.nn model, got {type(model).__name__}")
    backend = open_backend(model, device, threads)
    if (backend.metadata.network == "landmarks") != (task == "landmarks"):
        raise UnitBoxError(f"{model}: a {backend.metadata.network} model does not detect {task}")
    return backend


@functools.lru_cache(maxsize=4)
def _reopen_model(task: str, model: Any, device: str, threads: int, checksum: int, process_id: int) -> Backend:
    """A pool pickles the detector with every task, and each process should load its model only once."""
    backend = open_model(task, model, device, threads)
    if backend.checksum != checksum:
        name = model if isinstance(model, Path) else "the model"
        raise UnitBoxError(f"{name}: it has changed since this detector was created")
    return backend


def _is_module(model: Any) -> bool:
    return hasattr(model, "network") and hasattr(model, "metadata")


def _make_absolute(model: Any) -> Any:
    """Another process may have another working directory. A bundled model's name stays a name."""
    is_path = isinstance(model, str | os.PathLike) and resolve_model_path(model) == Path(model)
    return Path(model).absolute() if is_path else model


def _format_device(device: Any) -> str:
    if isinstance(device, numbers.Integral) and not isinstance(device, bool):
        return f"cuda:{device}"
    if device is None or isinstance(device, str) or (type(device).__module__ == "torch" and hasattr(device, "index")):
        return str(device or "cpu")
    raise TypeError(f"device must be a string, a GPU index or a torch.device, got {type(device).__name__}")


def _check_is_sequence(images: Any) -> None:
    is_array = isinstance(images, np.ndarray) and (images.ndim == 2 or (images.ndim == 3 and images.shape[2] <= 4))
    is_tensor = hasattr(images, "is_cuda") and images.ndim < 4
    is_file = isinstance(images, str | os.PathLike | bytes | bytearray | memoryview) or hasattr(images, "readinto")
    if is_array or is_tensor or is_file or isinstance(images, Image.Image):
        raise TypeError("expected a sequence of images; for one image, call the detector")


def _copy_buffer(image: Any) -> ImageSource | Frame:
    """A generator may refill or close what it yielded while a thread is still reading it."""
    if isinstance(image, Image.Image) or hasattr(image, "read"):
        return read_frame(image)
    if isinstance(image, bytearray | memoryview):
        return bytes(image)
    if hasattr(image, "is_cuda"):
        return image.clone()
    return image.copy() if isinstance(image, np.ndarray) else image
