"""Errors in user input, as opposed to bugs."""

from collections.abc import Iterator
from contextlib import contextmanager


class UnitBoxError(ValueError):
    """Bad input. The message is one line that names the input and the cause."""


class FileError(UnitBoxError):
    """An error in one `source` among many."""

    def __init__(self, source: object, reason: str) -> None:
        super().__init__(source, reason)
        self.source, self.reason = str(source), reason

    def __str__(self) -> str:
        return f"{self.source}: {self.reason}"

    @classmethod
    def of(cls, source: object, error: BaseException) -> "FileError":
        return cls(source, format_exception_reason(error).removeprefix(f"{source}: "))


def format_exception_reason(error: BaseException) -> str:
    """Another library's exception, as part of a one-line message."""
    if isinstance(error, UnitBoxError):
        return str(error)
    text = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
    return text.splitlines()[0]


@contextmanager
def require_extra(extra: str, purpose: str) -> Iterator[None]:
    """Around imports: turn a missing optional library into the command that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UnitBoxError(
            f'{purpose} needs {error.name}: install unitbox with its {extra} extra, as in pip install ".[{extra}]"'
        ) from error
