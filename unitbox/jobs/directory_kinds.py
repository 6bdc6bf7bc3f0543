"""Each output directory has one kind, and no other kind of output lies inside a `blur` directory."""

import itertools
import os
from collections.abc import Collection, Mapping
from pathlib import Path

from unitbox.errors import UnitBoxError
from unitbox.jobs.manifest import Manifest
from unitbox.jobs.manifest_format import MANIFEST_NAME
from unitbox.jobs.migration import infer_kinds


class KindChecker:
    """Checks a job's `manifests`, by kind, against each other and against the directories of other jobs."""

    def __init__(self, manifests: Mapping[str, Manifest]) -> None:
        self._manifests = manifests
        self._directories = {kind: manifest.directory.resolve() for kind, manifest in manifests.items()}
        self._checked_directories: set[Path] = set()

    def check_directories(self, verified_kinds: Collection[str] = ()) -> None:
        """Raise `UnitBoxError` on a conflict. The directories of `verified_kinds` are known to have those kinds."""
        self._checked_directories.clear()
        for kind, manifest in self._manifests.items():
            self.check_outside_blur_directories(kind, manifest.directory)
        for kind, other_kind in itertools.combinations(self._directories, 2):
            if self._directories[kind] == self._directories[other_kind]:
                raise UnitBoxError(f"{self._directories[kind]}: {kind} and {other_kind} need separate directories")
        for kind, manifest in self._manifests.items():
            if kind not in verified_kinds:
                check_own_kind(kind, manifest)
        if "blur" in self._manifests:
            _check_subdirectories(self._manifests["blur"].directory)

    def check_outside_blur_directories(self, kind: str, directory: Path) -> None:
        """Raise `UnitBoxError` if `kind` shows faces and `directory` is a blur directory or lies inside one."""
        if kind == "blur" or directory in self._checked_directories:
            return
        resolved = directory.resolve()
        for ancestor in (resolved, *resolved.parents):
            if ancestor in self._directories.values():
                is_blur_directory = ancestor == self._directories.get("blur")
            else:
                is_blur_directory = ancestor not in self._checked_directories and "blur" in get_kinds(
                    Manifest(ancestor)
                )
            if is_blur_directory:
                raise UnitBoxError(
                    f"{directory}: {kind} shows faces, so it must not be written inside the blur directory {ancestor}"
                )
        self._checked_directories.update((directory, *resolved.parents))


def get_kinds(manifest: Manifest) -> set[str]:
    """Return the directory's recorded or inferred kinds. It has none once its outputs are deleted."""
    if manifest.kind is None:
        return infer_kinds(manifest) if manifest.has_outputs() else set()
    return {manifest.kind} if manifest.has_outputs() or manifest.has_other_running_jobs() else set()


def check_own_kind(kind: str, manifest: Manifest) -> None:
    if manifest.kind != kind and (kinds := get_kinds(manifest)) and kind not in kinds:
        recorded = " or ".join(sorted(kinds))
        reason = "a directory has one kind of output"
        if "blur" in (kind, recorded):
            reason = f"{recorded if kind == 'blur' else kind} shows faces"
        raise UnitBoxError(
            f"{manifest.directory}: holds {recorded} outputs according to {manifest.path}, and {reason}; "
            f"choose another directory for {kind}"
        )


def _check_subdirectories(blur_directory: Path) -> None:
    for directory, _, file_names in itertools.islice(os.walk(blur_directory), 1, None):
        if MANIFEST_NAME in file_names and (kinds := get_kinds(Manifest(Path(directory))) - {"blur"}):
            raise UnitBoxError(
                f"{directory}: {' or '.join(sorted(kinds))} shows faces, so it must not be inside the blur directory "
                f"{blur_directory}; move it, or choose another directory for blur"
            )
