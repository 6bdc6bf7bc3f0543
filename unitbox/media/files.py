"""Reading, fingerprinting, listing and atomically writing files."""

import hashlib
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from unitbox.errors import FileError, UnitBoxError, format_exception_reason

PathLike = str | os.PathLike[str]
_TEMPORARY_NAME_DIGITS = 16
_FINGERPRINT_BLOCK_BYTES = 2**16
_FINGERPRINT_BLOCK_COUNT = 256


def get_partial_file_pattern(name_prefix: str = "") -> str:
    """Return a glob pattern for the temporary files that `write_atomically` creates with `name_prefix`."""
    return f".{name_prefix}{'[0-9a-f]' * (_TEMPORARY_NAME_DIGITS - len(name_prefix))}.partial"


PARTIAL_FILES = get_partial_file_pattern()


def read_bytes(path: PathLike) -> bytes:
    try:
        return Path(path).read_bytes()
    except (OSError, ValueError) as error:
        raise FileError(path, format_exception_reason(error)) from error


def read_text(path: PathLike) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UnitBoxError(f"{path}: not UTF-8 text; save it as UTF-8") from error


def get_file_status(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except OSError:
        return None


def compute_fingerprint(path: PathLike) -> str:
    """Return a hash of the content of the regular file at `path`, independent of its name and modification time.

    A file of up to 16 MiB is hashed whole. For a larger one, the hash covers the size and 256 evenly spaced blocks of
    64 KiB, including the first and the last. Saved faces and manifests store the result, so it must never change.
    """
    try:
        status = os.stat(path)  # noqa: PTH116
        if not stat.S_ISREG(status.st_mode):  # Opening a pipe would block.
            raise FileError(path, "not a regular file")
        digest = hashlib.sha256(status.st_size.to_bytes(8))
        with open(path, "rb") as file:  # noqa: PTH123
            if status.st_size <= _FINGERPRINT_BLOCK_COUNT * _FINGERPRINT_BLOCK_BYTES:
                digest.update(file.read(status.st_size))
            else:
                for index in range(_FINGERPRINT_BLOCK_COUNT):
                    file.seek((status.st_size - _FINGERPRINT_BLOCK_BYTES) * index // (_FINGERPRINT_BLOCK_COUNT - 1))
                    digest.update(file.read(_FINGERPRINT_BLOCK_BYTES))
    except (OSError, ValueError) as error:
        raise FileError.of(path, error) from error
    # The prefix keeps pandas and spreadsheets from parsing an all-digit hash as a number.
    return f"f{digest.hexdigest()[:23]}"


@contextmanager
def write_atomically(path: PathLike, *, durable: bool = False, name_prefix: str = "") -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `path` if the block succeeds. If `durable`, fsync it first.

    The temporary name is random, except for the hexadecimal digits `name_prefix`.
    """
    path = Path(path)
    digits = name_prefix + os.urandom(_TEMPORARY_NAME_DIGITS).hex()
    temporary = path.with_name(f".{digits[:_TEMPORARY_NAME_DIGITS]}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        if durable:
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise UnitBoxError(f"{path}: cannot be written: {format_exception_reason(error)}") from error
    finally:
        with suppress(OSError):
            temporary.unlink()


def write_file(path: PathLike, content: bytes | str, *, durable: bool = False) -> None:
    with write_atomically(path, durable=durable) as temporary:
        temporary.write_bytes(content.encode() if isinstance(content, str) else content)


def _raise_error(error: FileError) -> None:
    raise error


def walk_visible_files(root: Path, on_error: Callable[[FileError], None] = _raise_error) -> Iterator[Path]:
    """Yield the files below `root` in name order, except hidden ones. Symbolic links are followed, except in cycles.

    An entry that is neither a readable directory nor a regular file goes to `on_error`: opening a pipe would block.
    """

    def walk_directory(directory: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
        if (resolved := directory.resolve()) in ancestors:
            return
        try:
            entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
        except OSError as error:
            on_error(FileError.of(directory, error))
            return
        for entry in (entry for entry in entries if not entry.name.startswith(".")):
            path = directory / entry.name
            try:
                is_directory = entry.is_dir()
                if not (is_directory or entry.is_file()):
                    entry.stat()  # Raises for a dangling symbolic link.
                    on_error(FileError(path, "not a regular file"))
                    continue
            except OSError as error:
                on_error(FileError.of(path, error))
                continue
            if is_directory:
                yield from walk_directory(path, ancestors | {resolved})
            else:
                yield path

    return walk_directory(root, frozenset())
