import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    PORTRAIT,
    assert_cli_error,
    make_scenes,
    run_cli,
    run_cli_boxes,
    run_cli_json,
    save_test_image,
    write_text,
    write_yolo,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from training_support import build_train_arguments

from unitbox import read_image
from unitbox.datasets import read_evaluation_split, read_splits, read_training_splits
from unitbox.media.sources import SAMPLE
from unitbox.metadata import BUNDLED_CHECKPOINT
from unitbox.networks import Lite
from unitbox.nn.checkpoints import load_checkpoint, load_tensors, save_checkpoint
from unitbox.training import train
from unitbox.training.recipe import load_recipe
from unitbox.training.run_directory import RunDirectory
from unitbox.training.step import TrainStep
from unitbox.training.tasks import DetectionTask

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--local-addr", "127.0.0.1"]
TORCHRUN += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
LOOPBACK_ENVIRONMENT = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONWARNINGS": "error::FutureWarning"}
# Scripts that run the command many times fork for each, so that they import PyTorch once.
FORK_PRELUDE = """
import os, random, signal, sys, time
import torch._dynamo, unitbox.training, unitbox.training.data.photometric
from unitbox.cli import main
"""
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's signals and loopback")


def run_training(data, output_directory, steps, *options):
    return run_cli(*build_train_arguments(data, output_directory, steps, *options))


def read_saved_step(run_directory):
    saved = RunDirectory(run_directory).load_run()
    return saved.state.step if saved else -1


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def wait_for_step(process, run_directory, step):
    deadline = time.monotonic() + 120
    while read_saved_step(run_directory) < step:
        if time.monotonic() > deadline:
            process.terminate()
        assert process.poll() is None and time.monotonic() < deadline + 1
        time.sleep(0.2)


@pytest.fixture
def interrupt_first_step(monkeypatch):
    """Make the next run receive SIGINT during its first step."""
    run_step = TrainStep.run

    def interrupt_and_run(self, *arguments):
        monkeypatch.setattr(TrainStep, "run", run_step)
        signal.raise_signal(signal.SIGINT)
        return run_step(self, *arguments)

    monkeypatch.setattr(TrainStep, "run", interrupt_and_run)


def test_run_writes_directory_and_is_not_overwritten(own_labels, tmp_path):
    result = run_training(own_labels, tmp_path, 4, "learning_rate=1e-4", "--export")
    assert result.exit_code == 0
    assert "training: 9 images (1 without faces), 16 faces" in result.stderr
    labels = [line.split(":")[0] for line in result.stdout.splitlines()]
    assert labels == ["before", "after", "change", "verdict", "model"]
    assert load_recipe(tmp_path / "recipe.yaml").learning_rate == 1e-4
    assert len(run_cli_boxes(SAMPLE, "--model", tmp_path / "best.onnx")) == 1
    tags = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Tags()
    assert {"loss/box", "loss/confidence", "learning_rate", "validation/ap50"} < set(tags["scalars"])
    assert "heatmaps/0" in tags["images"]

    files = read_files(tmp_path)
    assert {"samples.jpg", "best.safetensors", "last.safetensors", "state.safetensors"} < {path.name for path in files}
    assert_cli_error(run_training(own_labels, tmp_path, 4), "--resume")
    assert_cli_error(run_training(own_labels, tmp_path, 4, "--resume"), "learning_rate=0.0001")
    repeated = run_cli("train", tmp_path / "recipe.yaml", "--data", own_labels, "--out", tmp_path, "--resume")
    assert (repeated.exit_code, repeated.stdout) == (0, result.stdout)
    assert read_files(tmp_path) == files


@pytest.mark.slow
def test_finetuning_on_twenty_images_keeps_accuracy(data, tmp_path):
    splits = read_splits(data / "wider-sample")
    scenes = {
        record.path.stem: (read_image(record.path), record.labels.faces) for record in splits["train"].records[:20]
    }
    write_yolo(tmp_path / "labels", scenes)
    result = train("finetune", data=tmp_path / "labels", out=tmp_path / "run", threads=1, export=False)
    (metrics,) = run_cli_json(
        "eval", "boxes", data / "wider-sample", "--model", result.model_path, "--baseline", BUNDLED_CHECKPOINT
    )
    assert metrics["images"] == len(splits["val"].records)
    assert metrics["difference"]["ap50"] > -0.01


