"""The documented ways to install, from a wheel or a git URL, run outside the checkout."""

import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support import (
    FACE,
    PORTRAIT,
    assert_boxes_match,
    make_scenes,
    save_test_image,
    write_text,
    write_video,
    write_yolo,
)
from uv import find_uv_bin

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
LOCK_FILE = ROOT / "requirements.lock"
pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="assumes POSIX environments")


@pytest.fixture(autouse=True)
def leave_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    save_test_image(tmp_path / "x.jpg")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    run_uv("build", "--wheel", ROOT, "--out-dir", directory)
    (path,) = directory.glob("*.whl")
    assert path.stat().st_size < 45e6  # The paper's weights are 29 MB of it.
    return path


@pytest.fixture
def git_url(tmp_path):
    """Commit a copy of the working tree's package files, so that uncommitted changes are tested too."""
    repository = tmp_path / "repository"
    for name in ("unitbox", "configs"):
        shutil.copytree(ROOT / name, repository / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "core.compression=0"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
        run_program(*git, *arguments, cwd=repository)
    return f"git+{repository.as_uri()}"


def run_program(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def run_uv(*arguments, **environment):
    return run_program(
        find_uv_bin(), "--quiet", *arguments, env={**os.environ, "UV_PYTHON": sys.executable, **environment}
    )


def install_packages(*arguments):
    """Install into ./env, and return the versions of all its packages."""
    run_uv("venv", "--allow-existing", "env")
    run_uv("pip", "install", "--python", "env", *arguments)
    packages = json.loads(run_uv("pip", "list", "--python", "env", "--format", "json"))
    return {package["name"]: package["version"] for package in packages}


def assert_detect_works(program, *sources):
    outputs = ["--align", "aligned", "--blur", "hidden", "--review", "review"]
    lines = run_program(program, "detect", "x.jpg", *sources, "--json", *outputs).splitlines()
    assert lines and all(len(json.loads(line)["faces"][0]["landmarks"]) == 5 for line in lines)
    assert {"index.html", "review.js", "review.css"} < {path.name for path in Path("review").iterdir()}


def test_tool_install_runs_without_pytorch(wheel, tmp_path):
    run_uv(
        "tool", "install", f"{wheel}[video]", UV_TOOL_DIR=str(tmp_path / "tools"), UV_TOOL_BIN_DIR=str(tmp_path / "bin")
    )
    assert_detect_works("bin/unitbox", write_video(tmp_path / "a.mp4", [PORTRAIT] * 2))
    assert not list(Path("tools").glob("*/lib/*/site-packages/torch"))
    for arguments, extra in (
        (["train", "lite", "--data", ".", "--out", "run"], "train"),
        (["eval", "boxes", "."], "eval"),
    ):
        result = subprocess.run(["bin/unitbox", *arguments], capture_output=True, text=True)
        (message,) = result.stderr.splitlines()
        assert (result.returncode, f"[{extra}]" in message) == (1, True), message


def test_lowest_declared_versions_detect_and_evaluate(wheel, tmp_path):
    extras = PROJECT["optional-dependencies"]
    requirements = [*PROJECT["dependencies"], *extras["video"], *extras["eval"]]
    versions = install_packages("--resolution", "lowest-direct", "--only-binary", ":all:", wheel, *requirements)
    assert "torch" not in versions
    for requirement in map(Requirement, requirements):
        assert requirement.specifier == f">={versions[canonicalize_name(requirement.name)]}"
    assert_detect_works("env/bin/unitbox", write_video(tmp_path / "a.mp4", [PORTRAIT] * 2, rotation=90, audio=True))
    write_yolo(tmp_path / "labels", make_scenes(12), "val")
    write_text(tmp_path / "labels" / "data.yaml", "names: [face]")
    assert "95% interval" in run_program("env/bin/unitbox", "eval", "boxes", "labels", "--baseline", "lite")


def test_no_deps_install_keeps_existing_opencv(wheel):
    before = install_packages("opencv-contrib-python-headless==4.13.*", "onnxruntime")
    (line,) = re.findall("(?m)^pip install --no-deps .*", (ROOT / "README.md").read_text("utf-8"))
    for command in line.split("&&"):
        after = install_packages(*(wheel if word == "." else word for word in shlex.split(command, comments=True)[2:]))
    assert before.items() <= after.items()
    assert_detect_works("env/bin/unitbox")
    expected = {Requirement(text).name for text in PROJECT["dependencies"]} - {"opencv-python-headless"}
    assert after.keys() == before.keys() | expected | {"unitbox"}, "the README's command must name every dependency"


@pytest.mark.parametrize("source", ["wheel", "git_url"])
def test_plain_install_runs_paper_model(request, source):
    assert "torch" not in install_packages(request.getfixturevalue(source))
    script = "import unitbox; print(unitbox.Detector('paper', max_size=256)('x.jpg').xyxy.tolist())"
    assert_boxes_match(np.array(json.loads(run_program("env/bin/python", "-c", script))), FACE)
    line = json.loads(
        run_program("env/bin/unitbox", "detect", "x.jpg", "--model", "paper", "--max-size", 256, "--json")
    )
    assert_boxes_match(np.array([face["box"] for face in line["faces"]]), FACE)


def test_lock_file_pins_every_requirement_without_urls():
    text = LOCK_FILE.read_text()
    assert not re.search(r"://|(?m:^-)", text)
    versions = dict(re.findall(r"(?m)^([\w-]+)==(\S+)", text))
    for group in (PROJECT["dependencies"], *PROJECT["optional-dependencies"].values()):
        for requirement in map(Requirement, group):
            if requirement.name != "unitbox":
                assert versions[canonicalize_name(requirement.name)] in requirement.specifier, "run: python run.py lock"
    # Packages that install the same module overwrite each other's files.
    assert [name for name in versions if "opencv" in name] == ["opencv-python-headless"]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("detect x.jpg", "heic"),
        ("detect x.jpg --model paper", "heic"),
        ("detect x.jpg --model=runs/best.safetensors", "train"),
        ("eval boxes labels", "eval"),
        ("eval boxes labels --device cuda:1", "train"),
        ("test -k cuda", "dev"),
    ],
)
def test_run_script_installs_pytorch_only_when_needed(command, expected):
    name, *arguments = command.split()
    extras = runpy.run_path(ROOT / "run.py")["select_extras"](name, arguments).split(",")
    assert extras[0] == expected
    assert set(extras) <= PROJECT["optional-dependencies"].keys()
