"""The output directories of a job. Each output belongs to one source, and only that source may replace it."""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from unitbox.detection.detector import Detector
from unitbox.errors import FileError, UnitBoxError
from unitbox.jobs.directory_kinds import KindChecker, check_own_kind
from unitbox.jobs.identity import SourceIdentity, compute_path_hash, identify_source
from unitbox.jobs.manifest import Manifest
from unitbox.jobs.migration import Version1Verifier, delete_version1_temporary_files
from unitbox.jobs.naming import assign_source_names, generate_numbered_names
from unitbox.jobs.options import COPY_KINDS, JobOptions
from unitbox.jobs.other_files import select_other_files
from unitbox.media.files import PathLike, get_file_status
from unitbox.media.sources import find_sources, make_absolute

JOB_OWNER = ""  # The owner of the outputs that belong to no source, such as data.yaml.


class OutputPaths:
    """Finds the sources, and gives each its name in `directories`, which maps a kind of output to its directory.

    The constructor only reads. It raises `UnitBoxError` if the job conflicts with what the directories hold.
    """

    def __init__(
        self,
        directories: Mapping[str, Path],
        source_arguments: Sequence[PathLike],
        options: JobOptions,
        detector: Detector,
    ) -> None:
        self._options = options
        self.manifests = {kind: Manifest(directory) for kind, directory in directories.items()}
        self._version1_verifier = Version1Verifier(detector, options, self.manifests)
        self._manifests_by_prefix = {
            f"{manifest.directory.resolve()}{os.sep}": manifest
            for manifest in self.manifests.values()
            if manifest.owners
        }
        self._resolved_directories: dict[Path, str] = {}
        is_output = self._is_output if self._manifests_by_prefix else None
        self.sources = find_sources(source_arguments, is_output, options.copy_other_files)
        self.other_files = select_other_files(self.sources) if options.copy_other_files else []
        self.root = None if options.root is None else make_absolute(options.root)
        files = [*self.sources.files, *self.other_files] if directories else []
        self.names = assign_source_names(files, self.sources.base_directories, self.root)
        self.folded_names = {name.casefold() for name in self.names.values()}
        self._input_file_ids = {_get_file_id(path) for path in self.names} - {None}
        self._reserved_paths: set[str] = set()
        self._reservation_lock = threading.Lock()
        self._kind_checker = KindChecker(self.manifests)
        self._check_inputs_are_not_outputs()
        self._verified_kinds = [
            kind for kind, manifest in self.manifests.items() if self._repeats_version1_job(manifest)
        ]
        self._kind_checker.check_directories(self._verified_kinds)
        self._check_names_are_available()

    @contextmanager
    def open_directories(self) -> Iterator[None]:
        """Register a run of the job in each directory, and record the directory's kind."""
        self._reserved_paths.clear()
        job_id = os.urandom(4).hex()
        with ExitStack() as stack:
            for kind, manifest in self.manifests.items():
                stack.enter_context(manifest.open_for_job(job_id))
                with manifest.lock():
                    if kind not in self._verified_kinds:
                        check_own_kind(kind, manifest)
                    if manifest.kind is None and manifest.records:
                        delete_version1_temporary_files(manifest.directory)
                    if manifest.kind != kind:
                        manifest.append(JOB_OWNER, "kind", kind)
            self._kind_checker.check_directories()  # Another job may have started since the first check.
            yield

    def identify_source(self, path: Path) -> SourceIdentity:
        """Return the identity of `path`, without reading it if a manifest shows that it is unchanged."""
        records = (manifest.records.get(self.names[path]) for manifest in self.manifests.values())
        return identify_source(path, next((record.identity for record in records if record), None))

    def is_input(self, path: Path) -> bool:
        return _get_file_id(path) in self._input_file_ids

    def check_owner(self, manifest: Manifest, path: Path, identity: SourceIdentity) -> None:
        """Raise `FileError` unless the source `path` may replace the outputs that are recorded under its name.

        The same content may do so from any path, since a data set can be moved. The same path with other content may
        be another photo, as on a reused memory card, so it requires `resume` if the recorded run succeeded.
        """
        name = self.names[path]
        if manifest.is_held_by_other_job(name):
            raise FileError(path, f"another running job is writing the outputs of {name} in {manifest.directory}")
        if self._options.overwrite or not manifest.has_outputs(name):
            return
        record = manifest.records[name]
        outputs = f"the outputs of {name} in {manifest.directory}"
        remedy = "pass --root to mirror more of the path, choose another directory, or pass --overwrite to replace them"
        if record.identity is None:
            if record.cache_key and not self._version1_verifier.is_owner(path, name, manifest):
                raise FileError(path, f"{outputs} come from an earlier release, possibly of another source; {remedy}")
        elif not identity.fingerprint or identity.fingerprint != record.identity.fingerprint:
            if identity.path_hash != record.identity.path_hash:
                raise FileError(path, f"{outputs} belong to another source; {remedy}")
            if record.cache_key and not self._options.resume:
                raise FileError(
                    path, f"its content has changed since {outputs} were written; --resume or --overwrite replaces them"
                )

    def reserve_path(self, kind: str, name: str, owner: str) -> tuple[Path, str]:
        """Return the path and the name of an output. The name is numbered if an input or this run already uses it."""
        manifest = self.manifests[kind]
        with self._reservation_lock:
            for candidate in generate_numbered_names(name):
                path = manifest.directory / candidate
                if str(path).casefold() not in self._reserved_paths and not self.is_input(path):
                    break
            self._reserved_paths.add(str(path).casefold())
        self._kind_checker.check_outside_blur_directories(kind, path.parent)
        with manifest.lock():
            self.check_replaceable(manifest, candidate, owner)
        return path, candidate

    def check_replaceable(self, manifest: Manifest, name: str, owner: str) -> None:
        path = manifest.directory / name
        recorded_owner = manifest.owners.get(name, owner)
        if recorded_owner != owner and manifest.is_held_by_other_job(recorded_owner):
            raise UnitBoxError(f"{path}: another running job is writing this file for {recorded_owner}")
        if self._options.overwrite or not os.path.lexists(path):
            return
        if recorded_owner != owner:
            raise UnitBoxError(f"{path}: output file belongs to {recorded_owner}; pass --overwrite to replace it")
        if not manifest.is_unmodified_output(name, full_check=True):
            raise UnitBoxError(
                f"{path}: output file exists and does not match the manifest {manifest.path}; "
                "pass --overwrite to replace it"
            )

    def _check_inputs_are_not_outputs(self) -> None:
        for kind in self.manifests.keys() & COPY_KINDS:
            for path, name in self.names.items():
                if (file_id := _get_file_id(self.manifests[kind].directory / name)) and file_id == _get_file_id(path):
                    raise UnitBoxError(f"{path}: is an input, and {kind} would overwrite it; choose another directory")

    def _check_names_are_available(self) -> None:
        """Refuse the whole job if a name belongs to a source at another path, so that two data sets do not mix."""
        for manifest in self.manifests.values():
            for path, name in self.names.items():
                record = manifest.records.get(name)
                if record and not (record.identity and record.identity.path_hash == compute_path_hash(path)):
                    try:
                        identity = identify_source(path)
                    except FileError:
                        continue  # It is reported when the job reaches it.
                    self.check_owner(manifest, path, identity)

    def _repeats_version1_job(self, manifest: Manifest) -> bool:
        """A cache key covers the job's kinds, so a match confirms the kind that a version 1 manifest lacks."""
        return manifest.kind is None and any(
            name in manifest.records and self._version1_verifier.has_matching_key(path, name, manifest)
            for path, name in self.names.items()
        )

    def _is_output(self, path: Path) -> bool:
        if path.parent not in self._resolved_directories:
            self._resolved_directories[path.parent] = os.path.realpath(path.parent)
        resolved = os.path.join(self._resolved_directories[path.parent], path.name)  # noqa: PTH118
        return any(
            manifest.is_unmodified_output(resolved.removeprefix(prefix).replace(os.sep, "/"))
            for prefix, manifest in self._manifests_by_prefix.items()
            if resolved.startswith(prefix)
        )


def _get_file_id(path: Path) -> tuple[int, int] | None:
    return (status := get_file_status(path)) and (status.st_dev, status.st_ino)
