"""Image pyramid geometry and score weights, shared by the detection loop, the dense pyramid and the standalone file.

Arguments of type `Any` may be tensors, which export traces: do not branch on their values.
"""

import math
import numbers
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

SCALE_FACTOR = 2  # Between one level and the next finer one.
MAX_FOCUS_FACE_SIZE = 80  # The largest face that a focus map proposes for the next level, in level pixels.
_CONFIDENT_SCORE = 0.7  # Without a focus map, the peaks under this score are proposed instead.
EDGE_TOLERANCE = 0.08  # Of a box's size. A box this near an inner edge of a region may be a truncated face.
MAX_FINER_LEVELS = 8  # Enough for the whole range of `min_scale` and `max_scale`.
_COARSE_SCALE_FACTOR = 2.5
_FULL_WEIGHT_SIZE, _WEIGHT_EXPONENT = 24.0, 0.5


@dataclass(frozen=True)
class PyramidConfig:
    """The pyramid that suits one model. The defaults are the paper's: one level, at the image's own size.

    Face sizes are the longer side of a box, in level pixels. Stored models rely on these defaults.
    """

    max_pixels: int = 0  # The first level is downscaled towards this pixel count,
    min_scale: float = 1.0  # but not below this scale.
    max_scale: float | None = None  # Finer levels run on proposed regions, up to this scale. None: no finer levels.
    min_face_size: float = 20  # The smallest face that one level detects reliably.
    max_face_size: int | None = None  # Coarser levels are added until a face that fills the image is this small.
    proposal_threshold: float = 0.2  # The focus score from which a cell is proposed for the next level.
    region_margin: float = 12  # The context around a proposed face, in pixels of the proposing level.

    def __post_init__(self) -> None:
        ranges = {
            "max_pixels": (0, 1e12),
            "min_scale": (0.01, 1),
            "max_scale": (0.01, 4),
            "min_face_size": (1, 1000),
            "max_face_size": (16, 10**5),
            "proposal_threshold": (0, 1),
            "region_margin": (4, 1000),
        }
        for name, (low, high) in ranges.items():
            value = getattr(self, name)
            if value is None and name in ("max_scale", "max_face_size"):
                continue
            if not low <= value <= high:
                raise ValueError(f"pyramid: {name} must be in [{low}, {high:g}], got {value!r}")


class PyramidLevel(NamedTuple):
    """The image resized to `width` by `height`. It reports boxes whose size is from `min_size` to `max_size`."""

    width: int
    height: int
    min_size: float = 0.0
    max_size: float = math.inf


def compute_scales(
    config: PyramidConfig, width: int, height: int, max_size: int | None = None, min_face: float | None = None
) -> list[float]:
    """Return the scale of the first level, then those of the finer levels."""
    longer_side, max_scale = max(width, height), config.max_scale or 1.0
    size_limit = max_size / longer_side if max_size and max_size < longer_side else math.inf
    first_scale = compute_first_scale(config, width * height, size_limit)
    if min_face is None and size_limit == math.inf:
        return [first_scale * SCALE_FACTOR**step for step in range(count_finer_levels(config, first_scale) + 1)]
    finest_scale = min(max_scale, size_limit, config.min_face_size / min_face if min_face else math.inf)
    if config.max_scale is None:
        return [finest_scale]
    step_count = 1 if min_face else max(1, round(math.log(finest_scale / first_scale, SCALE_FACTOR)))
    return [finest_scale / SCALE_FACTOR**step for step in range(step_count, -1, -1)]


def compute_first_scale(config: PyramidConfig, pixel_count: Any, size_limit: float = 1.0) -> Any:
    return _clip((config.max_pixels / pixel_count) ** 0.5, config.min_scale * min(1.0, size_limit), 1.0)


def count_finer_levels(config: PyramidConfig, first_scale: Any) -> Any:
    max_scale = (config.max_scale or 0.0) * (1 + 1e-6)
    return sum(first_scale <= max_scale / SCALE_FACTOR**step for step in range(1, MAX_FINER_LEVELS + 1))


def create_levels(
    config: PyramidConfig, width: int, height: int, scales: list[float]
) -> tuple[list[PyramidLevel], list[PyramidLevel]]:
    """Return the levels that cover the whole image, from the first to the coarsest, and the finer levels."""
    whole_levels = []
    for level, is_coarsest in iterate_whole_levels(config, width, height, scales[0]):
        whole_levels.append(level._replace(max_size=math.inf) if is_coarsest else level)
        if is_coarsest:
            break
    return whole_levels, create_finer_levels(config, whole_levels[0], len(scales) - 1)


def iterate_whole_levels(
    config: PyramidConfig, width: Any, height: Any, first_scale: Any
) -> Iterator[tuple[PyramidLevel, Any]]:
    """Yield the first level and ever coarser ones, each with whether a face that fills it is within its `max_size`."""
    face_size, min_size = config.max_face_size or math.inf, 0.0
    width, height = (_round(_clip(side * first_scale, 1.0, math.inf)) for side in (width, height))
    while True:
        shorter_side = _clip(width, 1, height)
        yield PyramidLevel(width, height, min_size, face_size * 1.1), shorter_side <= face_size * 1.1
        # Downscaled further, a whole dog or dish would look like a head.
        factor = _clip(face_size * 0.6 / shorter_side, 1 / _COARSE_SCALE_FACTOR, 1.0)
        width, height = _round(width * factor), _round(height * factor)
        min_size = face_size * factor * 0.6


def create_finer_levels(config: PyramidConfig, first: PyramidLevel, count: int) -> list[PyramidLevel]:
    """Each is exactly `SCALE_FACTOR` times the one before, so that cells map to whole pixels."""
    face_size = config.max_face_size or math.inf
    return [
        PyramidLevel(first.width * SCALE_FACTOR**step, first.height * SCALE_FACTOR**step, max_size=face_size)
        for step in range(1, count + 1)
    ]


def compute_score_weights(sizes: Any, level: PyramidLevel, config: PyramidConfig) -> Any:
    """Return the score multiplier for boxes of `sizes` (an array or a tensor) in `level`.

    It is 0 outside the level's size range, and below 1 for small boxes, so that a finer level's box outranks them.
    """
    is_valid = (sizes >= level.min_size) & (sizes <= level.max_size)
    if config.max_scale is None:
        return is_valid
    return (sizes / _FULL_WEIGHT_SIZE).clip(0, 1) ** _WEIGHT_EXPONENT * is_valid


def needs_finer_level(sizes: Any, weighted_scores: Any | None) -> Any:
    """Return which proposals the next level refines. `weighted_scores` is None for a focus map's proposals."""
    is_small = sizes <= MAX_FOCUS_FACE_SIZE
    return is_small if weighted_scores is None else is_small & (weighted_scores < _CONFIDENT_SCORE)


def compute_margins(sizes: Any, config: PyramidConfig) -> Any:
    """Return how far a region extends beyond a focus cell whose predicted box has one of `sizes`, in level pixels."""
    return sizes * 0.6 + config.region_margin


def _clip(value: Any, low: float, high: Any) -> Any:
    return min(max(value, low), high) if isinstance(value, numbers.Real) else value.clip(min=low).clip(max=high)


def _round(value: Any) -> Any:
    return round(value) if isinstance(value, numbers.Real) else value.round()
