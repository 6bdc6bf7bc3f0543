"""Images a second at 640x480, from host arrays to host boxes, through `Detector` and the `unitbox.nn` module.

It needs no data. The exit status is 1 if the device's boxes differ from the CPU's.
"""

import argparse
import sys
import time

import numpy as np
import torch

from unitbox import Detector, boxes, read_image
from unitbox.media.resizing import resize
from unitbox.media.sources import SAMPLE


def measure_rate(run, image_count, seconds):
    """Return images a second, where each call of `run` handles `image_count`. The first call is not timed."""
    run()
    call_count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        run()
        call_count += 1
    return call_count * image_count / elapsed


def measure_module_rate(model, device, images, seconds):
    from unitbox.nn import load_model

    module = load_model(model).to(device).eval()

    @torch.inference_mode()
    def run():
        tensors = torch.from_numpy(np.stack(images)).to(device).permute(0, 3, 1, 2) / 255
        return [result["boxes"].cpu() for result in module(list(tensors))]

    return measure_rate(run, len(images), seconds)


def benchmark_model(model, options):
    """Print one model's rates, and return the lowest IoU between the device's boxes and the CPU's."""
    photo = resize(read_image(options.photo), 640, 480)
    distinct_images = [np.roll(photo, shift, axis=1) for shift in range(64)]
    images = [distinct_images[index % 64] for index in range(options.images)]
    detector = Detector(model, device=options.device, threads=options.threads)
    expected, actual = Detector(model)(photo), detector(photo)
    iou = boxes.match_by_iou(expected.xyxy, actual.xyxy)[1].min(initial=1) * (len(expected) == len(actual))
    print(f"{model}: {len(actual)} faces, lowest IoU with the CPU's boxes {iou:.3f}", flush=True)
    rates = {
        "stream of a list": lambda: measure_rate(lambda: list(detector.stream(images)), len(images), options.seconds),
        "stream of a generator": lambda: measure_rate(
            lambda: list(detector.stream(iter(images))), len(images), options.seconds
        ),
        "one image a call": lambda: measure_rate(lambda: detector(photo), 1, options.seconds),
        "module, float32": lambda: measure_module_rate(model, options.device, images[:32], options.seconds),
    }
    for name, measure in rates.items():
        print(f"  {name}: {measure():.1f} images/s", flush=True)
    return iou


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--models", nargs="+", default=["lite", "paper"])
    parser.add_argument("--photo", default=SAMPLE)
    parser.add_argument("--images", type=int, default=4096, help="the length of each stream")
    parser.add_argument("--seconds", type=float, default=5, help="for each measurement")
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    name = "CPU" if options.device == "cpu" else torch.cuda.get_device_name(options.device)
    print(f"{name}, PyTorch {torch.__version__}")
    if min(benchmark_model(model, options) for model in options.models) < 0.85:
        sys.exit("the device's boxes differ from the CPU's")


if __name__ == "__main__":
    main()
