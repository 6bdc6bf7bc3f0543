"""The outputs of one source, and their entries in the manifests."""

import itertools
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from unitbox.jobs.manifest import Manifest
from unitbox.jobs.manifest_format import compute_checksum
from unitbox.jobs.naming import generate_numbered_names
from unitbox.jobs.output_paths import JOB_OWNER, OutputPaths
from unitbox.jobs.results import Result
from unitbox.media.files import compute_fingerprint, write_atomically


class JobOutputs:
    """Implements `SourceOutputs` for the files that belong to the whole job."""

    def __init__(self, output_paths: OutputPaths, name: str = JOB_OWNER, fingerprint: str = "") -> None:
        self._output_paths = output_paths
        self.name = name
        self.fingerprint = fingerprint
        self._written_paths: set[Path] = set()

    def get_output_name(self, added_suffix: str) -> PurePosixPath:
        used_names = self._output_paths.folded_names if added_suffix else ()
        names = generate_numbered_names(self.name + added_suffix)
        return PurePosixPath(next(name for name in names if name.casefold() not in used_names))

    @contextmanager
    def write_atomically(self, kind: str, name: str | PurePosixPath) -> Iterator[tuple[Path, Path]]:
        manifest = self._output_paths.manifests[kind]
        path, name = self._output_paths.reserve_path(kind, str(name), self.name)
        with write_atomically(path, name_prefix=manifest.job_id) as temporary:
            yield path, temporary
            # Recorded before the rename, so that the manifest knows whichever version a kill leaves at `path`.
            value = [name, compute_checksum(temporary), compute_fingerprint(temporary)]
            with manifest.lock():
                self._output_paths.check_replaceable(manifest, name, self.name)
                manifest.append(self.name, "file", value)
        self._written_paths.add(path)


class RecordedOutputs(JobOutputs):
    """Implements `SourceOutputs` for one run of the source `path`, in the directories of `kinds`.

    The first of those directories stores the results, which `resume` reports again.
    """

    def __init__(self, output_paths: OutputPaths, path: Path, kinds: Collection[str], settings_hash: str) -> None:
        self._path = path
        self.identity = output_paths.identify_source(path)
        super().__init__(output_paths, output_paths.names.get(path, ""), self.identity.fingerprint)
        self._manifests = [output_paths.manifests[kind] for kind in kinds]
        self._cache_key = settings_hash + self.fingerprint

    def is_complete(self) -> bool:
        """Return whether an earlier run with the same content and settings left all its outputs."""
        return bool(self.fingerprint) and all(
            manifest.is_complete(self.name, self._cache_key) for manifest in self._manifests
        )

    def read_cached_results(self) -> Iterator[Result]:
        directories = self._get_directories()
        records: Iterator[Any] = itertools.chain(self._manifests[0].read_results(self.name), [None])
        for record, next_record in itertools.pairwise(records):
            result = Result.from_record(record, self._path, self.fingerprint, directories)
            yield result if next_record is None else replace(result, is_last=False)

    def begin_run(self) -> None:
        """Take ownership of the source's name, or raise `FileError`. Its earlier run no longer counts as complete."""
        for manifest in self._manifests[1:]:  # A refusal by a later directory must leave the first one as it was.
            with manifest.lock():
                self._output_paths.check_owner(manifest, self._path, self.identity)
        for manifest in self._manifests:
            with manifest.lock():
                self._output_paths.check_owner(manifest, self._path, self.identity)
                manifest.append(self.name, "begin", [manifest.job_id, *self.identity])

    def record_result(self, result: Result) -> None:
        if self._manifests:
            record = result.to_record(self._get_directories())
            with self._manifests[0].lock():
                self._manifests[0].append(self.name, "result", record)

    def finish_run(self) -> None:
        """Delete the outputs that only earlier runs of this source wrote, and mark the source as complete."""
        for manifest in self._manifests:
            with manifest.lock():
                for name in list(manifest.records[self.name].output_names):
                    if manifest.directory / name not in self._written_paths:
                        self._delete_stale_output(manifest, name)
                manifest.append(self.name, "done", self._cache_key)

    def _delete_stale_output(self, manifest: Manifest, name: str) -> None:
        path = manifest.directory / name
        if (
            manifest.owners.get(name) == self.name
            and not self._output_paths.is_input(path)
            and manifest.is_unmodified_output(name, full_check=True)
        ):
            path.unlink()
            if path.parent != manifest.directory:
                with suppress(OSError):  # It has other files.
                    path.parent.rmdir()
        manifest.append(self.name, "gone", name)

    def _get_directories(self) -> dict[str, Path]:
        return {kind: manifest.directory for kind, manifest in self._output_paths.manifests.items()}
