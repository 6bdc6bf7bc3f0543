"""`unitbox train`."""

import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from unitbox.cli.options import PATH, classes_option, comma_separated
from unitbox.cli.printing import EXIT_INTERRUPTED, escape_unprintable, print_message
from unitbox.errors import require_extra

if TYPE_CHECKING:
    from unitbox.training import TrainingResult


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("recipe")
@click.option("--data", type=PATH, metavar="DIR", required=True, help="Labels: WIDER FACE, YOLO, COCO or Pascal VOC.")
@click.option("--out", type=PATH, metavar="DIR", required=True, help="The run directory.")
@click.option("--minutes", type=float, metavar="N", help="Finish within this time, validation included.")
@click.option("--backbone", metavar="NAME", help="Train on this timm backbone instead of the recipe's network.")
@classes_option
@click.option("--resume", is_flag=True, help="Continue the run in --out.")
@click.argument("overrides", nargs=-1, type=click.UNPROCESSED, metavar="[--FIELD VALUE]...")
def train(
    recipe: str,
    data: Path,
    out: Path,
    minutes: float | None,
    backbone: str | None,
    classes: str | None,
    resume: bool,
    overrides: tuple[str, ...],
) -> None:
    """Train a detector or the landmark network, on CUDA where there is a GPU.

    RECIPE is a YAML file or one of: finetune, landmarks, lite, lite-wide, lite-gpu, teacher, large,
    paper, paper-gpu, paper-cpu, paper-unshared, paper-l2, focaler.
    Any of its fields can be overridden, as --learning-rate 1e-4 or learning_rate=1e-4. Ctrl-C saves and stops.

    \b
    Examples:
      unitbox train finetune --data my-labels/ --out runs/mine --minutes 10
      unitbox train lite --data data/wider --out runs/siou --box-loss siou --focaler "[0, 0.95]"
      unitbox train finetune --backbone resnet18 --data my-labels/ --out runs/resnet
      torchrun --nproc-per-node 4 -m unitbox train paper --data data/wider --out runs/paper
    """
    start_time = time.monotonic() - time.process_time()
    with require_extra("train", "unitbox train"):
        from unitbox.training.recipe import load_recipe, parse_override
        from unitbox.training.trainer import run_recipe

    fields = {key: parse_override(key, text) for key, text in _split_overrides(overrides)}
    options = {"minutes": minutes, "backbone": backbone, "classes": comma_separated(classes) if classes else None}
    fields |= {key: value for key, value in options.items() if value is not None}
    result = run_recipe(load_recipe(recipe, fields), data, out, resume, start_time)
    if os.environ.get("RANK", "0") == "0":
        _print_result(result)
    if not result.finished:
        sys.exit(EXIT_INTERRUPTED)


def _print_result(result: "TrainingResult") -> None:
    from unitbox.evaluation import format_comparison, format_metrics

    if not (result.finished and result.initial_metrics and result.best_metrics):
        print_message(f"stopped and saved at step {result.step}; add --resume to the same command to continue")
        return
    comparison = result.comparison
    before, after = (
        (comparison["baseline"], comparison) if comparison else (result.initial_metrics, result.best_metrics)
    )
    click.echo(f"before:   {format_metrics(before)}\nafter:    {format_metrics(after)}")
    if comparison:
        click.echo("\n".join(format_comparison(comparison).splitlines()[-2:]))  # The change and the verdict.
    click.echo(f"model:    {escape_unprintable(result.model_path)}")


def _split_overrides(arguments: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    remaining = list(arguments)
    while remaining:
        argument = remaining.pop(0)
        key, separator, value = argument.partition("=")
        if not separator and not argument.startswith("--"):
            raise click.UsageError(f"expected --FIELD VALUE or FIELD=VALUE, got {argument!r}")
        if not separator:
            value = remaining.pop(0) if remaining and not remaining[0].startswith("--") else "true"
        yield key.removeprefix("--").replace("-", "_"), value