def test_finetuning_learns_box_convention_and_reports_verdict(tmp_path):
    for split, seed in (("train", 0), ("val", 1)):
        scenes = make_scenes(12, seed)
        shifted = {name: (pixels, xyxy + np.array([-3, -9, 3, 0])) for name, (pixels, xyxy) in scenes.items()}
        write_yolo(tmp_path / "labels", shifted, split)
    options = {"steps": 120, "batch_size": 4, "crop_size": 96, "validations": 2, "threads": 1, "export": False}
    result = train("finetune", data=str(tmp_path / "labels"), out=str(tmp_path / "run"), device="cpu", **options)
    assert (result.finished, result.step, result.model_path) == (True, 120, tmp_path / "run" / "best.safetensors")
    assert result.best_metrics["ap50_95"] > result.initial_metrics["ap50_95"] + 0.1
    comparison = result.comparison
    assert (comparison["verdict"], comparison["images"]) == ("better", 12)
    assert comparison["baseline"] == pytest.approx(result.initial_metrics, abs=1e-3)
    assert comparison["ap50_95"] == pytest.approx(result.best_metrics["ap50_95"], abs=1e-3)


def test_finetuning_trains_focus_head(own_labels, tmp_path):
    network = Lite(focus=True)
    save_checkpoint(tmp_path / "m", network, replace(load_checkpoint(BUNDLED_CHECKPOINT)[1], options=network.options))
    assert run_training(own_labels, tmp_path / "run", 2, "--init", tmp_path / "m", "--val-max-size", 64).exit_code == 0
    assert not torch.equal(load_checkpoint(tmp_path / "run" / "last.safetensors")[0].focus.bias, network.focus.bias)


@pytest.mark.slow
@linux_only
def test_run_killed_twenty_times_matches_uninterrupted_run(own_labels, tmp_path):
    script = f"""{FORK_PRELUDE}
state_path = os.path.join(sys.argv[1], "state.safetensors")
get_mtime = lambda: os.path.exists(state_path) and os.stat(state_path).st_mtime_ns
random.seed(0)
for attempt in range(20):
    previous_mtime = get_mtime()
    if not (child := os.fork()):
        main(sys.argv[2:])
    while attempt % 4 and get_mtime() == previous_mtime:
        time.sleep(0.002)
    # The next save ends the delay, so that no machine is fast enough to finish the run.
    previous_mtime, deadline = get_mtime(), time.monotonic() + random.uniform(0, 0.15)
    while time.monotonic() < deadline and get_mtime() == previous_mtime:
        time.sleep(0.002)
    os.kill(child, signal.SIGKILL)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
"""
    options = ["--optimizer", "muon", "--freeze-batch-norm", "false", "--workers", "0"]
    killed, uninterrupted = tmp_path / "killed", tmp_path / "uninterrupted"
    arguments = build_train_arguments(own_labels, killed, 40, *options, "--resume", "--save-seconds", 0)
    subprocess.run([sys.executable, "-c", script, killed, *arguments], check=True, timeout=300)
    assert 10 < read_saved_step(killed) < 40
    assert run_training(own_labels, killed, 40, *options, "--resume").exit_code == 0
    assert run_training(own_labels, uninterrupted, 40, *options).exit_code == 0
    for name in ("state.safetensors", "best.safetensors", "last.safetensors"):
        torch.testing.assert_close(
            load_tensors(killed / name)[0], load_tensors(uninterrupted / name)[0], rtol=0, atol=0
        )
    assert not list(killed.glob(".*"))


