"""How the benchmarks take a time."""

import platform
import subprocess
import time
from pathlib import Path

import cv2
import numpy as np


def use_one_thread():
    """Sets OpenCV to one thread, and names the processor."""
    cv2.setNumThreads(1)
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_ERROR)
    info = Path("/proc/cpuinfo")
    lines = (line.partition(":") for line in (info.read_text() if info.exists() else "").splitlines())
    fields = {key.strip(): value.strip() for key, _, value in lines}
    features = [flag for flag in ("avx2", "avx512f", "avx512_vnni") if flag in fields.get("flags", "").split()]
    name = fields.get("model name", platform.processor())
    return f"One thread of {name} (family {fields.get('cpu family')}; {', '.join(features)})"


def measure_milliseconds(jobs, rounds):
    """The median time of each job. They run in turn, so that a busy machine slows them alike."""
    times = np.zeros((rounds, len(jobs)))
    for row in times:
        for index, job in enumerate(jobs):
            start_time = time.perf_counter()
            job()
            row[index] = time.perf_counter() - start_time
    return 1000 * np.median(times, axis=0)


def measure_command_seconds(command):
    start_time = time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    return time.perf_counter() - start_time
