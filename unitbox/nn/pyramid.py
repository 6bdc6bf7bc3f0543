"""Detection with a dense image pyramid, entirely on the network's device.

On a GPU, cropping regions costs more than it saves, so a proposed level runs whole and the proposals mask its scores.
The standalone ONNX file is traced from the same `decode_level` and `average_boxes`.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import batched_nms

from unitbox import boxes
from unitbox.errors import UnitBoxError
from unitbox.media.resizing import PADDING_MULTIPLE
from unitbox.metadata import ModelMetadata
from unitbox.networks import Network
from unitbox.pyramid import (
    PyramidConfig,
    PyramidLevel,
    compute_scales,
    compute_score_weights,
    create_levels,
    needs_finer_level,
)

MIN_SCORE = 1e-6  # Masked cells score 0, and must not pass a threshold of 0.
_FOCUS_KERNEL = 7  # Cells, about the side of a region in the detection loop.
_MAX_IOU_PAIRS = 2**25


class DenseDetections(NamedTuple):
    """A batch's `xyxy` (m, 4), `scores` (m,) and `image_indices` (m,), by descending score.

    `confidence_maps` (n, h, w) are those of the levels from the first to the coarsest.
    """

    xyxy: Tensor
    scores: Tensor
    image_indices: Tensor
    confidence_maps: list[Tensor]


def detect_dense(
    network: Network, metadata: ModelMetadata, images: Tensor, threshold: float
) -> list[tuple[Tensor, Tensor]]:
    """Return the xyxy boxes and the scores of each of `images`, float (n, 3, h, w) in 0..255."""
    scales = compute_scales(metadata.pyramid, images.shape[3], images.shape[2])
    xyxy, scores, image_indices, _ = run_dense_pyramid(network, metadata, images, threshold, scales)
    return [(xyxy[image_indices == index], scores[image_indices == index]) for index in range(len(images))]


def run_dense_pyramid(
    network: Network, metadata: ModelMetadata, images: Tensor, threshold: float, scales: list[float]
) -> DenseDetections:
    """Resize, run, decode and suppress `images` (n, 3, h, w) at `scales` and at the coarser ones that they need."""
    height, width = images.shape[2:]
    whole_levels, finer_levels = create_levels(metadata.pyramid, width, height, scales)
    all_xyxy, all_scores = [], []
    confidence_maps: list[Tensor] = []
    is_proposed = None
    for level in [*whole_levels[::-1], *finer_levels]:
        if is_proposed is not None and not is_proposed.any():
            break
        outputs = network(_resize_and_pad(images, level))
        rows, columns = -(-level.height // network.stride), -(-level.width // network.stride)
        outputs = {name: values[..., :rows, :columns] for name, values in outputs.items()}
        scores = outputs["logits"].sigmoid()
        focus = outputs["focus_logits"].sigmoid() if "focus_logits" in outputs else None
        if is_proposed is None:
            confidence_maps.insert(0, scores[:, 0])
        else:
            mask = F.max_pool2d(is_proposed.float(), _FOCUS_KERNEL, 1, _FOCUS_KERNEL // 2)
            mask = F.interpolate(mask, (rows, columns))
            scores, focus = scores * mask, None if focus is None else focus * mask
        scale_xy = width / level.width, height / level.height
        xyxy, weighted_scores, sizes = decode_level(
            scores, outputs["distances_tblr"], network.stride, level, metadata.pyramid, scale_xy
        )
        if level not in whole_levels[1:]:  # Coarser levels propose nothing.
            is_proposed = propose_cells(scores, focus, weighted_scores, sizes, metadata.pyramid).view_as(scores)
        all_xyxy.append(xyxy)
        all_scores.append(weighted_scores)
    xyxy, scores = torch.cat(all_xyxy, 1), torch.cat(all_scores, 1)
    image_indices, cells = (scores >= max(threshold * boxes.AVERAGING_SCORE_RATIO, MIN_SCORE)).nonzero(as_tuple=True)
    xyxy, scores = xyxy[image_indices, cells], scores[image_indices, cells]
    xyxy[:, 0::2].clamp_(0, width)
    xyxy[:, 1::2].clamp_(0, height)
    return DenseDetections(*_suppress(xyxy, scores, image_indices, threshold), confidence_maps)


def _resize_and_pad(images: Tensor, level: PyramidLevel) -> Tensor:
    """Halve, then interpolate, as `media.resizing.resize` does."""
    while images.shape[3] >= 2 * level.width and images.shape[2] >= 2 * level.height:
        images = F.interpolate(images, (images.shape[2] // 2, images.shape[3] // 2), mode="bilinear")
    if images.shape[2:] != (level.height, level.width):
        images = F.interpolate(images, (level.height, level.width), mode="bilinear")
    return F.pad(images, (0, -level.width % PADDING_MULTIPLE, 0, -level.height % PADDING_MULTIPLE))


def decode_level(
    scores: Tensor, distances_tblr: Tensor, stride: int, level: PyramidLevel, config: PyramidConfig, scale_xy: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each cell's box (n, cells, 4) times `scale_xy`, its weighted score (n, cells) and its size in `level`."""
    if stride == 1:  # Adjacent pixels always see the same face.
        scores = scores * find_peaks(scores)
    top, bottom, left, right = distances_tblr.unbind(1)
    y, x = ((torch.arange(length, device=top.device) + 0.5) * stride for length in top.shape[1:])
    scale_x, scale_y = scale_xy
    edges = [(x - left) * scale_x, (y[:, None] - top) * scale_y, (x + right) * scale_x, (y[:, None] + bottom) * scale_y]
    sizes = torch.maximum(top + bottom, left + right).flatten(1)
    return torch.stack(edges, 3).flatten(1, 2), scores.flatten(1) * compute_score_weights(sizes, level, config), sizes