@linux_only
def test_signal_to_process_group_saves_and_exits_130(own_labels, tmp_path):
    # recipe.yaml appears before the workers start, and state.safetensors just before the first step.
    script = f"""{FORK_PRELUDE}
cases = [("SIGINT", "recipe.yaml", 0), ("SIGINT", "state.safetensors", 0.5), ("SIGTERM", "state.safetensors", 0.5)]
for index, (name, trigger, delay) in enumerate(cases):
    directory = os.path.join(sys.argv[1], str(index))
    if not (child := os.fork()):
        os.setsid()
        main([*sys.argv[2:], "--out", directory])
    while not os.path.exists(os.path.join(directory, trigger)):
        time.sleep(0.002)
    time.sleep(delay)
    os.killpg(child, getattr(signal, name))
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""
    arguments = build_train_arguments(own_labels, tmp_path, 10**6, "--epochs", "null", "--workers", 2)
    command = [sys.executable, "-c", script, tmp_path, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.stdout.split() == ["130"] * 3 and "Traceback" not in result.stderr, result.stderr
    for index in range(3):
        step = read_saved_step(tmp_path / str(index))
        assert step > 0 and f"saved at step {step};" in result.stderr


def test_resume_keeps_stored_negatives_and_teacher(own_labels, tmp_path, interrupt_first_step):
    negatives = save_test_image(tmp_path / "negatives" / "wall.jpg", PORTRAIT[400:, :200]).parent
    options = ["--negatives", negatives, "--teacher", "bundled"]
    assert run_training(own_labels, tmp_path / "run", 2, *options).exit_code == 130
    result = run_training(own_labels, tmp_path / "run", 2, "--resume")
    assert result.exit_code == 0 and "negatives: 1 images" in result.stderr
    recipe = load_recipe(tmp_path / "run" / "recipe.yaml")
    assert (recipe.negatives, recipe.teacher) == (str(negatives), "bundled")


def test_resume_rejects_other_data_and_accepts_moved_data(own_labels, tmp_path, interrupt_first_step):
    assert run_training(own_labels, tmp_path / "run", 2).exit_code == 130
    files = read_files(tmp_path / "run")
    write_yolo(tmp_path / "other", make_scenes(12, seed=1))  # The same file names, with other boxes.
    assert_cli_error(run_training(tmp_path / "other", tmp_path / "run", 2, "--resume"), "other", "--data")
    assert read_files(tmp_path / "run") == files
    assert run_training(shutil.copytree(own_labels, tmp_path / "moved"), tmp_path / "run", 2, "--resume").exit_code == 0


def test_resume_finishes_without_initial_checkpoint(own_labels, tmp_path, interrupt_first_step):
    initial_path = shutil.copy(BUNDLED_CHECKPOINT, tmp_path / "initial.safetensors")
    assert run_training(own_labels, tmp_path / "run", 2, "--init", initial_path).exit_code == 130
    initial_path.unlink()
    result = run_training(own_labels, tmp_path / "run", 2, "--init", initial_path, "--resume")
    assert result.exit_code == 0 and "skipping the comparison" in result.stderr and "after:" in result.stdout


def test_full_disk_keeps_last_checkpoint(own_labels, tmp_path, monkeypatch):
    write_bytes = Path.write_bytes

    def write_until_full(path, content):
        if read_saved_step(tmp_path) >= 2:
            write_bytes(path, content[:1000])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write_bytes(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_until_full)
        assert_cli_error(run_training(own_labels, tmp_path, 5, "--save-seconds", 0), "No space left")
    assert (read_saved_step(tmp_path), list(tmp_path.glob(".*"))) == (2, [])
    assert run_training(own_labels, tmp_path, 5, "--resume").exit_code == 0


def test_non_finite_loss_keeps_last_checkpoint(own_labels, tmp_path, monkeypatch):
    compute_loss_sums = DetectionTask.compute_loss_sums

    def compute_nan_from_step_2(*arguments):
        factor = torch.nan if read_saved_step(tmp_path) >= 2 else 1
        return {name: value * factor for name, value in compute_loss_sums(*arguments).items()}

    monkeypatch.setattr(DetectionTask, "compute_loss_sums", compute_nan_from_step_2)
    assert_cli_error(run_training(own_labels, tmp_path, 10, "--save-seconds", 0), "not finite")
    assert read_saved_step(tmp_path) == 2
    assert all(tensor.isfinite().all() for tensor in load_checkpoint(tmp_path / "last.safetensors")[0].parameters())


def test_worker_error_names_truncated_image(tmp_path):
    write_yolo(tmp_path / "labels", make_scenes(30), "train")
    write_yolo(tmp_path / "labels", make_scenes(3), "val")
    path = sorted((tmp_path / "labels" / "images" / "train").iterdir())[7]
    path.write_bytes(path.read_bytes()[:1500])
    assert_cli_error(run_training(tmp_path / "labels", tmp_path / "run", 200), path, "truncated")


@pytest.mark.slow
@linux_only
def test_two_processes_match_gradients_of_one_and_resume(own_labels, tmp_path):
    # One launch covers the gradients and the interrupted run, since each launch imports PyTorch three times.
    script = """
import os, signal, sys, torch
from pathlib import Path
from unitbox.cli import main
from unitbox.datasets import read_training_splits
from unitbox.training.data.batches import BatchDataset
from unitbox.training.initialisation import create_initial_model
from unitbox.training.ranks import Ranks
from unitbox.training.recipe import load_recipe
from unitbox.training.step import TrainStep
from unitbox.training.tasks import DetectionTask

def compute_gradients(ranks):
    recipe = load_recipe("finetune", {"batch_size": 7, "micro_batch": 3, "mixed_precision": False})
    network, metadata = create_initial_model(recipe)
    task = DetectionTask(recipe, metadata)
    sampler = task.create_sampler(read_training_splits(Path(sys.argv[1]), [], 0)[0].records)
    batch = BatchDataset(sampler, task.make_targets, recipe, ranks.rank, ranks.world_size)[0]
    TrainStep(network, task, ranks).accumulate_gradients(batch)
    return torch.cat([parameter.grad.flatten() for parameter in network.parameters()])

