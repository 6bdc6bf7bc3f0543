"""`detect_dataset`, on a real local Ray instance."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from support import (
    PORTRAIT,
    make_scenes,
    save_test_image,
    write_text,
    write_video,
)

from unitbox import Detector

SCRIPT = """
import json, os, sys
from unitbox.ray import detect_dataset
import psutil, ray

ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=10**8)
rows, killed = [], []
for row in detect_dataset(sys.argv[2:], landmarks=True).iter_rows():
    rows.append(row)
    if len(rows) == 3:
        killed = [p for p in psutil.Process().children(recursive=True) if "_Worker" in " ".join(p.cmdline())][:1]
        killed[0].kill()
detect_dataset(sys.argv[-1]).write_parquet(sys.argv[1])
report = [rows, len(killed), os.environ["RAY_USAGE_STATS_ENABLED"]]
print("ROWS", json.dumps(report, default=lambda value: value.tolist()))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="finds the worker by its process title")
def test_detect_dataset_gives_one_row_per_file_when_a_worker_is_killed(tmp_path):
    import pyarrow.parquet

    scenes = [pixels for pixels, _ in make_scenes(12).values()]
    paths = [save_test_image(tmp_path / "in" / f"{number}.png", scenes[number % 12]) for number in range(300)]
    bad, video = write_text(tmp_path / "in" / "bad.jpg", "no"), write_video(tmp_path / "a.mp4", [PORTRAIT] * 2)
    command = [sys.executable, "-c", SCRIPT, tmp_path / "table", tmp_path / "in", tmp_path / "gone.jpg", video]
    environment = {name: value for name, value in os.environ.items() if name != "RAY_USAGE_STATS_ENABLED"}
    output = subprocess.check_output(command, text=True, timeout=400, env=environment)
    rows, killed, reports = json.loads(output.split("ROWS ")[1].splitlines()[0])
    by_source = {row["source"]: row for row in rows}
    assert (len(rows), len(by_source), killed, reports) == (303, 303, 1, "0")
    assert (
        "not an image" in by_source[str(bad)]["error"]
        and by_source[str(tmp_path / "gone.jpg")]["error"] == "no such file"
    )
    assert [(face["frame"], face["id"]) for face in by_source[str(video)]["faces"]] == [(0, 1), (1, 1)]
    for path, faces in zip(paths[:12], Detector(landmarks=True).stream(paths[:12]), strict=True):
        actual = np.reshape([face["landmarks"] for face in by_source[str(path)]["faces"]], (-1, 5, 2))
        assert actual == pytest.approx(faces.landmarks, abs=0.01)
    assert pyarrow.parquet.read_table(tmp_path / "table")["width"].to_pylist() == [512]
