"""Appearance descriptors of faces, and a distance between them that is tolerant of box jitter."""

import cv2
import numpy as np

from unitbox import boxes
from unitbox.media.frames import Frame

SAMPLE_SIDE, TEMPLATE_SIDE = 24, 16
TEMPLATE_LENGTH = TEMPLATE_SIDE**2
DESCRIPTOR_LENGTH = TEMPLATE_LENGTH + 3
# Offsets of the box's edges, as fractions of its sides: with the hairline, without the often occluded chin.
TEMPLATE_MARGINS = np.array([-0.1, -0.15, 0.1, -0.25], np.float32)
SMOOTHING_SIGMA, MAX_REALIGNMENT = 0.7, 2.0  # In template pixels.
DARK_LEVEL = 16  # Added before the logarithm, so that noise in a dark face is no change of colour.

_coordinates = np.linspace(-1, 1, TEMPLATE_SIDE, dtype=np.float32)
_offsets = (_coordinates[:, None] - np.linspace(-1, 1, SAMPLE_SIDE, dtype=np.float32)) * (TEMPLATE_SIDE - 1) / 2
_weights = np.exp(-0.5 * (_offsets / SMOOTHING_SIGMA) ** 2)
# Linear operators along one axis: Gaussian downsampling, and the finite difference.
_DOWNSAMPLING = _weights / _weights.sum(axis=1, keepdims=True)
_DERIVATIVE = np.gradient(np.eye(TEMPLATE_SIDE, dtype=np.float32), axis=0)
_AFFINE_BASIS = np.stack(
    [np.ones(TEMPLATE_LENGTH), *np.reshape(np.meshgrid(_coordinates, _coordinates), (2, -1))]
).astype(np.float32)
_RIDGE = 1e-4 * np.eye(6, dtype=np.float32)


def compare_appearance(
    frame: Frame, xyxy: np.ndarray, references: np.ndarray, tolerances: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the descriptor of each box in `frame`, and its distance (n,) from the paired row of `references`.

    A distance over its entry in `tolerances` is measured again after alignment, because the linear model of the warp
    covers only about one template pixel.
    """
    regions = xyxy + np.tile(boxes.get_box_sizes(xyxy), 2) * TEMPLATE_MARGINS
    descriptors = _extract_descriptors(frame, regions)
    distances, warps = compute_tangent_distances(references, descriptors)
    if len(indices := np.flatnonzero(distances > tolerances)):
        shifts, growths = warps[indices][:, [0, 3]], warps[indices][:, [1, 5]]
        offsets = np.hstack([shifts - growths, shifts + growths]).clip(-MAX_REALIGNMENT, MAX_REALIGNMENT)
        aligned = regions[indices] + offsets * np.tile(boxes.get_box_sizes(regions[indices]), 2) / TEMPLATE_SIDE
        refined, _ = compute_tangent_distances(references[indices], _extract_descriptors(frame, aligned))
        distances[indices] = distances[indices].clip(max=refined)
    return descriptors, distances


def _extract_descriptors(frame: Frame, xyxy: np.ndarray) -> np.ndarray:
    """Return one row for each region of `frame`: a normalised greyscale template, then the log of the mean colour."""
    steps = boxes.get_box_sizes(xyxy) / SAMPLE_SIDE
    # Each box is sampled from the pyramid level at which a step is under 2 pixels, to avoid aliasing.
    levels = np.log2(np.maximum(steps.max(axis=1) * frame.pixels.shape[1] / frame.width, 1)).astype(int)
    pyramid = [frame.pixels]
    for _ in range(levels.max()):
        height, width = pyramid[-1].shape[:2]
        pyramid.append(cv2.resize(pyramid[-1], (max(1, width // 2), max(1, height // 2))))
    scales = np.array([level.shape[1::-1] for level in pyramid])[levels] / (frame.width, frame.height)
    transforms = np.zeros((len(xyxy), 2, 3))
    transforms[:, [0, 1], [0, 1]] = steps * scales
    transforms[:, :, 2] = (xyxy[:, :2] + steps / 2) * scales - 0.5
    samples = np.empty((len(xyxy), SAMPLE_SIDE, SAMPLE_SIDE, 3), np.uint8)
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    for level, transform, sample in zip(levels.tolist(), transforms, samples, strict=True):
        cv2.warpAffine(pyramid[level], transform, sample.shape[:2], sample, flags, cv2.BORDER_REPLICATE)
    rows = samples.reshape(len(xyxy), -1, 3)
    grey = cv2.cvtColor(rows, cv2.COLOR_RGB2GRAY).reshape(samples.shape[:3]).astype(np.float32)
    templates = normalise_templates(_DOWNSAMPLING @ grey @ _DOWNSAMPLING.T)
    colours = cv2.reduce(rows, 1, cv2.REDUCE_AVG, dtype=cv2.CV_32F)[:, 0]
    return np.hstack([templates, np.log(colours + DARK_LEVEL)])


def normalise_templates(images: np.ndarray) -> np.ndarray:
    """Flatten `images` (n, `TEMPLATE_SIDE`, `TEMPLATE_SIDE`) to rows of zero mean and, unless flat, unit norm."""
    templates = images.reshape(-1, TEMPLATE_LENGTH)
    templates = templates - templates.mean(axis=1, keepdims=True)
    return templates / np.sqrt(np.vecdot(templates, templates) + TEMPLATE_LENGTH)[:, None]


def compute_tangent_distances(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distance (n,) between paired descriptors, without the part that a small affine warp explains.

    Also return that warp (n, 6), in template pixels: the coefficients of 1, x and y along x, then along y.
    """
    differences = first - second
    means = (first + second)[:, :TEMPLATE_LENGTH].reshape(-1, TEMPLATE_SIDE, TEMPLATE_SIDE) / 2
    gradients = np.stack([means @ _DERIVATIVE.T, _DERIVATIVE @ means], axis=1).reshape(-1, 2, 1, TEMPLATE_LENGTH)
    tangents = (gradients * _AFFINE_BASIS).reshape(-1, 6, TEMPLATE_LENGTH)
    projections = tangents @ differences[:, :TEMPLATE_LENGTH, None]
    warps = np.linalg.solve(tangents @ tangents.mT + _RIDGE, projections)
    residuals = np.vecdot(differences, differences) - (warps * projections).sum(axis=(1, 2))
    return np.sqrt(np.maximum(residuals, 0)), warps[..., 0]
