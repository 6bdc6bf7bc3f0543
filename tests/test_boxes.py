import numpy as np
import pytest

from unitbox import UnitBoxError, boxes


def make_clusters(rng, count):
    """Return `count` separate boxes, and five jittered copies of each with their scores."""
    centres = np.column_stack(np.divmod(np.arange(count), 40)) * 40.0 + 20
    originals = boxes.cxcywh_to_xyxy(centres, np.full_like(centres, 30))
    copies = originals.repeat(5, axis=0) + rng.uniform(-2, 2, (5 * count, 4))
    return originals, copies.astype(np.float32), rng.uniform(0.6, 0.8, 5 * count).astype(np.float32)


@pytest.mark.parametrize("count", [1, 30, 1500])
def test_nms_with_averaging_keeps_the_best_of_each_cluster_and_refines_its_box(count):
    originals, xyxy, scores = make_clusters(np.random.default_rng(count), count)
    indices, averaged = boxes.nms_with_averaging(xyxy, scores, 0.5)
    assert sorted(indices) == (scores.reshape(-1, 5).argmax(axis=1) + 5 * np.arange(count)).tolist()
    assert (np.diff(scores[indices]) <= 0).all()
    expected = originals[indices // 5]
    assert abs(averaged - expected).mean() < 0.7 * abs(xyxy[indices] - expected).mean()


def test_nms_with_averaging_drops_empty_boxes():
    indices, averaged = boxes.nms_with_averaging(np.float32([[5, 5, 5, 9], [9, 9, 3, 3]]), np.float32([1, 1]), 0)
    assert (indices.shape, averaged.shape) == ((0,), (0, 4))


def test_nms_refuses_more_faces_than_the_limit():
    _, xyxy, scores = make_clusters(np.random.default_rng(0), boxes.MAX_FACES + 1)
    with pytest.raises(UnitBoxError, match="limit of 50000"):
        boxes.nms(xyxy[::5], scores[::5])
