"""`unitbox export`."""

from pathlib import Path

import click

from unitbox.cli.options import PATH
from unitbox.cli.printing import escape_unprintable
from unitbox.errors import require_extra
from unitbox.export.bundled import get_standalone_path, replace_default_threshold
from unitbox.export.calibration import find_calibration_images
from unitbox.export.outputs import check_output_path
from unitbox.media.files import read_bytes, write_file
from unitbox.metadata import BUNDLED_CHECKPOINT, LANDMARKS_ONNX, resolve_model_path


@click.command()
@click.argument("model")
@click.option("--out", type=PATH, metavar="FILE", required=True, help="The file to write.")
@click.option("--int8", is_flag=True, help="Quantise the convolutions.")
@click.option("--calibration", type=PATH, metavar="DIR", help="Images like yours, for --int8.  [default: synthetic]")
@click.option("--standalone", is_flag=True, help="Go from an image's pixels to final boxes, for other languages.")
@click.option("--landmarks", is_flag=True, help="Add five points per face, for --standalone.")
@click.option("--threshold", type=float, help="The default threshold, for --standalone.  [default: the model's own]")
@click.option("--half", is_flag=True, help="Write a checkpoint in half precision instead of an ONNX file.")
@click.option("--overwrite", is_flag=True, help="Replace a file that export did not write.")
def export(
    model: str,
    out: Path,
    int8: bool,
    calibration: Path | None,
    standalone: bool,
    landmarks: bool,
    threshold: float | None,
    half: bool,
    overwrite: bool,
) -> None:
    """Convert a checkpoint to one ONNX file, which runs without PyTorch.

    MODEL is lite, paper or a .safetensors file. The network is checked against PyTorch before it is written.
    `lite --standalone` copies a bundled file, and needs no PyTorch.

    \b
    Examples:
      unitbox export runs/mine/best.safetensors --out mine.onnx
      unitbox export lite --standalone --landmarks --out faces.onnx
    """
    if half and (int8 or standalone):
        raise click.UsageError("--half writes a checkpoint, so it cannot be combined with --int8 or --standalone")
    if not standalone and (landmarks or threshold is not None):
        raise click.UsageError("--landmarks and --threshold require --standalone")
    if calibration and not int8:
        raise click.UsageError("--calibration requires --int8")
    if threshold is not None and not 0 <= threshold <= 1:
        raise click.UsageError(f"--threshold must be in [0, 1], got {threshold}")
    checkpoint = resolve_model_path(model, checkpoint=True)
    check_output_path(out, checkpoint, overwrite)
    if half:
        with require_extra("train", "unitbox export"):
            from unitbox.nn.checkpoints import load_checkpoint, save_checkpoint

        save_checkpoint(out, *load_checkpoint(checkpoint), half=True)
    else:
        is_bundled_name = checkpoint == BUNDLED_CHECKPOINT and checkpoint != Path(model)
        if standalone and is_bundled_name and not int8:
            content = read_bytes(get_standalone_path(landmarks))
        else:
            images = find_calibration_images(calibration) if int8 else None
            content = _convert_checkpoint(checkpoint, images, standalone, landmarks)
        write_file(out, content if threshold is None else replace_default_threshold(content, threshold), durable=True)
    click.echo(escape_unprintable(out))


def _convert_checkpoint(checkpoint: Path, calibration: list[Path] | None, standalone: bool, landmarks: bool) -> bytes:
    with require_extra("train", "unitbox export"):
        import onnx

        from unitbox.export.graph import create_network_model
        from unitbox.export.standalone import create_standalone_model

    model = create_network_model(checkpoint, calibration)
    if standalone:
        model = create_standalone_model(model, onnx.load(LANDMARKS_ONNX) if landmarks else None)
    return model.SerializeToString()
