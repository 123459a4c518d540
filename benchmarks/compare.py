"""torchtrain beside transformers and torchtitan, in interleaved rounds: python -m benchmarks.compare [WORKLOAD ...]"""

import argparse
import multiprocessing
import subprocess
import sys
from dataclasses import fields, replace
from pathlib import Path
from statistics import median

import torch

from benchmarks.measure import Failed, Measurement, matrix_peak, measure
from benchmarks.workloads import HERE, WORKLOADS, Job
from torchtrain import load_config
from torchtrain.commands.prepare import prepare
from torchtrain.runtime.device import compute_dtype

Results = dict[Job, list[Measurement]]


def install_peers(folder: Path) -> Path:
    """An environment of their own, with this one's torch."""
    python, done = folder / "bin/python", folder / "complete"
    if not done.exists():
        print(f"installing the peers into {folder}", flush=True)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        pip = [python, "-m", "pip", "install", "--quiet", f"torch=={torch.__version__.partition('+')[0]}"]
        subprocess.run(pip, check=True)
        subprocess.run([*pip, "--requirement", HERE / "peers/requirements.txt"], check=True)
        done.touch()
    return python.absolute()


def at_largest_batch(job: Job, peers: Path) -> Job:
    """Double the batch until the trainer runs out of memory, then bisect."""
    fits, too_large = 0, None
    while too_large is None or too_large - fits > 1:
        batch = max(1, 2 * fits) if too_large is None else (fits + too_large) // 2
        try:
            measure(replace(job, steps=2, workload=replace(job.workload, batch=batch)), peers)
            fits = batch
        except Failed as failure:
            if "out of memory" not in str(failure).lower() or batch == 1:
                raise
            too_large = batch
    return replace(job, workload=replace(job.workload, batch=fits))


def run_rounds(jobs: list[Job], rounds: int, peers: Path, keep_all: bool) -> Results:
    results: Results = {job: [] for job in jobs}
    for number in range(rounds):
        for job in jobs[::-1] if number % 2 else jobs:  # so that a drift in speed favours nobody
            results[job].append(measure(job, peers))
            print(f"  round {number + 1}: {name_of(job)}: {results[job][-1]}", file=sys.stderr, flush=True)
        if not keep_all:  # only the best are compared, so a trainer's clearly slower mode needs no more rounds
            best = {job.trainer: speed(results[fastest(results, job.trainer.__eq__)]) for job in jobs}
            jobs = [job for job in jobs if speed(results[job]) >= 0.9 * best[job.trainer]]
    return results


def speed(runs: list[Measurement]) -> float:
    return median(run.tokens_per_s for run in runs)


def fastest(results: Results, is_meant) -> Job:
    return max((job for job in results if is_meant(job.trainer)), key=lambda job: speed(results[job]))


def name_of(job: Job) -> str:
    return f"{job.trainer}, {'compiled' if job.compile else 'eager'}"


def report(results: Results, peak_flops: float) -> None:
    print("| Trainer | Batch | Rounds | Tokens/s | Peak MB | First step, s | Of matrix peak |\n" + "|---" * 7 + "|")
    medians = {}
    for job, runs in results.items():
        columns = [[getattr(run, field.name) for run in runs] for field in fields(Measurement)]
        medians[job] = [median(column) for column in columns]
        cells = [f"{median(column):,.0f} ({min(column):,.0f}-{max(column):,.0f})" for column in columns]
        share = speed(runs) * job.workload.shape.flops_per_token(job.workload.seq_len) / peak_flops
        print(f"| {name_of(job)} | {job.workload.batch} | {len(runs)} | {' | '.join(cells)} | {share:.0%} |")
    print()
    for title, among in (("eager", {job: results[job] for job in results if not job.compile}), ("best", results)):
        ours, peer = fastest(among, "torchtrain".__eq__), fastest(among, "torchtrain".__ne__)
        ratios = [a / b for a, b in zip(medians[ours], medians[peer], strict=True)]
        print(f"- {title} against {title} ({name_of(ours)} / {name_of(peer)}):", end=" ")
        print("{:.2f} x tokens/s, {:.2f} x memory, {:.2f} x time to the first step".format(*ratios), flush=True)


def main() -> None:
    device = "cuda" if torch.cuda.device_count() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=10 if device == "cuda" else 2, help="timed steps in each run")
    parser.add_argument("--precision", choices=["bfloat16", "float32"], help="default: bfloat16 where it is fast")
    parser.add_argument("--peers", type=Path, default=HERE / ".venv", help="folder of the peers' environment")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"unknown workload {unknown.pop()}")
    peers = install_peers(options.peers)
    prepare(load_config())
    # In a process that ends, so that this one holds no GPU memory.
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        has_bfloat16 = pool.apply(compute_dtype, ("auto", device)) == torch.bfloat16
        precision = options.precision or ("bfloat16" if has_bfloat16 else "float32")
        peak = pool.apply(matrix_peak, (device, precision))
    print(f"{device}, {precision}, torch {torch.__version__}, matrix peak {peak / 1e9:,.0f} GFLOP/s")
    for name in options.workloads or (["GPU"] if device == "cuda" else ["A", "B", "C-dp", "C-tp"]):
        workload = WORKLOADS[name]
        trainers = ["torchtrain", "torchtitan", *["transformers"] * (workload.tp == 1)]
        jobs = [Job(t, c, workload, options.steps + 1, device, precision) for c in (False, True) for t in trainers]
        jobs = [job if workload.batch else at_largest_batch(job, peers) for job in jobs]
        print(f"\n### {name}\n", flush=True)
        n_devices = jobs[0].n_processes if device == "cuda" else 1
        report(run_rounds(jobs, options.rounds, peers, keep_all=name == "A"), peak * n_devices)


if __name__ == "__main__":
    main()
