"""Times a trainer from outside, by when its log lines arrive, and reads its memory from the system."""

import math
import os
import re
import subprocess
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from benchmarks.workloads import HERE, Job
from torchtrain.runtime.device import usable_cores
from torchtrain.runtime.malloc import malloc_variables


class Failed(Exception):
    pass


@dataclass(frozen=True)
class Measurement:
    tokens_per_s: float  # over all steps but the first
    peak_mb: float  # of all ranks together
    first_step_s: float  # from the launch to the end of step 1


def measure(
    job: Job, peers_python: Path | None = None, flags: Sequence[str] = (), seconds: float | None = None
) -> Measurement:
    """Raises Failed if the trainer fails, trains another model, or has not ended in `seconds`."""
    threads = str(max(1, usable_cores() // job.n_processes))
    environment = os.environ | {"OMP_NUM_THREADS": threads, "PYTHONUNBUFFERED": "1", "PYTHONPATH": str(HERE.parent)}
    environment |= malloc_variables() if job.trainer != "torchtrain" else {}  # which sets them for itself
    ends: dict[int, float] = {}
    lines, peak = [], 0.0
    with tempfile.TemporaryDirectory() as folder:
        command = [*job.command(Path(folder), peers_python), *flags]
        started = time.perf_counter()
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(command, cwd=folder, env=environment, text=True, **pipes) as process:
            (alarm := threading.Timer(seconds or 1e7, _kill, [process.pid, lines])).daemon = True
            alarm.start()
            for line in process.stdout:
                lines.append(line)
                if match := re.search(r"step:\s*(\d+)\s+loss:\s*(\S+)", line):
                    ends.setdefault(int(match[1]), time.perf_counter() - started)
                    peak = max(peak, _gpu_mb() if job.device == "cuda" else _resident_mb(process.pid))
                    if not math.isfinite(float(match[2])):
                        process.terminate()
            alarm.cancel()
    if process.returncode or len(ends) != job.steps:
        raise Failed(f"{job.trainer} failed:\n{''.join(lines[-25:])}")
    if job.trainer != "torchtrain" and f" {job.workload.shape.n_parameters:,} parameters" not in "".join(lines):
        raise Failed(f"{job.trainer} trained a model of another size than {job.workload.shape.n_parameters:,}")
    tokens = (job.steps - 1) * job.workload.batch * job.workload.seq_len
    return Measurement(tokens / (ends[job.steps] - ends[1]), peak, ends[1])


def _kill(pid: int, lines: list[str]) -> None:
    lines.append("out of time\n")
    with suppress(psutil.NoSuchProcess):
        for process in [*psutil.Process(pid).children(recursive=True), psutil.Process(pid)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _resident_mb(pid: int) -> float:
    """The sum of the ranks' high-water marks on Linux, without the launcher and the compiler's workers."""
    try:
        # A launcher gives its ranks a RANK. A command that trains by itself has only the compiler's children.
        children = [child for child in psutil.Process(pid).children() if "RANK" in child.environ()]
        ranks = [child.pid for child in children if "compile_worker" not in " ".join(child.cmdline())] or [pid]
        marks = [re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{rank}/status").read_text()) for rank in ranks]
    except (psutil.Error, FileNotFoundError, ProcessLookupError):  # the last step's line, read late
        return 0.0
    return sum(int(mark[1]) for mark in marks if mark) * 1024 / 1e6


def _gpu_mb() -> float:
    """torch keeps what it has reserved, so the use after a step is the peak."""
    used = subprocess.check_output(["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"])
    return sum(map(float, used.split())) * 2**20 / 1e6


def matrix_peak(device: str, precision: str) -> float:
    """The best FLOP/s of a large square matrix product."""
    n = 8192 if device == "cuda" else 2048
    a, b, out = (torch.randn(n, n, device=device).to(getattr(torch, precision)) for _ in range(3))
    best = math.inf
    for _ in range(10):
        started = time.perf_counter()
        torch.mm(a, b, out=out)[0, 0].item()
        best = min(best, time.perf_counter() - started)
    return 2 * n**3 / best
