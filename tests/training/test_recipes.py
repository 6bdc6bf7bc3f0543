import itertools

import pytest
from support import assert_cli_error, run_cli, write_text

from unitbox.pyramid import PyramidConfig
from unitbox.training.recipe import Recipe, list_recipe_names, load_recipe
from unitbox.training.recipe_migration import RENAMED_KEYS

ALIAS_BOMB = "a: &a [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"{name}: &{name} [{f'*{previous}, ' * 9}]\n" for previous, name in itertools.pairwise("abcdefghij")
)


@pytest.mark.parametrize("name", ["paper", "paper-unshared", "paper-l2", "focaler"])
def test_paper_recipes_have_published_settings(name):
    recipe = load_recipe(name)
    assert (recipe.optimizer, recipe.batch_size, recipe.momentum, recipe.weight_decay) == ("sgd", 10, 0.9, 2e-4)
    assert (recipe.network, recipe.decoder, recipe.augment, recipe.crop_size) == ("vgg16", "ellipse", False, None)


@pytest.mark.parametrize("name", list_recipe_names())
def test_bundled_recipe_round_trips_through_yaml(tmp_path, name):
    recipe = load_recipe(name, {"classes": ["no", "1e3", "a: b"], "init": "x", "teacher": None})
    assert load_recipe(write_text(tmp_path / "r.yaml", "\ufeff" + recipe.to_yaml().replace("\n", "\r\n"))) == recipe
    assert name in run_cli("train", "--help").stdout.replace("-\n  ", "-")


def test_recipe_inherits_from_extends(tmp_path):
    write_text(tmp_path / "base.yaml", "extends: focaler\nseed: 4\nsteps: 9")
    recipe = load_recipe(write_text(tmp_path / "r.yaml", "extends: base.yaml\nsteps: 5"), {"batch_size": 3})
    expected = load_recipe("paper", {"box_loss": "iou", "focaler": (0, 0.95), "seed": 4, "steps": 5, "batch_size": 3})
    assert recipe == expected


@pytest.mark.parametrize("header", ["", "format_version: 1\n"])
@pytest.mark.parametrize("old_key", sorted(RENAMED_KEYS.keys() - {"views"}))
def test_format_1_key_overrides_bundled_format_2_key(tmp_path, header, old_key):
    value = {"frozen_statistics": False, "reuse": 2, "stretch": 1.5}.get(old_key, 0.33)
    expected = load_recipe("finetune", {RENAMED_KEYS[old_key]: value})
    assert expected != load_recipe("finetune")
    assert load_recipe(write_text(tmp_path / "r.yaml", f"{header}extends: finetune\n{old_key}: {value}")) == expected
    assert load_recipe("finetune", {old_key: value}) == expected


def test_format_1_views_network_and_required_are_migrated(tmp_path):
    text = "steps: 1\nnetwork: convnext\nviews: {zoom: 2, largest_face: 99, step: 3}\nrequired: {reuse: a count}"
    recipe = load_recipe(write_text(tmp_path / "r.yaml", text), {"reuse": 1})
    assert recipe.pyramid == PyramidConfig(max_scale=2, max_face_size=99)
    assert (recipe.network, recipe.backbone) == ("timm", load_recipe("teacher").backbone)


def test_format_1_doubtful_is_ignored_with_message(capsys):
    assert load_recipe("landmarks", {"doubtful": "directory"}) == load_recipe("landmarks")
    assert "doubtful is ignored" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["finetune", "lite", "paper-unshared", "teacher"])
def test_backbone_replaces_recipe_network(name):
    recipe = load_recipe(name, {"backbone": "resnet18"})
    assert (recipe.get_network_name(), recipe.get_network_options()) == ("timm", {"backbone": "resnet18"})
    assert (recipe.init, recipe.freeze_batch_norm) == ("imagenet", False)


def test_network_replaces_recipe_backbone():
    assert load_recipe("teacher", {"network": "lite"}).get_network_options() == {}


@pytest.mark.parametrize(
    ("text", "expected_texts"),
    [
        ("steps: 5\nlearning_rat: 1", ["learning_rat", "did you mean 'learning_rate'"]),
        ("steps: 5\nviews: {larges: 3}", ["views", "larges"]),
        ("steps: 5\npyramid: {larges: 3}", ["pyramid.larges"]),
        ("steps: 5\npyramid: {max_scale: 9}", ["max_scale", "9"]),
        ("steps: 5\naverage: 0.9\nema_decay: 0.8", ["average", "ema_decay"]),
        ("steps: 5\nformat_version: 3", ["format_version", "3"]),
        ("steps: 5\nnetwork: lite\nbackbone: resnet18", ["backbone=resnet18", "lite"]),
        ("steps: 5\nsteps: 6", ["line 2", "duplicate"]),
        ("steps: 5\n\tseed: 1", ["line 2"]),
        ("steps: 5\nlearning_rate: 0,001", ["learning_rate", "0,001"]),
        ("steps: 5\nbox_loss: iou\nfocaler: [0.3, 1]", ["no gradient"]),
        ("steps: 5\nfocaler: [0, 1]", ["focaler", "log_iou"]),
        ("seed: 1", ["steps or minutes"]),
        ("", ["key: value"]),
        ("extends: r.yaml", ["extends itself"]),
        ("extends: nothing", ["extends nothing"]),
        ("extends: paper-model", ["removed", "paper-gpu"]),
        pytest.param(ALIAS_BOMB, ["limit"], id="alias bomb"),
        pytest.param("steps: " + "[" * 5000, ["limit"], id="deep nesting"),
        ("steps: &a [*a]", ["limit"]),
        ("steps: 2027-13-45", ["month"]),
    ],
)
def test_invalid_recipe_error_names_file_and_cause(tmp_path, text, expected_texts):
    path = write_text(tmp_path / "r.yaml", text)
    assert_cli_error(run_cli("train", path, "--data", tmp_path, "--out", tmp_path / "run"), path, *expected_texts)


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["lite-gpu", "--reuse", 7, "--teacher", "bundled"], "batch_size=264"),
        (["paper", "--echo-factor", 2], "crop_size=None"),
        (["lite-gpu"], "add --teacher"),
        (["lite-wide"], "add --init"),
        (["landmarks", "--teacher", "bundled"], "no teacher"),
        (["landmarks", "--backbone", "resnet18"], "got landmarks"),
        (["finetune", "--teacher", "no.safetensors"], "no.safetensors"),
        (["finetune", "--teacher", "landmarks"], "must be a detector"),
        (["finetune", "--backbone", "resnet19"], "resnet19"),
    ],
)
def test_invalid_options_are_rejected(own_labels, tmp_path, arguments, expected_text):
    assert_cli_error(run_cli("train", *arguments, "--data", own_labels, "--out", tmp_path), expected_text)


def test_vgg_defaults_apply_only_without_learning_rate():
    recipe, paper = Recipe(steps=1).apply_vgg_defaults("vgg16"), load_recipe("paper")
    assert (recipe.learning_rate, recipe.warmup, recipe.clip_norm) == (
        paper.learning_rate,
        paper.warmup,
        paper.clip_norm,
    )
    assert Recipe(steps=1, learning_rate=1e-3).apply_vgg_defaults("vgg16") == Recipe(steps=1).apply_vgg_defaults("lite")


def test_should_compile_is_false_on_cuda_without_triton(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert not load_recipe("finetune").should_compile("cuda")
