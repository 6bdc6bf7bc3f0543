"""Detection on several machines, through Ray Data."""

import os
from collections.abc import Iterable
from typing import Any

from unitbox.detection.detector import Detector
from unitbox.errors import FileError, UnitBoxError, require_extra
from unitbox.faces import FACE_FIELDS, FaceField
from unitbox.jobs import detect_files
from unitbox.media.files import PathLike
from unitbox.media.sources import find_sources, make_absolute

os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")

with require_extra("ray", "unitbox.ray"):
    import pyarrow as pa
    import ray

_MAX_FILES_PER_TASK = 256
_MIN_TASK_COUNT = 64


def _get_arrow_type(field: FaceField) -> pa.DataType:
    arrow_type = pa.from_numpy_dtype(field.dtype)
    for _ in field.shape:
        arrow_type = pa.list_(arrow_type)
    return arrow_type


_FACE_TYPES = {field.key: _get_arrow_type(field) for field in FACE_FIELDS if field.key != "hidden"}
_FACES_TYPE = pa.list_(pa.struct({**_FACE_TYPES, "frame": pa.int32(), "time": pa.float64()}))
SCHEMA = pa.schema(
    {"source": pa.string(), "width": pa.int32(), "height": pa.int32(), "faces": _FACES_TYPE, "error": pa.string()}
)


def detect_dataset(paths: PathLike | Iterable[PathLike], **detector_options: Any) -> "ray.data.Dataset":
    """Return a row of `SCHEMA` per file, in any order. Every worker must see the files under the same paths.

    The options are `Detector`'s. Each worker has one core unless `threads` says otherwise, and a GPU with `device`.
    """
    options = {**detector_options, "threads": detector_options.get("threads") or 1}
    for name in ("model", "landmarks"):
        if isinstance(options.get(name), str | os.PathLike):
            options[name] = make_absolute(options[name])
    on_gpu = str(options.get("device")).startswith("cuda")
    if not on_gpu:
        Detector(**options)  # Raises once for an invalid option, instead of in every worker.
    sources = find_sources([paths] if isinstance(paths, str | os.PathLike) else paths)
    # Paths are stored as bytes, because a file name need not be valid Unicode.
    rows: list[dict[str, Any]] = [{"path": os.fsencode(make_absolute(path))} for path in sources.files]
    rows += [{"path": os.fsencode(error.source), "error": error.reason} for error in sources.errors]
    if not rows:
        raise UnitBoxError("paths is empty")
    files = pa.Table.from_pylist(rows, pa.schema({"path": pa.binary(), "error": pa.string()}))
    block_size = min(_MAX_FILES_PER_TASK, max(1, len(rows) // _MIN_TASK_COUNT))
    dataset = ray.data.from_arrow([files.slice(start, block_size) for start in range(0, len(rows), block_size)])
    resource, amount_per_worker = ("GPU", 1) if on_gpu else ("CPU", options["threads"])
    worker_count = max(1, min(len(rows), int(ray.cluster_resources().get(resource, 0) // amount_per_worker)))
    return dataset.map_batches(
        _Worker,
        fn_constructor_args=(options,),
        batch_size=None,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(min_size=1, initial_size=worker_count),
        num_cpus=options["threads"],
        num_gpus=int(on_gpu),
    )


class _Worker:
    def __init__(self, options: dict[str, Any]) -> None:
        import cv2

        cv2.setNumThreads(1)  # The worker process runs nothing else.
        self._detector = Detector(**options)

    def __call__(self, files: pa.Table) -> pa.Table:
        errors = {os.fsdecode(row["path"]): row["error"] for row in files.to_pylist()}
        rows: dict[str, dict[str, Any]] = {name: {"error": error} for name, error in errors.items()}
        for outcome in detect_files(self._detector, [name for name, error in errors.items() if error is None]):
            if isinstance(outcome, FileError):
                rows[outcome.source] = {"error": _escape_surrogates(outcome.reason)}
            else:
                line, row = outcome.to_dict(), rows[str(outcome.source)]
                row |= {"width": line["width"], "height": line["height"]}
                frame_position = {"frame": outcome.frame, "time": outcome.time}
                row.setdefault("faces", []).extend(face | frame_position for face in line["faces"])
        return pa.Table.from_pylist([{"source": _escape_surrogates(name), **row} for name, row in rows.items()], SCHEMA)


def _escape_surrogates(name: str) -> str:
    return name.encode(errors="backslashreplace").decode()
