import numpy as np
import pytest
import torch
from support import PAPER, PORTRAIT, RecordingBackend, assert_boxes_match, make_test_image

from unitbox import Detector
from unitbox.detection import batching
from unitbox.detection.backends.pytorch import TorchBackend
from unitbox.detection.decoding import decode_ellipses
from unitbox.detection.prediction import DensePrediction
from unitbox.metadata import BUNDLED_CHECKPOINT
from unitbox.networks import Vgg16


class SamplingBackend:
    """Its maps are samples of the input, so a map's cell shows which pixel it came from."""

    metadata = RecordingBackend().metadata

    def __init__(self, batch_size, distance_stride):
        self.batch_size, self.distance_stride, self.shapes = batch_size, distance_stride, []

    def run(self, pixels):
        self.shapes.append(pixels.shape[:3])
        planes, step = pixels.transpose(0, 3, 1, 2), self.distance_stride
        distances = planes[:, [2] * 4, ::step, ::step]
        return {"scores": planes[:, :1, ::8, ::8], "focus": planes[:, 1:2, ::8, ::8], "distances_tblr": distances}


@pytest.mark.parametrize("batch_size", [1, 8])
@pytest.mark.parametrize("distance_stride", [8, 16])
def test_predict_joins_tiles_and_batches_into_each_images_own_maps(monkeypatch, batch_size, distance_stride):
    monkeypatch.setattr(batching, "_TILE_PIXELS", 120_000)
    rng, backend = np.random.default_rng(0), SamplingBackend(batch_size, distance_stride)
    images = [rng.integers(256, size=(*shape, 3), dtype=np.uint8) for shape in rng.integers(1, 1100, (12, 2))]
    for image, prediction in zip(images, batching.predict(backend, images), strict=True):
        assert np.array_equal(prediction.scores, image[::8, ::8, 0])
        assert np.array_equal(prediction.focus, image[::8, ::8, 1])
        assert np.array_equal(prediction.distances_tblr[0], image[::distance_stride, ::distance_stride, 2])
    assert len(backend.shapes) > len(images)
    assert all(count.bit_count() == 1 for count, _, _ in backend.shapes)


def test_predict_gives_faces_on_tile_seams_the_boxes_of_the_whole_level(monkeypatch):
    # One level, or the others would compensate. INT8 would round the small differences up.
    backend = RecordingBackend(BUNDLED_CHECKPOINT, max_face_size=None, max_scale=None, min_scale=1)
    pixels, expected = make_test_image(1280, 640, [(70, left, 255) for left in range(0, 1130, 142)])
    whole = Detector(backend)(pixels)
    monkeypatch.setattr(batching, "_TILE_PIXELS", 200_000)
    tiled = Detector(backend)(pixels)
    assert (len(backend.shapes), len(whole)) == (1 + 8, len(expected))
    assert_boxes_match(tiled.xyxy, whole.xyxy, 0.95)


def test_vgg16_decodes_from_coarse_distances_as_from_upsampled_ones():
    torch.manual_seed(0)
    network, pixels = Vgg16().eval(), PORTRAIT[40:200, 150:294].copy()
    for head in (network.confidence, network.distances):
        torch.nn.init.normal_(head.weight, std=0.02)
    torch.nn.init.zeros_(network.confidence.bias)
    with torch.no_grad():
        outputs = network(torch.from_numpy(pixels).permute(2, 0, 1)[None].float())
    upsampled = DensePrediction(outputs["logits"][0, 0].sigmoid().numpy(), outputs["distances_tblr"][0].numpy(), 1)
    (coarse,) = batching.predict(TorchBackend(network, PAPER, torch.device("cpu")), [pixels])
    assert coarse.distances_tblr.shape == (4, 10, 9) and (upsampled.distances_tblr == 0).any()
    rows, columns = np.indices(pixels.shape[:2]).reshape(2, -1)
    assert coarse.decode_boxes(rows, columns) == pytest.approx(upsampled.decode_boxes(rows, columns), abs=0.02)
    assert decode_ellipses(coarse, 0.1) == pytest.approx(decode_ellipses(upsampled, 0.1), abs=0.02)
