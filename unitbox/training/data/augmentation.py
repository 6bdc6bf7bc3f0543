"""Augmentations that depend on the face boxes: blur, occlusion and background masking."""

import cv2
import numpy as np

from unitbox import boxes

_MIN_OCCLUDED_FACE_SIZE = 20
_OCCLUDER_SIDE_RATIOS = (0.5, 1.1)  # Relative to the face's sides.
_SIGMA_RATIOS, _MAX_SIGMA, _MIN_FACE_SIGMAS = (0.02, 0.08), 7.0, 9
_BACKGROUND_REFERENCE_SIZES, _MOTION_BLUR_PROB = (15, 150), 0.25
_UNMASKED_FACE_COUNT, _UNMASKED_WINDOW_RATIOS = 6, (1.5, 3.5)


def apply_random_blur(pixels: np.ndarray, xyxy: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Apply Gaussian or motion blur to `pixels` in place. Return a mask of the faces that become unrecognisable."""
    sizes = boxes.get_max_sides(xyxy)
    # Background is blurred as much as faces are, or the network learns that blur means a face.
    reference_size = sizes.max() if len(sizes) else np.exp(rng.uniform(*np.log(_BACKGROUND_REFERENCE_SIZES)))
    sigma = min(_MAX_SIGMA, float(reference_size) * rng.uniform(*_SIGMA_RATIOS))
    if rng.random() < _MOTION_BLUR_PROB:
        radius, angle = round(2 * sigma) + 1, rng.uniform(0, np.pi)
        end = np.rint(radius * np.array([np.cos(angle), np.sin(angle)])).astype(int)
        kernel = np.zeros((2 * radius + 1,) * 2, np.float32)
        cv2.line(kernel, (radius - end).tolist(), (radius + end).tolist(), 1)
        pixels[:] = cv2.filter2D(pixels, -1, kernel / kernel.sum())
    else:
        pixels[:] = cv2.GaussianBlur(pixels, (0, 0), sigma + 1e-3)
    return sizes < _MIN_FACE_SIGMAS * sigma


def apply_random_occlusion(pixels: np.ndarray, xyxy: np.ndarray, probability: float, rng: np.random.Generator) -> None:
    """With `probability`, paste an ellipse of background over the edge of each larger face, in place."""
    size, centres, all_sides = np.array(pixels.shape[1::-1]), boxes.get_box_centres(xyxy), boxes.get_box_sizes(xyxy)
    is_selected = (boxes.get_max_sides(xyxy) >= _MIN_OCCLUDED_FACE_SIZE) & (rng.random(len(xyxy)) < probability)
    for face in np.flatnonzero(is_selected):
        angle, sides = rng.uniform(0, 2 * np.pi), all_sides[face]
        centre = centres[face] + sides / 2 * (np.cos(angle), np.sin(angle))
        extent = np.clip(sides * rng.uniform(*_OCCLUDER_SIDE_RATIOS, 2), 1, size).astype(int)
        target = np.clip(centre - extent / 2, 0, size - extent).astype(int)
        source = rng.integers(size - extent + 1)
        # Occluding a face's centre, or copying one, would make the labels wrong.
        if not any(
            ((corner <= centres) & (centres <= corner + extent)).all(axis=1).any() for corner in (target, source)
        ):
            width, height = extent.tolist()
            mask = np.zeros((height, width), np.uint8)
            cv2.ellipse(mask, ((width / 2, height / 2), (width, height), 0), 1, -1)
            patch, window = (pixels[top : top + height, left : left + width] for left, top in (source, target))
            np.copyto(window, patch.copy(), where=mask[..., None] > 0)


def mask_background(pixels: np.ndarray, xyxy: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Fill all but a few heads with one colour, in place, so that small faces are learnt without their context.

    Return the visible fraction of each box.
    """
    selected = xyxy[rng.permutation(len(xyxy))[:_UNMASKED_FACE_COUNT]]
    sides = boxes.get_max_sides(selected)[:, None] * rng.uniform(*_UNMASKED_WINDOW_RATIOS, (len(selected), 2))
    visible_mask = np.zeros(pixels.shape[:2], np.uint8)
    for left, top, right, bottom in boxes.cxcywh_to_xyxy(boxes.get_box_centres(selected), sides).clip(0).astype(int):
        visible_mask[top : bottom + 1, left : right + 1] = 1
    pixels[visible_mask == 0] = np.clip(rng.uniform(0, 255) + rng.normal(0, 25, 3), 0, 255)
    corners = boxes.round_outwards(xyxy)
    # A box clipped at a tile's edge may have zero width.
    windows = (visible_mask[top:bottom, left:right] for left, top, right, bottom in corners)
    return np.array([window.sum() / max(1, window.size) for window in windows])
