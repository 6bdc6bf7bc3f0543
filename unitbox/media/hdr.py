"""Tone mapping between PQ (SMPTE ST 2084) and sRGB. HLG needs none, because it is designed to be viewable as SDR."""

import cv2
import numpy as np

PQ_TRANSFER, BT709_PRIMARIES = 16, 1  # Code points of ITU-T H.273.
_M1, _M2, _C1, _C2, _C3 = 2610 / 16384, 2523 / 32, 3424 / 4096, 2413 / 128, 2392 / 128
_REFERENCE_WHITE = 203 / 10_000  # ITU-R BT.2408, as a fraction of PQ's peak luminance.
_KNEE = 0.75  # Linear light above this is compressed, so that highlights approach 1 without clipping.
_MAX_COMPRESSED = 0.96  # Limits a painted white to about 7 times the reference white.
# Linear RGB to BT.709, by the code point of the primaries: BT.2020 and Display P3.
_TO_BT709 = {
    9: np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]),
    12: np.array([[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]]),
}


def convert_pq_to_srgb(signal: np.ndarray, primaries: int) -> np.ndarray:
    """Convert the float32 PQ `signal` (height, width, 3) in [0, 1] to sRGB in [0, 1]."""
    power = signal ** (1 / _M2)
    light = (np.maximum(power - _C1, 0) / (_C2 - _C3 * power)) ** (1 / _M1) / _REFERENCE_WHITE
    light = cv2.transform(light, _TO_BT709.get(primaries, np.eye(3))).clip(0)
    excess = np.maximum(light - _KNEE, 0) / (1 - _KNEE)
    light = np.minimum(light, _KNEE) + (1 - _KNEE) * excess / (1 + excess)
    return np.where(light < 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


def convert_srgb_to_pq(srgb: np.ndarray, primaries: int) -> np.ndarray:
    """The inverse of `convert_pq_to_srgb`."""
    light = np.where(srgb < 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4)
    compressed = ((light - _KNEE) / (1 - _KNEE)).clip(0, _MAX_COMPRESSED)
    light = np.minimum(light, _KNEE) + (1 - _KNEE) * compressed / (1 - compressed)
    light = cv2.transform(light, np.linalg.inv(_TO_BT709.get(primaries, np.eye(3)))).clip(0)
    power = (light * _REFERENCE_WHITE) ** _M1
    return ((_C1 + _C2 * power) / (1 + _C3 * power)) ** _M2
