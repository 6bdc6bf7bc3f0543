"""The source arguments of the command that the page shows."""

import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from unitbox.output_writer import JobSummary

_MAX_ARGUMENTS_LENGTH = 1000


def format_source_arguments(summary: JobSummary, paths_by_name: Mapping[str, str], review_directory: Path) -> str:
    """Return quoted arguments that make `unitbox detect --faces` read the same sources under the same names.

    These are the job's own, if possible. Otherwise they are only `--root`, and the saved file lists the sources.
    """
    arguments = [*summary.source_arguments, *(["--root", str(summary.root)] if summary.root else [])]
    text = " ".join(map(quote_argument, arguments))
    # A search of a directory that contains the review would take its previews for sources.
    search_roots = [re.split(r"[^/\\]*[*?[]", argument)[0] for argument in summary.source_arguments]
    searches_review = any(review_directory.resolve().is_relative_to(Path(root).resolve()) for root in search_roots)
    if len(text) <= _MAX_ARGUMENTS_LENGTH and text.isprintable() and not searches_review:
        return text
    roots = {str(Path(path).parents[len(PurePosixPath(name).parts) - 1]) for name, path in paths_by_name.items()}
    return f"--root {quote_argument(root)}" if len(roots) == 1 and (root := roots.pop()).isprintable() else ""


def quote_argument(argument: str, for_powershell: bool = os.name == "nt") -> str:
    """Quote `argument` for a POSIX shell or for PowerShell, which also ends a string at a typographic quote."""
    if for_powershell:
        return "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", argument) + "'"
    return shlex.quote(argument)