def propose_cells(
    scores: Tensor, focus: Tensor | None, weighted_scores: Tensor, sizes: Tensor, config: PyramidConfig
) -> Tensor:
    """Return which cells the next level refines, flattened. Without a `focus` map, these are the weak peaks."""
    is_proposed = ((scores if focus is None else focus) >= config.proposal_threshold).flatten()
    if focus is None:
        is_proposed = is_proposed & find_peaks(scores).flatten()
    return is_proposed & needs_finer_level(sizes.flatten(), weighted_scores.flatten() if focus is None else None)


def find_peaks(scores: Tensor) -> Tensor:
    """Return which cells of `scores` (n, 1, rows, columns) are the maximum of their 3×3 neighbourhood."""
    return scores >= F.max_pool2d(scores, 3, 1, 1)


def average_boxes(
    kept_xyxy: Tensor, kept_scores: Tensor, xyxy: Tensor, scores: Tensor, is_same_image: Tensor | None = None
) -> Tensor:
    """Return each of the m kept boxes averaged with its near duplicates among n boxes. `is_same_image` is (m, n)."""
    # One coordinate at a time: torchvision's `box_iou` broadcasts over an axis of 2, which ONNX Runtime does slowly.
    kept_left, kept_top, kept_right, kept_bottom = kept_xyxy[:, None].unbind(2)
    left, top, right, bottom = xyxy.unbind(1)
    widths = (kept_right.minimum(right) - kept_left.maximum(left)).relu()
    intersections = widths * (kept_bottom.minimum(bottom) - kept_top.maximum(top)).relu()
    areas = (kept_right - kept_left) * (kept_bottom - kept_top) + (right - left) * (bottom - top)
    iou = intersections / (areas - intersections)
    if is_same_image is not None:
        iou = iou * is_same_image
    weights = boxes.compute_averaging_weights(iou, kept_scores, scores).double()  # Autocast leaves float64 alone.
    return (weights @ xyxy.double() / weights.sum(1, keepdim=True)).float()


def _suppress(xyxy: Tensor, scores: Tensor, image_indices: Tensor, threshold: float) -> tuple[Tensor, Tensor, Tensor]:
    """Apply NMS with box averaging within each image, as `boxes.nms_with_averaging` does."""
    (valid,) = ((xyxy[:, 2:] - xyxy[:, :2]).amin(1) >= 1).nonzero(as_tuple=True)
    xyxy, scores, image_indices = xyxy[valid], scores[valid], image_indices[valid]
    if len(scores) > boxes.MAX_CANDIDATES:
        raise UnitBoxError(f"{len(scores)} candidate boxes exceed the limit of {boxes.MAX_CANDIDATES}; set max_size")
    kept = batched_nms(xyxy, scores, image_indices, boxes.NMS_IOU_THRESHOLD)
    kept = kept[scores[kept] >= threshold]
    averaged = [
        average_boxes(xyxy[chunk], scores[chunk], xyxy, scores, image_indices[chunk, None] == image_indices)
        for chunk in kept.split(max(1, _MAX_IOU_PAIRS // max(1, len(scores))))
    ]
    return torch.cat(averaged), scores[kept], image_indices[kept]
