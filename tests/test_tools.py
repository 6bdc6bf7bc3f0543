"""The scripts in tools/, on minimal inputs."""

import importlib
import re
import runpy
import sys
from pathlib import Path

import cv2
import numpy as np
import onnx
import onnx.parser
import pytest
from support import (
    PORTRAIT,
    make_scenes,
    save_test_image,
    write_fddb,
    write_video,
    write_wider,
    write_wider_truth,
)

TOOLS = Path(__file__).parents[1] / "tools"
SCRIPTS = sorted(TOOLS.rglob("*.py"))


@pytest.fixture
def run_tool(monkeypatch, capsys):
    for directory in {script.parent for script in SCRIPTS}:
        monkeypatch.syspath_prepend(directory)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        threads = cv2.getNumThreads()
        importlib.import_module(name).main()
        cv2.setNumThreads(threads)
        return capsys.readouterr().out

    return run


def test_thresholds_reports_recall_and_false_positives(run_tool, tmp_path):
    write_wider(tmp_path, make_scenes(2), "val")
    write_wider_truth(tmp_path, make_scenes(2))
    save_test_image(tmp_path / "free" / "blank.jpg", PORTRAIT * 0)
    save_test_image(tmp_path / "free" / "face.jpg", PORTRAIT)
    _, recalls, false_positives, _ = run_tool(
        "thresholds", "--wider", tmp_path, "--face-free", tmp_path / "free"
    ).splitlines()
    assert recalls.split(" | ")[1] == "100.0%"
    assert false_positives.count("50.0%") == 6


def test_device_benchmark_runs_on_cpu(run_tool):
    output = run_tool("devices", "--device", "cpu", "--seconds", 0.01, "--images", 2, "--models", "lite")
    assert "lite: 1 faces, lowest IoU with the CPU's boxes 1.000" in output and output.count("images/s") == 4


@pytest.fixture
def rivals(tmp_path):
    """Write stub models with YuNet's inputs and outputs, which detect a face in the brightest cells."""
    nodes, outputs = [], []
    for stride in (8, 16, 32):
        nodes.append(
            f"p{stride} = AveragePool <kernel_shape = [{stride}, {stride}], strides = [{stride}, {stride}]> (input)"
        )
        for name, channels in {"cls": 1, "obj": 1, "bbox": 4, "kps": 10}.items():
            output_name = f"{name}_{stride}"
            nodes += [
                f"c{output_name} = Conv (p{stride}, w{name})",
                f"t{output_name} = Transpose <perm = [0, 2, 3, 1]> (c{output_name})",
            ]
            nodes.append(f"{output_name} = Reshape (t{output_name}, s{name})")
            outputs.append(f"float[1, n{output_name}, {channels}] {output_name}")
    graph = f"g (float[1, 3, h, w] input) => ({', '.join(outputs)}) {{{' '.join(nodes)}}}"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 11]> {graph}')
    for name, channels in {"cls": 1, "obj": 1, "bbox": 4, "kps": 10}.items():
        arrays = {
            f"w{name}": np.full((channels, 3, 1, 1), 1 / 850, np.float32),
            f"s{name}": np.array([1, -1, channels]),
        }
        model.graph.initializer.extend(onnx.numpy_helper.from_array(value, key) for key, value in arrays.items())
    for size in "ns":
        onnx.save(model, tmp_path / f"yunet_{size}_dynamic.onnx")
    return ["--rivals", tmp_path]


def test_accuracy_benchmarks_run(run_tool, rivals, tmp_path):
    write_wider(tmp_path, make_scenes(2), "val")
    write_wider_truth(tmp_path, make_scenes(2))
    write_fddb(tmp_path, range(1, 11), images=2)
    output = run_tool("accuracy_and_time", "--wider", tmp_path, "--fddb", tmp_path, "--out", tmp_path, *rivals)
    assert "YuNet-n, ONNX Runtime never matches us" in output and (tmp_path / "benchmark.png").exists()
    assert "blur: clear 100.0% of 2" in run_tool("robustness", "--wider", tmp_path, "--every", 1, "--turn-every", 1)


def test_speed_benchmarks_run(run_tool, rivals, tmp_path):
    photo, clip = save_test_image(tmp_path / "x.jpg"), write_video(tmp_path / "a.mp4", [PORTRAIT[:240, :320] // 2] * 2)
    assert "512x512" in run_tool("jpeg", photo, "--rounds", 1, *rivals)
    assert "a.mp4: boxes" in run_tool("features", clip, "--rounds", 1)
    assert "1080p" in run_tool("frames", clip, *rivals)
    assert "| thumbnail |" in run_tool(
        "files", "--photo", photo, "--work", tmp_path, "--cases", "thumbnail", "--outputs", "blur", *rivals
    )
    assert "a face shows in 0 frames" in run_tool("anonymising", clip, "--work", tmp_path, "--deface", "", *rivals)


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_every_script_starts(run_tool, script, capsys, monkeypatch, rivals, tmp_path):
    """A script prints its usage. A module without an entry point must import, and be imported by another tool."""
    if script.stem == "opencv_script":  # It has no argument parser, whose import would count in its timing.
        image_path = save_test_image(tmp_path / "x.jpg", PORTRAIT[:64, :64])
        monkeypatch.setattr(sys, "argv", [script.name, str(tmp_path / "yunet_s_dynamic.onnx"), "64", str(image_path)])
        runpy.run_path(str(script), run_name="__main__")
        assert capsys.readouterr().out.startswith("x.jpg [")
    elif '__name__ == "__main__"' in script.read_text("utf-8"):
        monkeypatch.setattr(sys, "argv", [script.name, "--help"])
        with pytest.raises(SystemExit, match=r"^0$"):
            runpy.run_path(str(script), run_name="__main__")
        assert capsys.readouterr().out.startswith("usage: ")
    else:
        importlib.import_module(script.stem)
        sources = "".join(path.read_text("utf-8") for path in script.parent.glob("*.py"))
        assert re.search(rf"(?m)^(from|import) {script.stem}\b", sources)
