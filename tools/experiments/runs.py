"""Shared by the papers' experiments: options, resumable runs and cached results."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from unitbox.media.files import write_file
from unitbox.training import TrainingResult, train
from unitbox.training.recipe import load_recipe, parse_override


def create_parser(description: str, recipe: str, steps: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="WIDER FACE")
    parser.add_argument("--out", type=Path, required=True, help="runs, results and figures; pass it again to resume")
    parser.add_argument("--recipe", default=recipe)
    parser.add_argument("--steps", type=int, default=steps, help="of each run")
    parser.add_argument("--set", nargs="+", default=[], metavar="FIELD=VALUE", help="overrides for every run")
    parser.add_argument("--device", default="cpu", help="the device on which models are scored")
    return parser


def parse_overrides(options: argparse.Namespace) -> dict[str, Any]:
    overrides = {key: parse_override(key, text) for key, _, text in (pair.partition("=") for pair in options.set)}
    return {"steps": options.steps, "minutes": None, "export": False, **overrides}


def format_setting(options: argparse.Namespace) -> str:
    recipe = load_recipe(options.recipe, parse_overrides(options))
    return f"{options.recipe}, {recipe.steps} steps of {recipe.batch_size} samples a run"


def train_variant(options: argparse.Namespace, name: str, **fields: Any) -> TrainingResult:
    """Run or resume the recipe with `fields`, in the subdirectory `name` of `--out`."""
    overrides = parse_overrides(options) | fields
    result = train(options.recipe, data=options.data, out=options.out / name, resume=True, **overrides)
    if not result.finished:
        raise SystemExit("stopped; run the same command to continue")
    return result


def compute_cached(path: Path, compute: Callable[[], Any]) -> Any:
    """Return the JSON at `path`, after writing the result of `compute` there if the file is missing."""
    if not path.exists():
        write_file(path, json.dumps(compute()))
    return json.loads(path.read_text())
