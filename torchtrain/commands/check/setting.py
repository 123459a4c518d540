"""What the ranks run on: their software, and room in memory and on the disk for a checkpoint."""

import platform
import re
import shutil
from collections import Counter
from contextlib import suppress
from pathlib import Path

import torch

from torchtrain.checkpoint.claim import check_shared, claim_folder
from torchtrain.commands.check.process_pool import Failed, Skipped, grouped
from torchtrain.commands.check.settled import settled_config
from torchtrain.commands.check.subject import Subject, joined, own_device
from torchtrain.commands.plan.candidate import Candidate
from torchtrain.commands.plan.totals import checkpoints_on_disk, staged_bytes
from torchtrain.config import JobConfig
from torchtrain.metrics.hardware import GIB
from torchtrain.runtime.environment import free_memory
from torchtrain.startup.own_model import BuildModel


def versions(subject: Subject) -> str:
    pool = subject.pool
    *odd, (usual, most) = grouped(dict(enumerate(pool.run(_versions, pool.device, size=pool.n_devices))))
    if odd:
        raise Failed(f"{pool.name(odd[0][1])} has {odd[0][0]}, but {pool.name(most)} has {usual}")
    return f"{usual}; {pool.size} rank(s) on {len(set(pool.hosts.values()))} node(s)"


def _versions(kind: str) -> str:
    device = own_device(kind)
    software = f"Python {platform.python_version()}, torch {torch.__version__}"
    if kind == "cpu":
        return f"{software}, on the CPU ({platform.machine()})"
    driver = "unknown"
    with suppress(OSError, IndexError):
        driver = re.findall(r"\d+\.\d+[.\d]*", Path("/proc/driver/nvidia/version").read_text())[0]
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    cuda = f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}, NCCL {nccl}, driver {driver}"
    return f"{software}, {cuda}, {torch.cuda.get_device_name(device)}"


def ranks_connect(subject: Subject) -> str:
    pool = subject.pool
    if pool.size == pool.n_devices:
        return f"{pool.size} rank(s), over {pool.run(_all_reduce, pool.device)[0]}"
    sharing, deadline = f"{pool.size} ranks share {pool.n_devices} GPU(s)", pool.deadline
    try:  # NVIDIA does not support this, so it gets part of the time
        pool.deadline -= 0.6 * pool.seconds_left
        return f"{sharing}, over {pool.run(_all_reduce, pool.device)[0]}"
    except Failed as failure:
        pool.deadline, pool.gloo_on_gpu = deadline, True
        pool.run(_all_reduce, pool.device)
        return f"{sharing}, over gloo. NCCL would not share: {failure}"


def _all_reduce(kind: str) -> str:
    with joined(kind) as (device, peers):
        total = torch.tensor([peers.rank + 1], device=device)
        torch.distributed.all_reduce(total)
        expected = peers.size * (peers.size + 1) // 2
        if total.item() != expected:
            raise Failed(f"an all-reduce gave {total.item()}, not {expected}")
        return torch.distributed.get_backend()


def shared_folder(subject: Subject) -> str:
    subject.known["shared"] = False
    subject.pool.run(_share, subject.pool.device, subject.scratch / "shared", size=subject.pool.n_devices)
    subject.known["shared"] = True
    return f"rank 0 can lock a folder in {subject.scratch.parent}, and all ranks see what it writes there"


def _share(kind: str, folder: Path) -> None:
    with joined(kind) as (_, peers), claim_folder(folder, peers):
        check_shared(folder, peers)


def host_memory(subject: Subject) -> str:
    pool, (_, _, staged) = subject.pool, _needs(subject)
    free = pool.run(free_memory, size=pool.n_devices)
    on_node = Counter(pool.hosts[rank] for rank in range(pool.n_devices))
    need = [staged * on_node[pool.hosts[rank]] for rank in range(pool.n_devices)]
    tightest = min(range(pool.n_devices), key=lambda rank: free[rank] - need[rank])
    text = f"{_gib(free[tightest])} free; a save of {_job_name(subject)} takes {_gib(need[tightest])} on a node"
    if free[tightest] < need[tightest]:
        raise Failed(
            f"{pool.hosts[tightest]} has {text}. Ask for more (Slurm: --mem=0), use fewer replicas, "
            "or set checkpoint.async_save = false"
        )
    return text


def disk_space(subject: Subject) -> str:
    saved, count, _ = _needs(subject)
    free = subject.pool.run_alone(_free_disk, subject.scratch)
    text = f"{_gib(free)} free in {subject.scratch.parent}; {_job_name(subject)} has up to {count} x {_gib(saved)}"
    if free < count * saved:
        raise Failed(f"{text} of checkpoints. Change job.dump_folder, or lower checkpoint.keep_latest_k")
    return f"{text} of checkpoints"


def _free_disk(folder: Path) -> int:
    return shutil.disk_usage(folder).free


def _needs(subject: Subject) -> tuple[int, int, int]:
    """The bytes of a checkpoint, how many are kept, and the bytes of a rank's copy in host memory."""
    if not subject.config.checkpoint.enable:
        raise Skipped("checkpoint.enable = false")
    if "needs" not in subject.known:
        n_ranks = subject.gpus or subject.pool.n_devices
        config, _ = settled_config(subject)
        subject.known["needs"] = subject.pool.run_alone(_checkpoint_bytes, config, n_ranks, subject.script.model)
    return subject.known["needs"]


def _checkpoint_bytes(config: JobConfig, n_ranks: int, build: BuildModel | None) -> tuple[int, int, int]:
    candidate = Candidate.of(config, n_ranks, build=build)
    return candidate.workload.checkpoint_bytes, checkpoints_on_disk(config, candidate), staged_bytes(candidate)


def _job_name(subject: Subject) -> str:
    return subject.config.model.init_from or subject.config.model.flavor


def _gib(size: int) -> str:
    return f"{size / GIB:,.{1 if size >= GIB else 2}f} GiB"
