"""What more steps, more accumulation and the loop itself cost: python -m benchmarks.growth"""

import multiprocessing
import os
import tempfile
import time
from dataclasses import replace
from statistics import median

import torch

from benchmarks.measure import measure
from benchmarks.workloads import WORKLOADS, Job
from torchtrain import load_config, train
from torchtrain.commands.prepare import prepare


def growth(device: str, rounds: int = 3) -> None:
    # A's model at one short sequence a micro-batch, so that ten times as much still takes seconds.
    base = Job("torchtrain", False, replace(WORKLOADS["A"], batch=2, seq_len=256), 6, device, "auto")
    jobs = {
        "6 steps of 2 x 256": base,
        "60 steps": replace(base, steps=60),
        "batch 20": replace(base, steps=3, workload=replace(base.workload, batch=20)),
    }
    runs = [[measure(job, flags=["--training.micro_batch_size=1"]) for job in jobs.values()] for _ in range(rounds)]
    for name, each in zip(jobs, zip(*runs, strict=True), strict=True):
        speed, peak = median(run.tokens_per_s for run in each), median(run.peak_mb for run in each)
        print(f"{name}: {speed:,.0f} tokens/s, {peak:,.0f} MB")


def time_outside_steps(rank: int, folder: str, device: str, port: int) -> None:
    """Workload C as dp 2, with a log line and TensorBoard at every step: from an update to the next forward."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", LOG_RANK="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
    ends, starts = [], []

    def after_step(run, step):
        ends.append(time.perf_counter())
        if step == 1:
            run.model.register_forward_pre_hook(lambda *_: starts.append(time.perf_counter()), prepend=True)

    flags = {"job.dump_folder": folder, "job.device": device, "training.seq_len": 2048, "training.steps": 3}
    train(load_config(overrides=flags | {"metrics.enable_tensorboard": True}), after_step=after_step)
    between = starts[0] - ends[0] + starts[1] - ends[1]
    inside = ends[2] - ends[0] - between
    if rank == 0:
        print(f"data, logging and agreement: {between / 2 * 1000:.1f} ms a step, {between / (between + inside):.2%}")


if __name__ == "__main__":
    prepare(load_config())
    growth("cuda" if torch.cuda.device_count() else "cpu")
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    with tempfile.TemporaryDirectory() as dump_folder, multiprocessing.get_context("spawn").Pool(2) as pool:
        kind = "cuda" if torch.cuda.device_count() > 1 else "cpu"
        pool.starmap(time_outside_steps, [(rank, dump_folder, kind, store.port) for rank in (0, 1)], chunksize=1)
