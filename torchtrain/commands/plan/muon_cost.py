"""What Muon's update adds to a step. In each round every rank owns one matrix, and the first rank the costliest."""

from typing import NamedTuple

from torchtrain.commands.plan.candidate import Job
from torchtrain.commands.plan.trace import outline

_ITERATIONS = 5  # each has three products


class MuonCost(NamedTuple):
    """On the first rank. All are 0 for another optimizer."""

    flops: int
    sent: int  # bytes
    awaited: int  # bytes that it receives and then returns as an owner, while the round waits


def muon_cost(job: Job) -> MuonCost:
    matrices, n_ranks, n_shards = outline(job.unsharded).muon_matrices, job.dp * job.tp, job.shards * job.tp
    itemsize = 2 if job.precision == "bfloat16" else 4  # float16 would lose small gradients, so they go as float32
    owned = matrices[::n_ranks]
    flops = sum(_ITERATIONS * 2 * min(size) ** 2 * (2 * max(size) + min(size)) for size in owned)
    whole = sum(size.numel() for size in owned) * itemsize
    # An owner gets the shards of one replica, and returns the result to all replicas.
    received, returned = whole - whole / n_shards, whole * job.replicas - whole / n_shards
    others = sum(size.numel() for i, size in enumerate(matrices) if 0 < i % n_ranks < n_shards) * itemsize
    return MuonCost(flops, round(others / n_shards + returned), round(received + returned))