def run_step(self, batch, learning_rate, step, run=TrainStep.run):
    if step == 2:
        distributed, single = compute_gradients(self._ranks), compute_gradients(Ranks(self._ranks.device))
        if not self._ranks.is_main_process:
            print(self._ranks.world_size, float((distributed - single).norm() / single.norm()), flush=True)
            os.kill(os.getpid(), signal.SIGTERM)
    return run(self, batch, learning_rate, step)

TrainStep.run = run_step
try:
    main(sys.argv[2:])
except SystemExit as error:
    assert error.code == 130
"""
    arguments = build_train_arguments(own_labels, tmp_path / "run", 6, "--resume")
    options = {"env": LOOPBACK_ENVIRONMENT, "text": True, "timeout": 300}
    script_path = write_text(tmp_path / "gradients.py", script)
    world_size, error = subprocess.check_output([*TORCHRUN, script_path, own_labels, *arguments], **options).split()
    assert int(world_size) == 2 and float(error) < 1e-4
    assert read_saved_step(tmp_path / "run") == 3
    result = subprocess.run([*TORCHRUN, "-m", "unitbox", *arguments], capture_output=True, **options)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("after:") == 1
    assert "nanobind: leaked" not in result.stderr
    assert read_saved_step(tmp_path / "run") == 6
    assert len(list((tmp_path / "run" / "tensorboard").iterdir())) == 2  # One for each launch, none from rank 1.


@pytest.mark.cuda
@pytest.mark.parametrize(("recipe", "init"), [("finetune", "bundled"), ("paper", "random")])
def test_training_runs_on_cuda(own_labels, tmp_path, recipe, init):
    assert train(recipe, data=own_labels, out=tmp_path, steps=30, init=init, device="cuda").step == 30


@linux_only
def test_unguarded_script_trains_after_opencv_used_threads(own_labels, tmp_path):
    script = """
import sys, time, cv2, numpy
from unitbox.training import train
cv2.setNumThreads(4)
cv2.resize(numpy.zeros((2000, 2000, 3), "uint8"), (1500, 1500))
time.sleep(0.2)
train("finetune", data=sys.argv[1], out=sys.argv[2], steps=2, batch_size=2, workers=1, threads=1, export=False)
"""
    subprocess.run(
        [sys.executable, write_text(tmp_path / "x.py", script), own_labels, tmp_path], check=True, timeout=120
    )
    assert read_saved_step(tmp_path) == 2


def test_locked_directory_rejects_second_run(own_labels, tmp_path):
    with RunDirectory(tmp_path).acquire_lock():
        for options in ([], ["--resume"]):
            assert_cli_error(run_training(own_labels, tmp_path, 1, *options), "another run")
    assert run_training(own_labels, tmp_path, 1).exit_code == 0


def test_finetuned_model_stores_threshold_and_held_out_images(own_labels, tmp_path, detector):
    assert run_training(own_labels, tmp_path / "run", 1, "--seed", 5).exit_code == 0
    model_path = tmp_path / "run" / "best.safetensors"
    metadata = load_checkpoint(model_path)[1]
    assert metadata.threshold == detector.threshold
    (metrics,) = run_cli_json("eval", "boxes", shutil.copytree(own_labels, tmp_path / "moved"), "--model", model_path)
    assert (metrics["split"], metrics["images"]) == ("held-out", 3)
    scored = read_evaluation_split(own_labels, [], metadata.validation_image_hashes)[1].records
    expected = read_training_splits(own_labels, [], 5)[1].records
    assert {record.path for record in scored} == {record.path for record in expected}


@pytest.mark.parametrize(("image_count", "message"), [(1, "the last model is kept, because 1 "), (3, "selected on 3 ")])
def test_best_model_is_selected_only_on_enough_images(own_labels, tmp_path, image_count, message):
    assert message in run_training(own_labels, tmp_path, 6, "--learning-rate", 0.01, "--val-images", image_count).stderr
    best, last = (load_tensors(tmp_path / f"{name}.safetensors")[0]["predict.weight"] for name in ("best", "last"))
    assert torch.equal(best, last) == (image_count == 1)


def test_vgg16_run_stores_default_learning_rate_and_resumes(own_labels, tmp_path, narrow_vgg16):
    recipe = write_text(tmp_path / "r.yaml", "init: random\nsteps: 1\ncrop_size: 64\nbatch_size: 1\nval_max_size: 32")
    for _ in range(2):
        assert train(recipe, data=own_labels, out=tmp_path / "run", resume=True, workers=0, val_images=1).finished
    assert load_recipe(tmp_path / "run" / "recipe.yaml").learning_rate == load_recipe("paper").learning_rate


@linux_only
def test_loaded_tensors_do_not_keep_file_mapped(tmp_path):
    tensors, _ = load_tensors(shutil.copy(BUNDLED_CHECKPOINT, tmp_path))
    assert tensors and str(tmp_path) not in Path("/proc/self/maps").read_text()
