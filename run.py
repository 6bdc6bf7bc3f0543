"""Run unitbox or its tests in a virtual environment inside this clone, which uv creates on first use.

python run.py detect photo.jpg     any unitbox command
python run.py test                 the tests; further arguments go to pytest
python run.py lint                 ruff, mypy and import-linter
python run.py lock                 update requirements.lock to the latest releases

Any recent Python can start this script. The environment uses the version in .python-version.
"""

import os
import re
import signal
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
LOCK_FILE = ROOT / "requirements.lock"
ENVIRONMENT = ROOT / ".venv"
UV_ENVIRONMENT = ROOT / ".venv-uv"
SCRIPTS_NAME = "Scripts" if os.name == "nt" else "bin"
SCRIPTS = ENVIRONMENT / SCRIPTS_NAME
MEDIA_EXTRAS = "heic,tiff,video"
EXTRAS_BY_COMMAND = {"test": "dev", "lint": "dev", "train": "train", "export": "train", "eval": "eval"}
PYTORCH_ARGUMENT = re.compile(r"(--[\w-]+=)?(cuda(:\d+)?|.*\.safetensors)")
LINTERS = [["ruff", "check", "."], ["ruff", "format", "--check", "."], ["mypy"], ["lint-imports"]]


def run_setup_step(*command: object) -> None:
    if subprocess.call(list(map(str, command)), cwd=ROOT, stdout=sys.stderr):
        sys.exit(f"run.py: this command failed: {' '.join(map(str, command))}")


def run_uv(*arguments: object) -> None:
    """uv gets its own environment, because the system's Python may be externally managed."""
    scripts = UV_ENVIRONMENT / SCRIPTS_NAME
    if not any(scripts.glob("uv*")):
        venv.create(UV_ENVIRONMENT, clear=True, with_pip=True, symlinks=os.name != "nt")
        run_setup_step(scripts / "python", "-m", "pip", "install", "--quiet", "--constraint", LOCK_FILE.name, "uv")
    run_setup_step(scripts / "uv", "--quiet", *arguments)


def install_extras(extras: str) -> None:
    """Install once for each value of `extras`, and again when the requirements change."""
    stamp_path = ENVIRONMENT / f"installed-{extras}"
    requirements = b"".join(
        (ROOT / name).read_bytes() for name in (".python-version", "pyproject.toml", LOCK_FILE.name)
    )
    if stamp_path.exists() and stamp_path.read_bytes() == requirements:
        return
    print(f"installing unitbox[{extras}] into {ENVIRONMENT}", file=sys.stderr)
    run_uv("venv", "--allow-existing", ENVIRONMENT)
    run_uv("pip", "install", "--python", ENVIRONMENT, "--constraints", LOCK_FILE.name, "--editable", f".[{extras}]")
    stamp_path.write_bytes(requirements)


def select_extras(command: str, arguments: tuple[str, ...]) -> str:
    if command in ("detect", "eval") and any(map(PYTORCH_ARGUMENT.fullmatch, arguments)):
        command = "train"
    return f"{EXTRAS_BY_COMMAND[command]},{MEDIA_EXTRAS}" if command in EXTRAS_BY_COMMAND else MEDIA_EXTRAS


def main(command: str = "--help", *arguments: str) -> int:
    if command == "lock":
        # Unlike uv.lock, this format records no index or file URL, so it works with any package mirror.
        options = ["--universal", "--all-extras", "--upgrade", "--no-annotate", "--output-file", LOCK_FILE.name]
        run_uv("pip", "compile", "pyproject.toml", *options, "--custom-compile-command", "python run.py lock")
        return 0
    install_extras(select_extras(command, arguments))
    if command == "lint":
        return max(subprocess.call([SCRIPTS / name, *options], cwd=ROOT) for name, *options in LINTERS)
    if command == "test":
        options = ["-n", "auto", "--maxprocesses", "4", "--dist", "worksteal"]
        return subprocess.call([SCRIPTS / "pytest", *options, *arguments], cwd=ROOT)
    with subprocess.Popen([SCRIPTS / "unitbox", command, *arguments]) as process:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The child handles Ctrl-C, and may need time to save its state.
        signal.signal(signal.SIGTERM, lambda *_: process.terminate())
    return process.returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
