"""Horizontal flips and photometric transforms. Only this module imports albumentations."""

import os

import cv2
import numpy as np

from unitbox.training.data.samples import Sample

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Otherwise its import checks for updates over the network.

import albumentations as A

_TRANSFORMS = [
    (0.5, A.RandomBrightnessContrast(brightness_limit=0.12, contrast_limit=(-0.45, 0.3), p=1)),
    (0.25, A.RandomGamma(gamma_limit=(60, 170), p=1)),
    (0.25, A.RGBShift(r_shift_limit=20, g_shift_limit=12, b_shift_limit=20, p=1)),
    (0.06, A.HueSaturationValue(hue_shift_limit=12, sat_shift_limit=40, val_shift_limit=0, p=1)),
    (0.05, A.RandomBrightnessContrast(brightness_limit=0, contrast_limit=(-0.88, -0.5), p=1)),
    # The fraction of greyscale negatives; with less, the network would associate greyscale with background.
    (0.18, A.ToGray(p=1)),
    (0.06, A.GaussianBlur(sigma_limit=(0.5, 1.2), p=1)),
    (0.03, A.ImageCompression(quality_range=(25, 70), p=1)),
]
_PROBABILITIES = np.array([probability for probability, _ in _TRANSFORMS])


def apply_flip_and_photometric(sample: Sample, rng: np.random.Generator) -> Sample:
    pixels, labels = sample
    if rng.random() < 0.5:
        pixels, labels = cv2.flip(pixels, 1), labels.transform([[-1, 0, pixels.shape[1]], [0, 1, 0]])
    for index in np.flatnonzero(rng.random(len(_PROBABILITIES)) < _PROBABILITIES):
        transform = _TRANSFORMS[index][1]
        transform.set_random_seed(int(rng.integers(2**31)))
        pixels = transform(image=pixels)["image"]
    return Sample(pixels, labels)
