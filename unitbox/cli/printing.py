"""Results go to standard output; progress and messages go to standard error."""

import io
import logging
import os
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from typing import Any

import click
import cv2

from unitbox.errors import UnitBoxError

EXIT_INTERRUPTED = 130


@contextmanager
def configure_output() -> Iterator[None]:
    """Silence the warnings of libraries, and escape the characters that the output encoding lacks."""
    if sys.stderr is None:
        sys.stderr = open(os.devnull, "w")  # noqa: PTH123, SIM115
    if sys.stdout is None:
        raise UnitBoxError("standard output is closed; redirect it to /dev/null to discard the results")
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
    logging.getLogger().addHandler(logging.NullHandler())
    with warnings.catch_warnings(action="default" if sys.warnoptions else "ignore"):
        yield


@contextmanager
def show_library_warnings() -> Iterator[None]:
    """Undo the silencing of `configure_output`."""
    handler = logging.StreamHandler()
    logging.getLogger().addHandler(handler)
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_WARNING)
    with suppress(ModuleNotFoundError):
        import av

        av.logging.set_libav_level(av.logging.WARNING)
        av.logging.restore_default_callback()  # FFmpeg then writes to standard error itself.
    try:
        with warnings.catch_warnings(action="always"):
            yield
    finally:
        logging.getLogger().removeHandler(handler)


def discard_unwritable_output() -> None:
    """If standard output cannot be flushed, redirect it, or the interpreter reports the same error again at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextmanager
def suppress_native_stderr() -> Iterator[None]:
    """Discard what native libraries such as libtiff write to file descriptor 2. `sys.stderr` keeps working."""
    if sys.__stderr__ is None or sys.stderr is not sys.__stderr__:
        yield
        return
    sys.stderr.flush()
    with (
        open(os.dup(2), "w", buffering=1, encoding=sys.stderr.encoding, errors="backslashreplace") as original,  # noqa: PTH123
        open(os.devnull, "w") as null_device,  # noqa: PTH123
        redirect_stderr(original),
    ):
        os.dup2(null_device.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original.fileno(), 2)


def escape_unprintable(text: object) -> str:
    """Escape the line breaks and terminal control codes that a file name may contain."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in str(text))


def print_message(message: object) -> None:
    click.echo(f"unitbox: {escape_unprintable(message)}", err=True)


def track_progress[Item](items: Iterable[Item], total: int) -> Iterator[Item]:
    return iter(create_progress_bar(iterable=items, total=total, unit=" images", delay=1))


def create_progress_bar(**options: Any) -> Any:
    from tqdm import tqdm

    tqdm.set_lock(threading.RLock())  # The default lock creates a file in /dev/shm.
    # A log file should not fill with updates.
    return tqdm(leave=False, mininterval=0.2 if sys.stderr.isatty() else 10.0, **options)
