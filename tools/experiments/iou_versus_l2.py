"""UnitBox's figures 4 and 5: the -ln IoU loss against l2, Focaler-IoU and, on VGG-16, the unshared model.

Each variant is one run, and a second seed shows the noise. The outputs are a table, convergence.png (figure 4) and
scales.png (figure 5). Given several --l2-weights or --rate-factors, short runs first select them on WIDER FACE.
"""

import argparse
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from paper_scores import FACE_HEIGHTS, add_scoring_arguments, predict_box, print_table, score_model
from runs import compute_cached, create_parser, format_setting, parse_overrides, train_variant
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from unitbox import UnitBoxError, read_image
from unitbox.detection.backends import open_backend
from unitbox.evaluation import get_selection_metric
from unitbox.evaluation.plots import create_panels, save_figure
from unitbox.media.resizing import resize
from unitbox.media.sources import SAMPLE
from unitbox.parallel import get_cpu_count
from unitbox.training.recipe import load_recipe
from unitbox.training.run_directory import RunDirectory

STYLES: dict[str, dict[str, Any]] = {
    "log_iou": {"label": "-ln IoU", "color": "tab:green"},
    "l2": {"label": "l2", "color": "tab:red"},
    "focaler": {"label": "Focaler-IoU", "color": "tab:blue"},
    "unshared": {"label": "-ln IoU, unshared", "color": "tab:purple"},
    "second-seed": {"label": "-ln IoU, second seed", "color": "tab:green", "linestyle": ":"},
}
PHOTO_SIZES = (60, 120, 240, 480, 960)
SAMPLE_FACE_CENTRE = np.array([225, 120]) / 512


def search_settings(options: argparse.Namespace, box_loss: str, base_rate: float) -> dict[str, Any]:
    """Coordinate search: the box weight at `base_rate`, then the learning rate at the best weight."""

    def score_settings(learning_rate: float, box_weight: float) -> float:
        name = f"search/{box_loss}-rate{learning_rate:g}-weight{box_weight:g}"
        fields = {"box_loss": box_loss, "learning_rate": learning_rate, "box_weight": box_weight}
        try:
            result = train_variant(options, name, steps=options.search_steps, validations=1, **fields)
        except UnitBoxError as error:
            if "not finite" not in str(error):
                raise
            return 0.0
        score = get_selection_metric(result.best_metrics)
        print(f"{name}: AP50 + AP50:95 {score:.4f}")
        return score

    weights = options.l2_weights if box_loss == "l2" else [1.0]
    weight = max(weights, key=lambda weight: score_settings(base_rate, weight)) if len(weights) > 1 else weights[0]
    rates = [base_rate * factor for factor in options.rate_factors]
    rate = max(rates, key=lambda rate: score_settings(rate, weight)) if len(rates) > 1 else rates[0]
    return {"box_loss": box_loss, "learning_rate": rate, "box_weight": weight}


def create_variants(options: argparse.Namespace) -> dict[str, dict[str, Any]]:
    """Return the recipe overrides of each selected variant."""
    recipe = load_recipe(options.recipe, parse_overrides(options))
    iou_fields = search_settings(options, "log_iou", recipe.learning_rate)
    variants = {"log_iou": iou_fields}
    if "l2" in options.variants:
        variants["l2"] = search_settings(options, "l2", recipe.learning_rate)
    variants["focaler"] = iou_fields | {"box_loss": "iou", "focaler": [0.0, 0.95]}
    if recipe.network == "vgg16":
        variants["unshared"] = iou_fields | {"network_options": {"shared": False}}
    variants["second-seed"] = iou_fields | {"seed": recipe.seed + 1}
    return {name: fields for name, fields in variants.items() if name in options.variants}


def plot_convergence(options: argparse.Namespace, scores: Mapping[str, Any]) -> None:
    figure, (miss_panel, roc_panel) = create_panels(2, format_setting(options))
    for name in scores:
        accumulator = EventAccumulator(str(RunDirectory(options.out / name).event_directory)).Reload()
        events = accumulator.Scalars("validation/miss_rate")
        miss_panel.plot([event.step for event in events], [event.value for event in events], marker="o", **STYLES[name])
        roc_panel.plot(*scores[name]["curve"], **STYLES[name])
    miss_panel.set(xlabel="steps", ylabel="miss rate at one false positive an image (WIDER validation)")
    roc_panel.set(xlim=(0, 200 * len(options.folds)), ylim=(0, 1), ylabel="FDDB discrete rate, rectangles")
    roc_panel.set(xlabel=f"false positives on {len(options.folds)} of the ten folds")
    roc_panel.legend(loc="lower right")
    save_figure(figure, options.out / "convergence.png")


def plot_scales(options: argparse.Namespace, scores: Mapping[str, Any]) -> None:
    figure = Figure(figsize=(11, 6), layout="constrained")
    figure.suptitle(f"Boxes predicted at the marked pixel: {format_setting(options)}", fontsize=10)
    layout = [list(PHOTO_SIZES), ["iou"] * len(PHOTO_SIZES)]
    *photo_panels, iou_panel = figure.subplot_mosaic(layout, height_ratios=[2, 3]).values()
    for name in scores:
        backend = open_backend(RunDirectory(options.out / name).last_path, options.device, get_cpu_count())
        for panel, size in zip(photo_panels, PHOTO_SIZES, strict=True):
            pixels, point = resize(read_image(SAMPLE), size, size), SAMPLE_FACE_CENTRE * size
            left, top, right, bottom = predict_box(backend, pixels, point)
            panel.imshow(pixels, extent=(0, size, size, 0))
            panel.add_patch(Rectangle((left, top), right - left, bottom - top, fill=False, **STYLES[name]))
            panel.plot(*point, "b.")
            panel.set(title=f"{size} px", xticks=[], yticks=[], xlim=(0.15 * size, 0.75 * size), ylim=(0.6 * size, 0))
        iou_panel.plot(FACE_HEIGHTS, scores[name]["ious"], marker="o", **STYLES[name])
        iou_panel.set(ylabel=f"mean IoU over {scores[name]['face_count']} faces")
    iou_panel.set(xscale="log", xlabel="face height in pixels")
    iou_panel.set_xticks(FACE_HEIGHTS, FACE_HEIGHTS)
    iou_panel.minorticks_off()
    iou_panel.legend()
    save_figure(figure, options.out / "scales.png")


def main() -> None:
    parser = create_parser(__doc__, recipe="paper-gpu", steps=2000)
    add_scoring_arguments(parser)
    parser.add_argument("--variants", nargs="+", choices=STYLES, default=list(STYLES))
    parser.add_argument("--search-steps", type=int, default=400)
    parser.add_argument("--l2-weights", type=float, nargs="+", default=[3e-4])
    parser.add_argument("--rate-factors", type=float, nargs="+", default=[1.0], help="of the recipe's learning rate")
    options = parser.parse_args()
    scores = {}
    for name, fields in create_variants(options).items():
        train_variant(options, name, **fields)
        compute = functools.partial(score_model, RunDirectory(options.out / name).last_path, options)
        folds = "-".join(map(str, options.folds))
        scores[name] = compute_cached(options.out / name / f"scores-folds{folds}-faces{options.faces}.json", compute)
    print_table({STYLES[name]["label"]: values for name, values in scores.items()})
    plot_convergence(options, scores)
    plot_scales(options, scores)


if __name__ == "__main__":
    main()
