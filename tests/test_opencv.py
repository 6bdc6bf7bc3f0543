import cv2
import numpy as np
import onnx.parser
import pytest
from support import (
    PORTRAIT,
    assert_boxes_match,
    make_test_image,
)

from unitbox import Detector, boxes
from unitbox.opencv import FaceDetectorYN
from unitbox.outputs import align

BGR = np.ascontiguousarray(PORTRAIT[..., ::-1])


def test_it_has_every_method_of_opencvs():
    assert {name for name in dir(cv2.FaceDetectorYN) if not name.startswith("_")} <= set(dir(FaceDetectorYN))


@pytest.mark.parametrize(
    "create",
    [
        lambda: FaceDetectorYN.create("face_detection_yunet_2023mar.onnx", "", (320, 320), 0.9, 0.3, 5000),
        lambda: FaceDetectorYN.create(
            model="face_detection_yunet_2023mar.onnx", config="", input_size=[320, 320], backend_id=3, target_id=0
        ),
        lambda: FaceDetectorYN.create("onnx", np.zeros(9, np.uint8), np.zeros(0, np.uint8), (320, 320), 0.9),
        lambda: FaceDetectorYN.create("onnx", b"model", b"", (320, 320)),
    ],
)
@pytest.mark.filterwarnings("ignore:the model buffer")
def test_its_usual_threshold_finds_a_clear_face_as_a_row_of_fifteen(create):
    detector = create()
    assert (detector.getInputSize(), detector.getScoreThreshold(), detector.getTopK()) == ((320, 320), 0.9, 5000)
    detector.setInputSize([512, 512])
    done, rows = detector.detect(BGR)
    faces = Detector(landmarks=True)(PORTRAIT)
    assert (done, rows.shape, rows.dtype) == (1, (1, 15), np.float32) and 0.9 <= rows[0, 14] <= 1
    assert rows[0, :14] == pytest.approx([*faces.xywh[0], *faces.landmarks[0].ravel()])
    assert (detector.detect(BGR * 0), detector.detect(None)) == ((1, None), (0, None))


def test_a_users_own_model_file_gives_one_warning(recwarn):
    FaceDetectorYN.create("models/face_detection_yunet_2023mar.onnx", "", (512, 512)).detect(BGR)
    FaceDetectorYN.create("models/mine.onnx", "", (512, 512)).detect(BGR)
    (warning,) = recwarn
    assert "mine.onnx is not used" in str(warning.message) and warning.filename == __file__


def test_the_setters_take_effect():
    pixels, heads = make_test_image(500, 200, [(60, 0, 0), (50, 150, 0), (24, 400, 50)])
    detector = FaceDetectorYN.create("", "", (500, 200), 0.6)
    rows = detector.detect(cv2.UMat(pixels[..., ::-1].copy()))[1]
    assert_boxes_match(boxes.from_xywh(rows[:, :4]), heads, 0.5)
    detector.setScoreThreshold(float(rows[1:, 14].mean()))
    assert len(detector.detect(pixels[..., ::-1])[1]) == 2
    detector.setTopK(1)
    assert len(detector.detect(pixels[..., ::-1])[1]) == 1


def test_a_row_feeds_opencvs_recogniser(tmp_path):
    graph = (
        '<ir_version: 8, opset_import: ["": 13]> g (float[1, 3, 112, 112] x) => (float[1, 3, 112, 112] y) {y = Relu(x)}'
    )
    onnx.save(onnx.parser.parse_model(graph), tmp_path / "m.onnx")
    row = FaceDetectorYN.create("", "", (512, 512)).detect(BGR)[1][0]
    theirs = cv2.FaceRecognizerSF.create(str(tmp_path / "m.onnx"), "").alignCrop(BGR, row)
    assert np.abs(theirs[..., ::-1].astype(int) - align(PORTRAIT, Detector(landmarks=True)(PORTRAIT))[0]).mean() < 6
