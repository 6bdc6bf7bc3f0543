"""Advisory locks between jobs that share an output directory. The system releases them when a process is killed."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

if sys.platform != "win32":  # There, jobs are not locked against each other.
    import fcntl

_LOCK_FILE_PREFIX = ".unitbox-job-"


def acquire_lock(file: IO[bytes], blocking: bool = True) -> bool:
    """Take an exclusive lock on `file`. Return False if `blocking` is false and another open file holds the lock."""
    if sys.platform != "win32":
        try:
            fcntl.flock(file, fcntl.LOCK_EX if blocking else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # Any other error means a file system without locks, where a single job must work.
            return not isinstance(error, BlockingIOError)
    return True


def release_lock(file: IO[bytes]) -> None:
    if sys.platform != "win32":
        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_UN)


def get_lock_path(directory: Path, job_id: str) -> Path:
    return directory / f"{_LOCK_FILE_PREFIX}{job_id}"


@contextmanager
def hold_job_lock(directory: Path, job_id: str) -> Iterator[None]:
    """Mark the job `job_id` as running in `directory`. If it is killed, its lock file remains, unlocked."""
    path = get_lock_path(directory, job_id)
    try:
        with path.open("wb") as file:
            acquire_lock(file)
            yield
    finally:
        with suppress(OSError):
            path.unlink()


def is_job_running(directory: Path, job_id: str) -> bool:
    try:
        with get_lock_path(directory, job_id).open("rb+") as file:
            return not acquire_lock(file, blocking=False)
    except OSError as error:
        return isinstance(error, PermissionError)  # Another user's job cannot be tested, so its files must stay.


def list_job_ids(directory: Path) -> list[str]:
    """Return the id of each running or killed job that has a lock file in `directory`."""
    paths = directory.glob(_LOCK_FILE_PREFIX + "[0-9a-f]" * 8)
    return [path.name.removeprefix(_LOCK_FILE_PREFIX) for path in paths]
