"""PyTorch on a GPU: batches through pinned memory, with the whole pyramid on the device."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unitbox import boxes
from unitbox.detection.backends.pytorch import TorchBackend
from unitbox.detection.batching import compute_bucket_count, compute_bucket_shape, group_by_shape
from unitbox.detection.multiscale import Detection, DetectionConfig, detect_multiscale
from unitbox.faces import Faces
from unitbox.media.frames import Frame
from unitbox.networks.devices import autocast, has_bfloat16
from unitbox.nn.pyramid import run_dense_pyramid
from unitbox.pyramid import compute_scales

_BATCH_PIXELS = 20_000_000
# cuDNN caches its plans per thread, so one long-lived thread launches every kernel.
_launcher = ThreadPoolExecutor(1, "unitbox-cuda")


class CudaBackend(TorchBackend):
    batch_size = 64

    def run(self, pixels: np.ndarray) -> dict[str, np.ndarray]:
        batch = self._allocate(pixels.shape, torch.uint8)
        batch.numpy()[:] = pixels
        outputs = _launcher.submit(self._forward, batch).result()
        return {name: self._allocate(x.shape, x.dtype).copy_(x).numpy() for name, x in outputs.items()}

    def detect(self, frames: Sequence[Frame], config: DetectionConfig) -> list[Detection]:
        """Run the dense pyramid. Ellipse fitting, and the tiling of very large frames, need the host's loop."""
        shapes = {index: compute_bucket_shape(frame.pixels) for index, frame in enumerate(frames)}
        if config.decoder != "nms" or any(height * width > _BATCH_PIXELS for height, width in shapes.values()):
            return detect_multiscale(self, frames, config)
        # A JPEG may have been decoded at a fraction of its size, which is part of the key.
        keys = {
            index: (*shape, round(frames[index].width / frames[index].pixels.shape[1]))
            for index, shape in shapes.items()
        }
        detections: dict[int, Detection] = {}
        for indices, key in group_by_shape(keys, _BATCH_PIXELS):
            detections.update(
                zip(indices, self._detect_group([frames[index] for index in indices], key, config), strict=True)
            )
        return [detections[index] for index in range(len(frames))]

    def _detect_group(self, frames: list[Frame], key: tuple[int, ...], config: DetectionConfig) -> list[Detection]:
        height, width, reduction = key
        batch = self._allocate((compute_bucket_count(len(frames)), height, width, 3), torch.uint8)
        padded = batch.numpy()
        for target, frame in zip(padded, frames, strict=False):
            rows, columns = frame.pixels.shape[:2]
            target[:rows, :columns] = frame.pixels
            target[rows:] = target[:rows, columns:] = 0
        padded[len(frames) :] = 0
        scales = compute_scales(config.pyramid, width * reduction, height * reduction, config.max_size, config.min_face)
        scales = [scale * reduction for scale in scales]
        xyxy, scores, image_indices, maps = _launcher.submit(
            self._run_pyramid, batch, config.threshold, scales
        ).result()
        detections = []
        for index, frame in enumerate(frames):
            rows, columns = frame.pixels.shape[:2]
            is_own = image_indices == index
            own_xyxy = boxes.clip(xyxy[is_own] * np.float32(frame.width / columns), frame.width, frame.height)
            own_maps = [x[index, : -(-x.shape[1] * rows // height), : -(-x.shape[2] * columns // width)] for x in maps]
            faces = Faces(own_xyxy, scores[is_own], frame.width, frame.height)
            is_inside = boxes.is_valid_box(own_xyxy)  # A box may lie wholly in the padding.
            detections.append(Detection(faces[is_inside], own_maps))
        return detections

    def _run_pyramid(self, batch: Tensor, threshold: float, scales: list[float]) -> tuple[Any, ...]:
        with torch.inference_mode(), autocast(self._device, self._mixed):
            images = batch.to(self._device, non_blocking=True).permute(0, 3, 1, 2)
            images = images.to(torch.bfloat16 if self._mixed and has_bfloat16(self._device) else torch.float32)
            *tensors, maps = run_dense_pyramid(self._network, self.metadata, images, threshold, scales)
        return *(x.cpu().numpy() for x in tensors), [x.cpu().numpy() for x in maps]  # type: ignore[union-attr]

    def _allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(tuple(shape), dtype=dtype, pin_memory=self._device.type == "cuda")
