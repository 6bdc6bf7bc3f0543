"""`unitbox detect`."""

import dataclasses
import os
import re
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import click

from unitbox.cli.options import PATH, comma_separated, json_option, make_detector, model_options
from unitbox.cli.printing import create_progress_bar, print_message, show_library_warnings, suppress_native_stderr
from unitbox.cli.result_printers import CsvPrinter, TextPrinter, print_json
from unitbox.errors import FileError, UnitBoxError
from unitbox.jobs.job import Job, Outcome, Result, detect_files
from unitbox.jobs.labelling import YoloWriter
from unitbox.jobs.options import JobOptions
from unitbox.media.sources import SAMPLE
from unitbox.outputs.anonymisation import STYLES

_PROGRESS_DELAY_SECONDS = 1.0
_LOG_FILE_DELAY_RATIO = 10
_OUTPUT_KINDS = ("draw", "blur", "crop", "align", "heatmap", "labels", "review")


@click.command()
@click.argument("sources", nargs=-1, metavar="[SOURCE]...")
@click.option(
    "--threshold", type=float, metavar="T", help="The lowest score reported, 0 to 1.  [default: the model's own]"
)
@click.option("--landmarks", is_flag=True, help="Also find the eyes, nose tip and mouth corners.")
@click.option("--landmark-model", type=PATH, metavar="FILE", help="Find them with this model.  [default: bundled]")
@json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print a CSV row for each face, and for each file with none.")
@click.option("--draw", type=PATH, metavar="DIR", help="Write copies with a box on each face.")
@click.option("--blur", type=PATH, metavar="DIR", help="Write copies with the faces hidden and no metadata.")
@click.option("--style", type=click.Choice(list(STYLES)), default="blur", help="How --blur hides a face.")
@click.option("--keep", metavar="ID,...", help="Leave these tracks of one video visible.")
@click.option("--review", type=PATH, metavar="DIR", help="Write a page on which to correct what would be hidden.")
@click.option("--faces", type=PATH, metavar="FILE", help="Take the faces from saved --json lines, and do not detect.")
@click.option("--crop", type=PATH, metavar="DIR", help="Write a file for each face.")
@click.option("--align", type=PATH, metavar="DIR", help="Write an aligned square crop of each face, for recognition.")
@click.option("--heatmap", type=PATH, metavar="DIR", help="Write copies under the network's confidence map.")
@click.option("--labels", type=PATH, metavar="DIR", help="Write the images and their faces as a YOLO data set.")
@click.option(
    "--root", type=PATH, metavar="DIR", help="Mirror source paths from here.  [default: their common directory]"
)
@click.option("--copy-other-files", is_flag=True, help="Also copy labels and sidecars: files that hold no image.")
@click.option("--codec", metavar="NAME", help="The video codec of copies.  [default: like the source]")
@click.option("--quality", type=int, metavar="Q", help="The quality of copies, 1 to 100.  [default: like the source]")
@click.option("--mute", is_flag=True, help="Omit the audio from copies.")
@click.option("--resume", is_flag=True, help="Continue a job: skip the sources whose outputs are up to date.")
@click.option("--overwrite", is_flag=True, help="Also replace files that were not written for the same source.")
@click.option("--verbose", is_flag=True, help="Show the warnings and error output of the decoding libraries.")
@model_options
def detect(sources: tuple[str, ...], as_json: bool, as_csv: bool, verbose: bool, **settings: Any) -> None:
    """Find faces in photos and videos.

    A SOURCE is a file, a directory (searched recursively), a quoted pattern, or - for names on standard input. With
    none, the bundled sample is used. Outputs mirror the source directories. A file that fails is reported and the job
    continues; the exit status is then 1.

    \b
    Examples:
      unitbox detect party.jpg
      unitbox detect "photos/**/*.jpg" --json > faces.jsonl
      unitbox detect photos/ clip.mp4 --blur anonymised/
    """
    if as_json and as_csv:
        raise click.UsageError("choose one of --json and --csv")
    directories = {kind: path for kind in _OUTPUT_KINDS if (path := settings.pop(kind)) is not None}
    options = {field.name: settings.pop(field.name) for field in dataclasses.fields(JobOptions)}
    options["keep"] = _parse_track_ids(options["keep"])
    settings["landmarks"] = settings.pop("landmark_model") or settings["landmarks"] or "align" in directories
    with show_library_warnings() if verbose else suppress_native_stderr():
        detector = make_detector(**settings)
        names = [name for source in sources for name in (_read_stdin_names() if source == "-" else [source])]
        if not sources and not options["faces"]:
            print_message(
                "no source given, so this is the bundled sample: astronaut Eileen Collins (NASA, public domain)"
            )
            names = [str(SAMPLE)]
        job = detect_files(detector, names, **directories, **options)
        if as_csv:
            has_failures = _run_job(job, CsvPrinter(detector.landmarks, directories))
        else:
            has_failures = _run_job(job, print_json if as_json else TextPrinter())
    _print_notes(job, directories)
    if options["faces"] and isinstance(writer := job.writers.get("labels"), YoloWriter) and writer.omitted_count:
        print_message(
            f"the labels omit {writer.omitted_count} saved boxes that were not accepted in a review and score 0 or "
            f"below --threshold {detector.threshold}"
        )
    sys.exit(has_failures)


