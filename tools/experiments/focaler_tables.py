"""Focaler-IoU's two tables, on faces: each loss against its Focaler forms, for large faces and for small ones.

Every run fine-tunes the same checkpoint, and runs with the same seed get the same samples. The outputs are the tables
and focaler.png.
"""

import argparse
from collections.abc import Sequence

import numpy as np
from runs import compute_cached, create_parser, format_setting, train_variant

from unitbox import Detector
from unitbox.datasets import ImageRecord, read_evaluation_split
from unitbox.evaluation.boxes import score_boxes
from unitbox.evaluation.plots import create_panels, save_figure
from unitbox.evaluation.running import detect_records
from unitbox.training.run_directory import RunDirectory

SIZE_RANGES = {"faces over 96 px": (96, 1e5), "faces under 32 px": (0, 32)}
# The loss has a gradient between d and u: high IoUs are the easy samples, and low ones the hard.
INTERVALS = {"plain": None, "easy (0.5, 1)": (0.5, 1.0), "hard (0, 0.7)": (0.0, 0.7)}
METRICS = {"ap50": "AP50", "ap50_95": "AP50:95"}


def train_and_score(
    options: argparse.Namespace,
    records: Sequence[ImageRecord],
    box_loss: str,
    focaler: tuple[float, float] | None,
    seed: int,
) -> dict[str, dict[str, float]]:
    name = "-".join(map(str, [box_loss, *(focaler or ()), f"seed{seed}"]))

    def compute_metrics() -> dict[str, dict[str, float]]:
        fields = {"init": options.init, "box_loss": box_loss, "focaler": focaler, "seed": seed}
        train_variant(options, name, validations=1, val_images=1, **fields)
        detector = Detector(RunDirectory(options.out / name).last_path, device=options.device)
        detections = list(detect_records(detector, records))
        return {label: score_boxes(records, detections, sizes) for label, sizes in SIZE_RANGES.items()}

    return compute_cached(options.out / f"{name}.json", compute_metrics)


def main() -> None:
    parser = create_parser(__doc__, recipe="lite", steps=1000)
    parser.add_argument("--init", required=True, help="the checkpoint to fine-tune, or bundled")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--val-every", type=int, default=4, help="score on every Nth validation image")
    options = parser.parse_args()
    records = read_evaluation_split(options.data)[1].records[:: options.val_every]
    results = {
        f"{box_loss}, {label}": [
            train_and_score(options, records, box_loss, focaler, seed) for seed in range(1, options.seeds + 1)
        ]
        for box_loss in ("siou", "iou")
        for label, focaler in INTERVALS.items()
    }

    title = f"Focaler-IoU: {format_setting(options)}, {options.seeds} seeds, {len(records)} WIDER validation images"
    figure, panels = create_panels(len(SIZE_RANGES), title)
    columns = [(sizes, metric) for sizes in SIZE_RANGES for metric in METRICS]
    print(f"{title}\n| Loss |", " | ".join(f"{METRICS[metric]}, {sizes}" for sizes, metric in columns), "|")
    for row, (name, runs) in enumerate(results.items()):
        values = {(sizes, metric): [100 * run[sizes][metric] for run in runs] for sizes, metric in columns}
        cells = (f"{np.mean(scores):.2f} ± {np.std(scores, ddof=1):.2f}" for scores in values.values())
        print(f"| {name} |", " | ".join(cells), "|")
        for panel, sizes in zip(panels, SIZE_RANGES, strict=True):
            panel.plot(values[sizes, "ap50_95"], [row] * len(runs), "o", alpha=0.7)
    for panel, sizes in zip(panels, SIZE_RANGES, strict=True):
        panel.set(xlabel=f"AP50:95, {sizes} (a dot for each seed)", yticks=range(len(results)), yticklabels=[*results])
        panel.invert_yaxis()
    save_figure(figure, options.out / "focaler.png")


if __name__ == "__main__":
    main()
