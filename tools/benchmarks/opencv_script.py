"""The script that people write by hand around OpenCV's detector; files.py times it.

usage: opencv_script.py MODEL MAX_SIZE SOURCE [draw|blur|crop OUT]
"""

import sys
from pathlib import Path

import cv2

model, max_size, source = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
output, out = (sys.argv[4], Path(sys.argv[5])) if len(sys.argv) > 4 else (None, None)
detector = cv2.FaceDetectorYN.create(model, "", (320, 320), 0.7)


def process(image, name):
    scale = min(1, max_size / max(image.shape))
    small = cv2.resize(image, None, fx=scale, fy=scale) if scale < 1 else image
    detector.setInputSize(small.shape[1::-1])
    rows = detector.detect(small)[1]
    faces = [] if rows is None else (rows[:, :4].clip(0) / scale).astype(int).tolist()
    print(name, faces)
    for index, (x, y, width, height) in enumerate(faces):
        face = image[y : y + height, x : x + width]
        if output == "draw":
            cv2.rectangle(image, (x, y), (x + width, y + height), (0, 255, 0), 2)
        elif output == "blur" and face.size:
            face[:] = cv2.blur(face, (width // 2 + 1, height // 2 + 1))
        elif output == "crop" and face.size:
            cv2.imwrite(str(out / f"{name}-{index}.jpg"), face)
    return image


if out:
    out.mkdir(exist_ok=True)
if source.suffix == ".mp4":
    video, writer, count = cv2.VideoCapture(str(source)), None, 0
    if output in ("draw", "blur"):
        size = int(video.get(cv2.CAP_PROP_FRAME_WIDTH)), int(video.get(cv2.CAP_PROP_FRAME_HEIGHT))
        writer = cv2.VideoWriter(
            str(out / source.name), cv2.VideoWriter.fourcc(*"mp4v"), video.get(cv2.CAP_PROP_FPS), size
        )
    while (frame := video.read()[1]) is not None:
        frame, count = process(frame, count), count + 1
        if writer:
            writer.write(frame)
    if writer:
        writer.release()
else:
    for path in sorted(source.iterdir()) if source.is_dir() else [source]:
        image = process(cv2.imread(str(path)), path.name)
        if output in ("draw", "blur"):
            cv2.imwrite(str(out / path.name), image)
