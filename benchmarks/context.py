"""One long sequence on one core or GPU, and split over two: python -m benchmarks.context"""

import argparse
import os
from dataclasses import replace
from statistics import median

import torch

from benchmarks.measure import Measurement, measure
from benchmarks.workloads import WORKLOADS, Job
from torchtrain import load_config
from torchtrain.commands.prepare import prepare


def at_degree(degree: int, seq_len: int, steps: int, device: str) -> Measurement:
    """On a CPU each rank gets one core, so that the single process cannot use the second."""
    job = Job("torchtrain", False, replace(WORKLOADS["A"], batch=1, seq_len=seq_len, dp=degree), steps, device, "auto")
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:degree] if device == "cpu" else cores)
    try:
        return measure(job, flags=[f"--parallelism.context_parallel_degree={degree}"])
    finally:
        os.sched_setaffinity(0, cores)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seq-len", type=int, default=16384)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    kind = "cuda" if torch.cuda.device_count() > 1 else "cpu"
    prepare(load_config())
    rounds = [[at_degree(n, options.seq_len, options.steps, kind) for n in (1, 2)] for _ in range(options.rounds)]
    for n, runs in enumerate(zip(*rounds, strict=True), 1):
        speed, peak = median(run.tokens_per_s for run in runs), median(run.peak_mb for run in runs)
        print(f"degree {n}: {speed:,.0f} tokens/s, {peak / n:,.0f} MB a rank")
    ratios = sorted(two.tokens_per_s / one.tokens_per_s for one, two in rounds)
    print(f"{median(ratios):.2f} x ({ratios[0]:.2f} to {ratios[-1]:.2f})")
