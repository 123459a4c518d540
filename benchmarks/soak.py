"""Kill runs again and again, restart each on another mesh, and hold it to the unbroken run.

python -m benchmarks.soak [--kills 1000] [--seed 0]

A start is killed at a seeded one of its file operations, or a few milliseconds later, on a seeded rank. Saves are
written in the background. Each run has ten steps, over which any mesh's losses and weights agree within 1e-5.
"""

import argparse
import itertools
import json
import logging
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
from collections import Counter
from pathlib import Path

import torch
import torch._dynamo  # before the fork, so that no rank imports it again
import torch.distributed as dist
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from torchtrain import load_config, train
from torchtrain.runtime.device import take_turns_on_cores

STEPS, TOLERANCE = 10, 1e-5
MESHES = [(1, 1, 1), (2, 1, 1), (1, 2, 1), (3, 1, 1), (2, 1, 2), (2, 2, 1), (4, 1, 2)]  # dp, tp, replicas
FILE_EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir"}
KEYS = {
    "job.device": "cpu",
    "job.timeout_seconds": 60,  # a rank whose peer is killed before they have connected waits this long
    "model.dim": 32,
    "model.n_heads": 4,
    "model.hidden_dim": 50,
    "tokenizer.vocab_size": 301,
    "training.steps": STEPS,
    "training.seq_len": 13,
    "training.global_batch_size": 7,
    "training.precision": "float32",
    "optimizer.lr": 1e-3,
    "checkpoint.interval": 1,
    "checkpoint.keep_latest_k": 2,
}


def die_at(count, delay, folder):
    events = itertools.count()

    def listen(event, arguments):
        if event in FILE_EVENTS and str(arguments[0]).startswith(str(folder)) and next(events) == count:
            killer = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL))
            killer.start()
            if not delay:
                killer.join()

    sys.addaudithook(listen)


def start(folder, mesh, kill=None):
    """Run a job on forked ranks. `kill` is a rank, a count of its file operations and a delay. True if that struck."""
    (dp, tp, replicas), scratch = mesh, folder.parent
    keys = {"job.dump_folder": str(folder), "data.dataset": str(scratch / "text.txt")}
    keys |= {"parallelism.tensor_parallel_degree": tp, "parallelism.data_parallel_replicate_degree": replicas}
    config, size, ranks = load_config(overrides=KEYS | keys), dp * tp, []
    (scratch / "store").unlink(missing_ok=True)
    for rank in range(size):
        if not (process := os.fork()):
            try:
                os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
                dist.init_process_group("gloo", f"file://{scratch}/store", rank=rank, world_size=size)
                if kill and kill[0] == rank:
                    die_at(*kill[1:], folder)
                train(config)
                os._exit(0)
            except BaseException as error:
                (scratch / f"error-{rank}").write_text(repr(error))
            os._exit(1)
        ranks.append(process)
    codes = []
    while ranks:
        process, status = os.wait()
        ranks.remove(process)
        codes.append(os.waitstatus_to_exitcode(status))
        if codes[-1] == 1:
            for other in ranks:  # as a launcher would, with a signal that tells this from the seeded kill
                os.kill(other, signal.SIGALRM)
    errors = [path.read_text() for path in scratch.glob("error-*") if path.stat().st_size]
    for path in scratch.glob("error-*"):
        path.unlink()
    if -signal.SIGKILL not in codes and any(codes):
        sys.exit(f"{folder} failed on dp {dp} x tp {tp}, with no kill: {codes} {errors}")
    return -signal.SIGKILL in codes


def results(folder):
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    if [row["step"] for row in rows] != list(range(1, STEPS + 1)):
        sys.exit(f"{folder} has logged steps {[row['step'] for row in rows]}")
    if (folder / "checkpoint/set-aside").exists():
        sys.exit(f"a kill left a damaged checkpoint in {folder}")
    dcp_to_torch_save(folder / f"checkpoint/step-{STEPS}", folder / "whole.pt")
    return torch.tensor([row["loss"] for row in rows]), *torch.load(folder / "whole.pt")["model"].values()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    take_turns_on_cores()
    logging.getLogger("torchtrain").addHandler(logging.NullHandler())
    chance, scratch = random.Random(options.seed), Path(tempfile.mkdtemp(prefix="soak-"))
    os.environ["TORCHTRAIN_CACHE"] = str(scratch / "cache")
    (scratch / "text.txt").write_text(" ".join(chance.choices(["mesh", "rank", "shard", "token", "of.\n"], k=400)))
    start(scratch / "unbroken", MESHES[0])
    expected, kills, runs, worst, debris = results(scratch / "unbroken"), 0, 0, 0.0, Counter()
    while kills < options.kills:
        folder = scratch / f"run-{runs}"
        while kills < options.kills:
            mesh = chance.choice(MESHES)
            rank = chance.choice([0, chance.randrange(mesh[0] * mesh[1])])  # rank 0 makes most file operations
            if not start(folder, mesh, (rank, chance.randrange(9 if rank else 70), chance.choice([0, 0, 0.003, 0.03]))):
                break
            kills += 1
            debris.update({path.name.partition("-")[0] for path in folder.glob("checkpoint/.*")})
        start(folder, chance.choice(MESHES))
        gap = max((a - b).abs().max().item() for a, b in zip(results(folder), expected, strict=True))
        if not gap <= TOLERANCE:
            sys.exit(f"{folder} is {gap:.1e} from the unbroken run")
        runs, worst = runs + 1, max(worst, gap)
        shutil.rmtree(folder)
        print(f"{kills} kills in {runs} runs; the largest gap in a loss or a weight is {worst:.1e}", flush=True)
    print(f"{debris['.partial']} kills left a half-written checkpoint, and {debris['.deleting']} a half-deleted one")
    shutil.rmtree(scratch)


if __name__ == "__main__":
    main()
