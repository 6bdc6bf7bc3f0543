"""Translating PyAV's exceptions."""

from collections.abc import Iterator
from contextlib import contextmanager

import av

from unitbox.errors import UnitBoxError, format_exception_reason


@contextmanager
def translate_av_errors(prefix: object) -> Iterator[None]:
    """Raise PyAV's exceptions as `UnitBoxError`, with a message that starts with `prefix`."""
    try:
        yield
    except UnitBoxError:
        raise
    except (av.FFmpegError, ValueError) as error:
        raise UnitBoxError(f"{prefix}: {format_exception_reason(error)}") from error
