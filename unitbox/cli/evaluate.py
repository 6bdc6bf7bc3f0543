"""`unitbox eval`."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from unitbox.cli.options import PATH, classes_option, comma_separated, json_option, make_detector, model_options
from unitbox.cli.printing import escape_unprintable, suppress_native_stderr, track_progress
from unitbox.detection.detector import Detector, open_model
from unitbox.errors import UnitBoxError, require_extra
from unitbox.faces import Faces

_root_argument = click.argument("root", type=PATH, metavar="DIR")
_overwrite_option = click.option("--overwrite", is_flag=True, help="Replace files in --out that eval did not write.")
_split_option = click.option(
    "--split",
    metavar="train|val|test|all",
    help="The images to score.  [default: val, or else test, or else the images that training holds out]",
)


@click.group("eval")
def evaluate() -> None:
    """Score a model, or detections from any detector.

    \b
    Examples:
      unitbox eval fddb data/fddb
      unitbox eval wider data/wider --max-size 640
      unitbox eval boxes my-labels/ --model runs/mine/best.onnx --baseline lite
    """


@evaluate.command("fddb")
@_root_argument
@click.option("--detections", type=PATH, metavar="FILE", help="Score this file, in the official format, not a model.")
@click.option("--folds", default="1,2,3,4,5,6,7,8,9,10", metavar="1,2", help="[default: all ten]")
@click.option(
    "--shape", type=click.Choice(["rect", "ellipse"]), help="The shape of the scored regions.  [default: rect]"
)
@click.option("--compare", type=PATH, metavar="DIR", help="Add published curves: NAME_DiscROC.txt, NAME_ContROC.txt.")
@click.option("--out", type=PATH, metavar="DIR", help="Write detections.txt, DiscROC.txt, ContROC.txt and roc.png.")
@_overwrite_option
@json_option
@model_options
def evaluate_fddb(
    root: Path,
    detections: Path | None,
    folds: str,
    shape: str | None,
    compare: Path | None,
    out: Path | None,
    overwrite: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """FDDB's discrete and continuous rates, as the official program computes them.

    \b
    Example:
      unitbox eval fddb data/fddb --shape ellipse --out scores/
    """
    with require_extra("eval", "unitbox eval"):
        from unitbox.datasets.fddb import FOLDS, read_fddb, read_image_names
        from unitbox.evaluation import ellipses, fddb
        from unitbox.evaluation.output_directory import protect_outputs

        if out:
            from unitbox.evaluation.plots import plot_roc

    if not {word.lstrip("0") for word in comma_separated(folds) or [""]} <= set(map(str, FOLDS)):
        raise UnitBoxError(f"--folds must be numbers from 1 to 10, such as 1,2, got {folds!r}")
    selected_folds = sorted(set(map(int, comma_separated(folds))))
    images = read_fddb(root, selected_folds)
    published = fddb.read_published_curves(compare, len(selected_folds) / len(FOLDS)) if compare else {}
    output_names = ["DiscROC.txt", "ContROC.txt", "roc.png"]
    if not (out and detections and (out / "detections.txt").resolve() == detections.resolve()):
        output_names.append("detections.txt")
    with protect_outputs(out, output_names, overwrite):
        if detections:
            rows = fddb.read_detections(detections, images, read_image_names(root))
            source = {"detections": str(detections)}
            if shape not in (None, file_shape := fddb.SHAPES[max(part.shape[1] for part in rows)]):
                raise UnitBoxError(f"{detections}: its rows have the shape {file_shape}, but --shape is {shape}")
            shape = file_shape
        else:
            shape = shape or "rect"
            all_images = list(images)
            if shape == "ellipse" and len(selected_folds) == 1:  # The ellipse coefficients are fitted on another fold.
                all_images += read_fddb(root, [selected_folds[0] % len(FOLDS) + 1])
            faces, source = _detect_faces(_create_detector(settings), all_images, settings["model"])
            rows = ellipses.to_rectangle_rows(faces) if shape == "rect" else ellipses.to_ellipse_rows(all_images, faces)
            rows = rows[: len(images)]
        roc = fddb.score_fddb(images, rows)

        face_count = sum(len(image.ellipses) for image in images)
        title = f"FDDB folds {','.join(map(str, selected_folds))} ({len(images)} images, {face_count} faces), "
        title += _format_settings({"shape": shape, **source})
        counts = fddb.REPORTED_FALSE_POSITIVES
        rates = {
            kind: {count: roc.get_rates_at(count)[column] for count in counts}
            for column, kind in enumerate(("discrete", "continuous"))
        }
        if as_json:
            summary = {"folds": selected_folds, "images": len(images), "faces": face_count, "shape": shape}
            click.echo(json.dumps({**summary, **source, **rates}))
        else:
            for kind, curves in published.items():
                for name, curve in curves.items():
                    rates[f"{name}, {kind}"] = {count: fddb.get_rate_at(curve, count) for count in counts}
            click.echo(f"{title}\n{'false positives':30}" + "".join(f"{count:8}" for count in counts))
            for name, values in rates.items():
                click.echo(f"{escape_unprintable(name):30}" + "".join(f"{rate:8.4f}" for rate in values.values()))
            if published and len(selected_folds) < len(FOLDS):
                click.echo(f"The published curves' false positives are scaled from ten folds to {len(selected_folds)}.")
        if out:
            if "detections.txt" in output_names:
                fddb.write_detections(out / "detections.txt", images, rows)
            roc.write_curves(out)
            plot_roc(out / "roc.png", roc, title, published)


@evaluate.command("wider")
@_root_argument
@click.option("--detections", type=PATH, metavar="DIR", help="Score these files, in the official layout, not a model.")
@click.option("--out", type=PATH, metavar="DIR", help="Write precision-recall.png and the model's detections/.")
@_overwrite_option
@json_option
@model_options
def evaluate_wider(
    root: Path, detections: Path | None, out: Path | None, overwrite: bool, as_json: bool, **settings: Any
) -> None:
    """WIDER FACE's easy, medium and hard AP on the validation set.

    \b
    Example:
      unitbox eval wider data/wider --out scores/
    """
    with require_extra("eval", "unitbox eval"):
        from unitbox.evaluation import wider
        from unitbox.evaluation.output_directory import protect_outputs

        if out:
            from unitbox.evaluation.plots import plot_precision_recall

    images = wider.read_ground_truth(root)
    output_names = ["precision-recall.png"]
    if not detections:
        output_names += [f"detections/{image.detection_file_name}" for image in images]
    with protect_outputs(out, output_names, overwrite):
        if detections:
            faces = wider.read_detections(detections, images)
            source = {"detections": str(detections)}
        else:
            faces, source = _detect_faces(_create_detector(settings), images, settings["model"])
        curves = wider.score_wider(images, faces)
        metrics = {level: curve.average_precision for level, curve in curves.items()}
        metrics["mean"] = sum(metrics.values()) / len(metrics)
        title = f"WIDER FACE validation ({len(images)} images), {_format_settings(source)}"
        table = ", ".join(f"{level} {100 * value:.2f}" for level, value in metrics.items())
        click.echo(json.dumps({"images": len(images), **source, **metrics}) if as_json else f"{title}\nAP: {table}")
        if out:
            plot_precision_recall(out / "precision-recall.png", curves, title)
            if not detections:
                wider.write_detections(out / "detections", images, faces)


@evaluate.command("boxes")
@_root_argument
@_split_option
@click.option("--baseline", metavar="MODEL", help="Compare with this model, on the same images and settings.")
@classes_option
@json_option
@model_options
def evaluate_boxes(
    root: Path, split: str | None, baseline: str | None, classes: str | None, as_json: bool, **settings: Any
) -> None:
    """AP50 and AP50:95 on WIDER FACE, FDDB, YOLO, COCO or Pascal VOC labels.

    \b
    Example:
      unitbox eval boxes my-labels/ --model runs/mine/best.onnx --baseline lite
    """
    with require_extra("eval", "unitbox eval"):
        from unitbox.evaluation.boxes import score_boxes
        from unitbox.evaluation.comparison import compare_detections
        from unitbox.evaluation.running import select_split

    detector = _create_detector(settings)
    baseline_detector = None if baseline is None else _create_detector(settings | {"model": baseline})
    split_name, labels = select_split(detector, baseline_detector, root, comma_separated(classes), split)
    faces, source = _detect_faces(detector, labels.records, settings["model"])
    if baseline_detector is None:
        metrics = score_boxes(labels.records, faces)
    else:
        source["baseline_model"] = baseline
        metrics = compare_detections(
            labels.records, faces, _detect_faces(baseline_detector, labels.records, baseline)[0]
        )
    _print_metrics(split_name, labels, source, metrics, as_json)


@evaluate.command("landmarks")
@_root_argument
@_split_option
@classes_option
@json_option
@click.option("--model", type=PATH, metavar="FILE", help="A landmark checkpoint or ONNX file.  [default: bundled]")
@click.option("--device", default="cpu", metavar="NAME", help="cpu, cuda or cuda:N.  [default: cpu]")
def evaluate_landmarks(
    root: Path, split: str | None, classes: str | None, as_json: bool, model: Path | None, device: str
) -> None:
    """The mean landmark error, on the labelled boxes of RetinaFace's label.txt or of YOLO pose rows.

    \b
    Example:
      unitbox eval landmarks data/wider
    """
    with require_extra("eval", "unitbox eval"):
        from unitbox.datasets import read_evaluation_split
        from unitbox.evaluation.landmarks import predict_landmarks, score_landmarks

    backend = open_model("landmarks", model, device, 1)
    hashes = backend.metadata.validation_image_hashes
    split_name, labels = read_evaluation_split(root, comma_separated(classes), hashes, split=split, landmarks=True)
    faces = list(track_progress(predict_landmarks(backend, labels.records), len(labels.records)))
    metrics = score_landmarks(labels.records, faces)
    _print_metrics(split_name, labels, {"model": str(model or "bundled")}, metrics, as_json)


def _print_metrics(
    split_name: str, labels: Any, source: Mapping[str, Any], metrics: Mapping[str, Any], as_json: bool
) -> None:
    from unitbox.evaluation import format_comparison, format_metrics

    if as_json:
        click.echo(json.dumps({"split": split_name, "images": len(labels.records), **source, **metrics}))
    else:
        click.echo(f"{split_name} split: {labels.format_summary()}; {_format_settings(source)}")
        click.echo(format_comparison(metrics) if "baseline" in metrics else format_metrics(metrics))


def _create_detector(settings: Mapping[str, Any]) -> Detector:
    from unitbox.evaluation import EVALUATION_THRESHOLD

    return make_detector(threshold=EVALUATION_THRESHOLD, **settings)


def _detect_faces(detector: Detector, images: Sequence[Any], model: object) -> tuple[list[Faces], dict[str, Any]]:
    """Return the faces at each `image.path`, and the settings to report with them."""
    with suppress_native_stderr():
        faces = list(track_progress(detector.stream(image.path for image in images), len(images)))
    settings = {name: getattr(detector, name) for name in ("min_face", "max_size", "decoder", "threshold")}
    return faces, {"model": str(model or "bundled"), **settings}


def _format_settings(settings: Mapping[str, Any]) -> str:
    return escape_unprintable(
        ", ".join(f"{name.replace('_', ' ')} {value or 'none'}" for name, value in settings.items())
    )
