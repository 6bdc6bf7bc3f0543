"""The manifest of an output directory: its kind, the files that were written there, and the source that owns each.

It is an append-only log, so it stays valid if a job is killed. Concurrent jobs append to it under a file lock.
"""

import os
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from unitbox.errors import UnitBoxError, format_exception_reason
from unitbox.jobs import locks
from unitbox.jobs.identity import SourceIdentity
from unitbox.jobs.manifest_format import MANIFEST_NAME, Entry, compute_checksum, read_entries
from unitbox.media.files import compute_fingerprint, get_file_status, get_partial_file_pattern, write_atomically

_MAX_RUNS_PER_SOURCE = 2  # On average. Above it, most of the log is superseded.


@dataclass(slots=True)
class SourceRecord:
    """The last run of one source, whose lines lie between the byte offsets `start` and `end`.

    `identity` is None in a version 1 record. `cache_key` and `completed_start` belong to the last run that succeeded.
    """

    identity: SourceIdentity | None = None
    job_id: str = ""
    start: int = 0
    end: int | None = None
    cache_key: str | None = None
    completed_start: int = 0
    output_names: set[str] = field(default_factory=set)


class Manifest:
    """An index of the log. Reading needs no lock; `append` must be called inside `open_for_job` and `lock`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.path = directory / MANIFEST_NAME
        self.job_id = ""
        self._thread_lock = threading.Lock()
        self._file: IO[bytes]
        self._reset_index(None)
        self.refresh()

    def refresh(self) -> None:
        """Index the lines that other jobs have appended, or all lines if the file was replaced."""
        status = get_file_status(self.path)
        if status is None or status.st_ino != self._inode or status.st_size < self._offset:
            self._reset_index(status.st_ino if status else None)
        for entry, end in read_entries(self.path, self._offset):
            self._index_entry(entry, end)

    def is_unmodified_output(self, name: str, full_check: bool = False) -> bool:
        """Test the checksum of the file `name`, and with `full_check` its fingerprint too, which reads all of it."""
        if name not in self._versions:
            return False
        path = self.directory / name
        fingerprints = self._versions[name].get(compute_checksum(path))
        if fingerprints is None:
            return False
        return not full_check or not fingerprints or compute_fingerprint(path) in fingerprints

    def has_outputs(self, source: str | None = None) -> bool:
        """Return whether any recorded file of `source`, or of any source, still exists."""
        names = self.owners if source is None else self.get_owned_names(source)
        return any(os.path.lexists(self.directory / name) for name in names)

    def get_owned_names(self, source: str) -> list[str]:
        names = list(self.records[source].output_names) if source in self.records else []
        return [name for name in names if self.owners.get(name) == source]

    def is_complete(self, source: str, cache_key: str) -> bool:
        record = self.records.get(source)
        if record is None or record.end is None or record.cache_key != cache_key:
            return False
        names = self.get_owned_names(source)
        return len(names) == len(record.output_names) and all(map(self.is_unmodified_output, names))

    def is_held_by_other_job(self, source: str) -> bool:
        record = self.records.get(source)
        if record is None or record.end is not None or record.job_id in ("", self.job_id):
            return False
        return locks.is_job_running(self.directory, record.job_id)

    def has_other_running_jobs(self) -> bool:
        job_ids = locks.list_job_ids(self.directory)
        return any(locks.is_job_running(self.directory, job_id) for job_id in job_ids if job_id != self.job_id)

    def read_results(self, source: str) -> Iterator[dict[str, Any]]:
        record = self.records[source]
        for entry, _ in read_entries(self.path, record.start, record.end or 0):
            if entry and entry.source == source and entry.event == "result":
                yield entry.value

    @contextmanager
    def open_for_job(self, job_id: str) -> Iterator[None]:
        """Register the job, delete the temporary files of killed jobs, and compact the log if no other job runs."""
        self.job_id = job_id
        with ExitStack() as stack:
            with self._translate_os_errors():
                self.directory.mkdir(parents=True, exist_ok=True)
                self._file = self.path.open("ab", buffering=0)
            stack.callback(lambda: self._file.close())
            with self.lock():
                self._delete_files_of_killed_jobs()
                stack.enter_context(locks.hold_job_lock(self.directory, job_id))
                # Windows cannot replace an open file.
                if (
                    os.name != "nt"
                    and self._run_count > _MAX_RUNS_PER_SOURCE * len(self.records)
                    and not self.has_other_running_jobs()
                ):
                    self._compact_log()
            yield

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Exclude other threads and jobs, and bring the index up to date."""
        with self._thread_lock, self._translate_os_errors():
            try:
                locks.acquire_lock(self._file)
                while not os.path.samestat(status := os.fstat(self._file.fileno()), self.path.stat()):
                    self._file.close()  # Compaction has replaced the file.
                    self._file = self.path.open("ab", buffering=0)
                    locks.acquire_lock(self._file)
                if (status.st_ino, status.st_size) != (self._inode, self._offset):
                    self.refresh()
                    if status.st_size > self._offset:
                        self._file.write(b"\n")  # Terminates a line that a full disk or a kill has truncated.
                        self.refresh()
                yield
            finally:
                if not self._file.closed:
                    locks.release_lock(self._file)

    def append(self, source: str, event: str, value: Any) -> None:
        entry = Entry(source, event, value)
        remaining = line = entry.encode()
        while remaining:  # After a short write, the next one raises the cause.
            remaining = remaining[self._file.write(remaining) :]
        self._index_entry(entry, self._offset + len(line))

    def _reset_index(self, inode: int | None) -> None:
        self.kind: str | None = None
        self.records: dict[str, SourceRecord] = defaultdict(SourceRecord)
        self.owners: dict[str, str] = {}
        # By output name and checksum, the fingerprints. After a kill, a file may have any recorded version.
        self._versions: dict[str, dict[int | None, list[str]]] = {}
        self._inode = inode
        self._offset = self._run_count = 0

    def _index_entry(self, entry: Entry | None, end: int) -> None:
        match entry:
            case (_, "kind", kind):
                self.kind = kind
            case (source, "begin", value):
                record = self.records[source]
                record.start, record.end = self._offset, None
                self._run_count += 1
                record.job_id, record.identity = (value[0], SourceIdentity(*value[1:])) if value else ("", None)
            case (source, "file", [name, checksum, *fingerprints]):
                self._versions.setdefault(name, {}).setdefault(checksum, []).extend(fingerprints)
                self.owners[name] = source
                self.records[source].output_names.add(name)
            case (source, "gone", name):
                self.records[source].output_names.discard(name)
                if self.owners.get(name) == source:
                    del self.owners[name], self._versions[name]
            case (source, "done", cache_key):
                record = self.records[source]
                record.end, record.cache_key, record.completed_start = end, cache_key, record.start
        self._offset = end

    def _delete_files_of_killed_jobs(self) -> None:
        for job_id in locks.list_job_ids(self.directory):
            if not locks.is_job_running(self.directory, job_id):
                for path in self.directory.rglob(get_partial_file_pattern(job_id)):
                    path.unlink(missing_ok=True)
                locks.get_lock_path(self.directory, job_id).unlink(missing_ok=True)

    def _compact_log(self) -> None:
        """Drop the lines that later runs have superseded."""
        with write_atomically(self.path, name_prefix=self.job_id) as temporary, temporary.open("wb") as file:
            file.writelines(entry.encode() for entry in self._read_live_entries())

    def _read_live_entries(self) -> Iterator[Entry]:
        for entry, end in read_entries(self.path):
            if entry is not None:
                record = self.records.get(entry.source) or SourceRecord()
                if entry.event == "kind" or end > (record.start if entry.event == "result" else record.completed_start):
                    yield entry

    @contextmanager
    def _translate_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UnitBoxError(f"{self.directory}: cannot be written: {format_exception_reason(error)}") from error
