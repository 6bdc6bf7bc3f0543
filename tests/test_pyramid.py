import numpy as np
import pytest

from unitbox.pyramid import PyramidConfig, compute_scales, compute_score_weights, create_levels

CONFIG = PyramidConfig(max_pixels=40_000, min_scale=0.4, max_scale=2, max_face_size=240)


def test_default_config_is_the_papers_single_level():
    config = PyramidConfig()
    (level,), finer_levels = create_levels(config, 5000, 3000, compute_scales(config, 5000, 3000))
    assert (level.width, level.height, finer_levels) == (5000, 3000, [])
    assert compute_score_weights(np.array([1.0, 4000.0]), level, config).tolist() == [1, 1]


@pytest.mark.parametrize("seed", range(30))
def test_levels_cover_every_face_size_up_to_the_whole_image(seed):
    rng = np.random.default_rng(seed)
    width, height = np.exp(rng.uniform(0, 9.5, 2)).astype(int).tolist()
    max_size = int(rng.integers(100, 3000)) if seed % 2 else None
    scales = compute_scales(CONFIG, width, height, max_size)
    assert scales[-1] <= (max_size / max(width, height) if max_size and max_size < max(width, height) else 2)
    whole_levels, _ = create_levels(CONFIG, width, height, scales)
    face_sizes = np.geomspace(1, min(width, height), 200)
    sizes = np.array([face_sizes * level.width / width for level in whole_levels])
    weights = np.array([compute_score_weights(*pair, CONFIG) for pair in zip(sizes, whole_levels, strict=True)])
    assert ((weights > 0) & (sizes <= 270)).any(axis=0).all()


@pytest.mark.parametrize("field", ["max_pixels", "min_scale", "max_scale", "max_face_size", "proposal_threshold"])
def test_config_names_a_value_out_of_range(field):
    with pytest.raises(ValueError, match=f"{field} must be in .* got -1"):
        PyramidConfig(**{field: -1})