def _parse_track_ids(text: str | None) -> set[int]:
    words = comma_separated(text)
    if not all(word.isdecimal() for word in words):
        raise click.UsageError(f"--keep takes track ids, such as 1,4; got {text!r}")
    return set(map(int, words))


def _read_stdin_names() -> list[str]:
    content = sys.stdin.buffer.read() if sys.stdin else b""
    # Of the image formats, only Netpbm can lack a null byte.
    if b"\0" in content or re.match(rb"P[1-6]\s+[#\d]", content):
        raise UnitBoxError("standard input holds binary data; - expects file names, one per line, not a file's content")
    names = [os.fsdecode(line) for line in content.removeprefix(b"\xef\xbb\xbf").splitlines() if line.strip()]
    if not names:
        raise UnitBoxError("standard input is empty; - expects file names, one per line")
    return names


def _run_job(job: Job, print_outcome: Callable[[Outcome], None]) -> bool:
    """Print each outcome as it arrives, and return whether any source failed."""
    has_failures = False
    is_stdout_terminal = sys.stdout.isatty()
    with _exit_on_sigterm(), closing(_Progress(len(job.sources.files))) as progress, closing(iter(job)) as outcomes:
        for outcome in outcomes:
            is_failure = isinstance(outcome, FileError)
            if is_stdout_terminal or is_failure:
                progress.clear()
            if is_failure:
                print_message(outcome)
                has_failures = True
            print_outcome(outcome)
            sys.stdout.flush()
            progress.update(job.files_done, outcome)
    return has_failures


def _print_notes(job: Job, directories: dict[str, Path]) -> None:
    if counts := Counter(path.suffix.lower() for path in job.sources.skipped_files).most_common():
        print_message("skipped " + ", ".join(f"{count} {suffix or 'without a suffix'}" for suffix, count in counts))
    if "review" in directories and job.sources.files:
        print_message(f"open {directories['review'] / 'index.html'} in a browser; it shows the faces unhidden")


@contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """Make SIGTERM unwind the stack as Ctrl-C does, so that temporary files are deleted."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


class _Progress:
    """A progress bar that is imported and shown only after a delay, which is longer for a log file."""

    def __init__(self, file_count: int) -> None:
        self._file_count = file_count
        delay = _PROGRESS_DELAY_SECONDS * (1 if sys.stderr.isatty() else _LOG_FILE_DELAY_RATIO)
        self._show_time = time.monotonic() + delay
        self._bar: Any = None

    def update(self, files_done: int, outcome: Outcome) -> None:
        if self._bar is None:
            if time.monotonic() < self._show_time:
                return
            self._bar = create_progress_bar(total=self._file_count, unit=" files", miniters=0, maxinterval=60)
        position = ""
        if isinstance(outcome, Result) and not outcome.is_last:
            position = f"frame {outcome.frame}"
            if outcome.time is not None:
                position += f" at {outcome.time:.0f} s"
        self._bar.set_postfix_str(position, refresh=False)
        self._bar.update(files_done - self._bar.n)

    def clear(self) -> None:
        if self._bar is not None:
            self._bar.clear()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
