"""torchtrain beside transformers and torchtitan, in interleaved rounds: python -m benchmarks.compare [WORKLOAD ...]"""

import argparse
import importlib.util
import math
import multiprocessing
import subprocess
import sys
import tempfile
import time
from dataclasses import fields
from pathlib import Path
from statistics import median

import torch

from benchmarks.measure import Failed, Measurement, matrix_peak, measure
from benchmarks.workloads import HERE, WORKLOADS, Job
from torchtrain import load_config
from torchtrain.commands.check.subject import write_data
from torchtrain.commands.prepare import prepare
from torchtrain.metrics.hardware import peak_flops
from torchtrain.runtime.device import compute_dtype

PEERS = ["transformers", "torchtitan"]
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


def installed_peers(python: Path) -> list[str]:
    found = f"import importlib.util as u; print(*filter(u.find_spec, {PEERS}))"
    return subprocess.check_output([python, "-c", found], text=True).split()


def data_flags(folder: Path) -> list[str]:
    """torchtrain reads real text from its token cache; or random ids, where no tokenizer can be trained."""
    if importlib.util.find_spec("sentencepiece"):
        prepare(load_config())
        return []
    write_data(folder)
    return [f"--data.dataset={folder / 'tokens.npy'}", f"--tokenizer.path={folder / 'tokenizer.model'}"]


def run_rounds(jobs: list[Job], rounds: int, peers: Path, flags: list[str], deadline: float, keep_all: bool) -> Results:
    """With a deadline, a run that fails or has no time left is named and left out."""
    results: Results = {}
    for number in range(rounds):
        for job in jobs[::-1] if number % 2 else jobs:  # so that a drift in speed favours nobody
            try:
                if (left := deadline - time.monotonic()) <= 0:
                    raise Failed("out of time")
                run = measure(job, peers, flags if job.trainer == "torchtrain" else (), min(left, 1e7))
            except Failed as failure:
                if deadline == math.inf:
                    raise
                print(f"- left out in round {number + 1}: {name_of(job)}: {failure}", flush=True)
                continue
            results.setdefault(job, []).append(run)
            print(f"  round {number + 1}: {name_of(job)}: {run}", file=sys.stderr, flush=True)
        jobs = [job for job in jobs if job in results]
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


def report(results: Results, peak: float, nominal: float | None) -> None:
    print("| Trainer | Batch | Rounds | Tokens/s | Peak MB | First step, s | Of matrix peak |\n" + "|---" * 7 + "|")
    medians = {}
    for job, runs in results.items():
        columns = [[getattr(run, field.name) for run in runs] for field in fields(Measurement)]
        medians[job] = [median(column) for column in columns]
        cells = [f"{median(column):,.0f} ({min(column):,.0f}-{max(column):,.0f})" for column in columns]
        share = speed(runs) * job.workload.shape.flops_per_token(job.workload.seq_len) / peak
        mfu = f" (MFU {share * peak / nominal:.1%})" if nominal else ""
        print(f"| {name_of(job)} | {job.workload.batch} | {len(runs)} | {' | '.join(cells)} | {share:.0%}{mfu} |")
    print()
    for title, among in (("eager", {job: results[job] for job in results if not job.compile}), ("best", results)):
        if len({job.trainer == "torchtrain" for job in among}) < 2:
            continue
        ours, peer = fastest(among, "torchtrain".__eq__), fastest(among, "torchtrain".__ne__)
        ratios = [a / b for a, b in zip(medians[ours], medians[peer], strict=True)]
        print(f"- {title} against {title} ({name_of(ours)} / {name_of(peer)}):", end=" ")
        print("{:.2f} x tokens/s, {:.2f} x memory, {:.2f} x time to the first step".format(*ratios), flush=True)


def main() -> None:
    device = "cuda" if torch.cuda.device_count() else "cpu"
    on_gpu = device == "cuda"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=10 if on_gpu else 2, help="timed steps in each run")
    parser.add_argument("--precision", choices=["bfloat16", "float32"], help="default: bfloat16 where it is fast")
    parser.add_argument("--compiled-only", action="store_true", help="leave out the eager modes")
    parser.add_argument("--peers", type=Path, default=HERE / ".venv", help="folder of the peers' environment")
    parser.add_argument("--offline", action="store_true", default=on_gpu, help="install nothing, as always on a GPU")
    parser.add_argument("--minutes", type=float, default=7.5 if on_gpu else math.inf, help="stop runs after this long")
    options = parser.parse_args()
    deadline = time.monotonic() + 60 * options.minutes
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"unknown workload {unknown.pop()}")
    has_own = not options.offline or (options.peers / "complete").exists()
    peers = install_peers(options.peers) if has_own else Path(sys.executable)
    present = installed_peers(peers)
    # In a process that ends, so that this one holds no GPU memory.
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        has_bfloat16 = pool.apply(compute_dtype, ("auto", device)) == torch.bfloat16
        precision = options.precision or ("bfloat16" if has_bfloat16 else "float32")
        peak = pool.apply(matrix_peak, (device, precision))
        nominal = on_gpu and peak_flops(pool.apply(torch.cuda.get_device_name), getattr(torch, precision))
    print(f"{device}, {precision}, torch {torch.__version__}, matrix peak {peak / 1e9:,.0f} GFLOP/s")
    for absent in sorted(set(PEERS) - set(present)):
        print(f"- left out: {absent}, which is not installed")
    with tempfile.TemporaryDirectory() as folder:
        flags = data_flags(Path(folder))
        for name in options.workloads or (["GPU"] if on_gpu else ["A", "B", "C-dp", "C-tp"]):
            workload = WORKLOADS[name]
            trainers = ["torchtrain", *(peer for peer in present if peer != "transformers" or workload.tp == 1)]
            # The compiled modes are the ones to compare, so they come first in case time runs out.
            compiles = [True] if options.compiled_only else [True, False]
            modes = [(trainer, compile) for compile in compiles for trainer in trainers]
            jobs = [Job(*mode, workload, options.steps + 1, device, precision) for mode in modes]
            print(f"\n### {name}\n", flush=True)
            results = run_rounds(jobs, options.rounds, peers, flags, deadline, keep_all=name == "A")
            report(results, peak * (jobs[0].n_processes if on_gpu else 1), nominal and nominal * jobs[0].n_processes)


if __name__ == "__main__":
    main()
