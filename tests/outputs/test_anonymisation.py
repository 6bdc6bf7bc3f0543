import numpy as np
import pytest
from PIL import Image
from support import FACE, PORTRAIT, measure_sharpness

import unitbox.jobs
from unitbox import Faces, UnitBoxError
from unitbox.outputs import anonymise, blur
from unitbox.outputs.anonymisation import STYLES, mask_faces


def test_anonymise_returns_the_channel_order_of_its_input(detector):
    expected = anonymise(PORTRAIT, detector)
    frame = PORTRAIT[..., ::-1].copy()
    assert np.array_equal(anonymise(frame, detector, bgr=True), expected[..., ::-1])
    assert np.array_equal(frame, PORTRAIT[..., ::-1]) and measure_sharpness(expected, FACE) < 5


@pytest.mark.parametrize("suffix", [".tif", ".gif", ".png", ".webp"])
def test_anonymise_rejects_a_file_with_several_pages(tmp_path, detector, suffix):
    pages = [Image.fromarray(PORTRAIT[:64, start : start + 64]) for start in (0, 64)]
    pages[0].save(path := tmp_path / f"x{suffix}", save_all=True, append_images=pages[1:])
    with Image.open(path) as image:
        for source in (path, path.read_bytes(), image):
            with pytest.raises(UnitBoxError, match="2 pages"):
                anonymise(source, detector)


@pytest.mark.parametrize("style", STYLES)
def test_masks_cover_hidden_boxes_and_spare_the_rest_of_kept_boxes(style):
    generator = np.random.default_rng(0)
    pixels = generator.integers(0, 256, (120, 160, 3), np.uint8)
    for _ in range(30):
        corners = generator.integers(0, (130, 90), (5, 2))
        xyxy = np.hstack([corners, corners + generator.integers(8, 30, (5, 2))])
        hidden = np.array([True, False, *(generator.random(3) < 0.5)])
        faces = Faces(np.float32(xyxy), np.ones(5), 160, 120, hidden=hidden)
        in_kept_box, in_hidden_box = in_box = np.zeros((2, 120, 160), bool)
        for (left, top, right, bottom), is_hidden in zip(xyxy, hidden, strict=True):
            in_box[int(is_hidden), top:bottom, left:right] = True
        painted, mask = mask_faces(pixels, faces, style)
        assert np.array_equal(painted, blur(pixels, faces, style=style))
        assert mask[in_hidden_box].all() and not mask[in_kept_box & ~in_hidden_box].any()
        assert np.array_equal(painted[~mask], pixels[~mask])
        assert style != "solid" or (painted[in_hidden_box] == 40).all()


def test_mask_faces_returns_its_input_if_no_face_is_hidden():
    painted, mask = mask_faces(
        PORTRAIT, Faces(np.float32([FACE]), np.ones(1), 512, 512, hidden=np.zeros(1, bool)), "blur"
    )
    assert painted is PORTRAIT and mask is None


def test_outputs_exports_the_job_interface():
    from unitbox.outputs import Result, detect_files

    assert (Result, detect_files) == (unitbox.jobs.Result, unitbox.jobs.detect_files)
