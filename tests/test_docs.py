"""The documented examples of this and of earlier releases, run on small fixtures for the files that they name."""

import os
import re
import shlex
import shutil
from pathlib import Path

import pytest
import timm
import torchvision
from support import (
    PORTRAIT,
    make_scenes,
    run_cli,
    save_test_image,
    write_fddb,
    write_text,
    write_video,
    write_wider,
    write_wider_truth,
)

from unitbox.metadata import BUNDLED_CHECKPOINT
from unitbox.training.recipe import Recipe, load_recipe

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "data" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RELEASE_PAGES = sorted((ROOT / "tests" / "stored").glob("*/examples.md"))
SHORT_TRAINING_OPTIONS = (
    "--steps 1 --batch-size 2 --echo-factor 1 --validations 1 "
    "--val-images 1 --val-max-size 64 --workers 0 --threads 1 --export false"
)
SHORT_TRAINING_CROP_SIZE = 96


def get_page_id(page):
    return page.relative_to(ROOT).as_posix()


def extract_examples(page):
    return re.findall(r"```(python|sh)\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def make_classifier_weights(name):
    if "vgg16" in name:  # Without its 120 million dense weights.
        layers = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"])
        return {f"features.{key}": value for key, value in layers.state_dict().items()}
    return timm.create_model(name.removeprefix("timm/")).state_dict()


@pytest.fixture
def exported_model(export_cache_directory, cache_exports):
    path = export_cache_directory / "best.onnx"
    if not path.exists():
        assert run_cli("export", "bundled", "--out", path).exit_code == 0
    return path


@pytest.fixture
def workspace(tmp_path, monkeypatch, own_labels, cache_exports, exported_model):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # The examples write gigabytes of checkpoints.
    # Only the download is stubbed: recipes load the classifiers' real layers, with untrained weights.
    monkeypatch.setattr(timm.models, "load_state_dict_from_hf", make_classifier_weights)
    Path("models").symlink_to(ROOT / "models")
    for name in ("party.jpg", "photos/beach.jpg", "more/a/b.jpg"):
        save_test_image(Path(name))
    save_test_image(Path("data/face-free/wall.jpg"), PORTRAIT[400:, :200])
    write_video(Path("clip.mp4"), [PORTRAIT] * 2)
    shutil.copytree(own_labels, "my-labels")
    write_fddb(Path("data/fddb"), [1, 2], images=2)
    write_fddb(Path("data/fddb"), range(3, 11), images=1)
    for split in ("train", "val"):
        write_wider(Path("data/wider"), make_scenes(3), split)
    write_wider_truth(Path("data/wider"), make_scenes(3))
    assert run_cli("detect", "my-labels/images", "--labels", "data/landmarks", "--landmarks").exit_code == 0
    write_text(Path("published/Other_DiscROC.txt"), "0.5 10 0.9")
    Path("runs/mine").mkdir(parents=True)
    shutil.copy(exported_model, "runs/mine/best.onnx")
    shutil.copy(BUNDLED_CHECKPOINT, "runs/mine/best.safetensors")


def run_shell_line(line):
    arguments = shlex.split(line.split(" > ")[0].split(" | ")[-1], comments=True)
    if arguments[:2] == ["python", "run.py"] and arguments[2] not in ("test", "lint"):
        arguments = ["unitbox", *arguments[2:]]
    if arguments[0] == "python" and arguments[1].startswith("tools/"):
        # These take minutes or hours, so only their options are checked; test_tools.py runs them small.
        names = arguments[1], "tools/experiments/runs.py", "tools/experiments/paper_scores.py"
        source = "".join((ROOT / name).read_text("utf-8") for name in names)
        assert all(f'"{argument}"' in source for argument in arguments if argument.startswith("--")), line
    elif arguments[0] in ("unitbox", "torchrun"):
        arguments = arguments[arguments.index("unitbox") + 1 :]
        if arguments[0] == "train":
            Path(output_directory := arguments[arguments.index("--out") + 1]).mkdir(parents=True, exist_ok=True)
            arguments += [*SHORT_TRAINING_OPTIONS.split(), "--out", f"{output_directory}/new"]
            if (load_recipe(arguments[1], {"init": "bundled"}).crop_size or 0) > SHORT_TRAINING_CROP_SIZE:
                arguments += ["--crop-size", SHORT_TRAINING_CROP_SIZE]
        result = run_cli(*arguments, input="party.jpg")
        assert result.exit_code == 0, (line, result.stderr)
        if arguments[0] == "train":
            shutil.copytree(f"{output_directory}/new", output_directory, copy_function=os.replace, dirs_exist_ok=True)
            shutil.rmtree(f"{output_directory}/new")
        if " > " in line:
            write_text(Path(line.split(" > ")[1].split()[0]), result.stdout)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES + RELEASE_PAGES if extract_examples(page)], ids=get_page_id)
def test_documented_examples_run(page, workspace):
    for language, code in extract_examples(page):
        if language == "python":
            # Ray's example needs a cluster; test_ray.py runs the same calls on a local one.
            compiled = compile(code, page.name, "exec")
            if "ray.init" not in code:
                exec(compiled, {})
        else:
            for line in code.replace("\\\n", " ").splitlines():
                run_shell_line(line)


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_documentation_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall("(?m)^#+ (.*)", path.read_text("utf-8").lower())
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings], (
                target,
                anchor,
            )


def test_manual_lists_every_recipe_field():
    manual = (ROOT / "docs" / "training.md").read_text("utf-8")
    assert [name for name in Recipe.model_fields if f"`{name}`" not in manual] == []
