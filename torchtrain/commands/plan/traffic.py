"""Bytes that one rank sends in a step. Collectives count as rings: of n parts, a rank sends all but its own."""

from typing import NamedTuple

from torchtrain.commands.plan.layout import Job
from torchtrain.commands.plan.weights import units
from torchtrain.config.degrees import share


class Traffic(NamedTuple):
    """`dp` is among the ranks that share a copy of the model, and `replicas` between the copies."""

    tp: int
    dp: int
    replicas: int


def sent(kind: str, n_ranks: int, whole_bytes: int) -> int:
    return (2 if kind == "all-reduce" else 1) * whole_bytes * (n_ranks - 1) // n_ranks


def traffic(job: Job) -> Traffic:
    """An all-gather and a reduce-scatter of one size cost the same, so they are added up."""
    shape, size, tokens = job.shape, units(job), job.rows * job.seq_len
    # Attention and feed-forward each gather and scatter the sequence, and backward mirrors that. Recomputing gathers
    # twice more, and scatters attention's result again unless it was kept.
    a_block = {"none": 8, "selective": 10, "full": 11}[job.activation_checkpoint]
    sequence = job.rows * share(job.seq_len, job.tp) * job.tp * shape.dim
    embedding = 2 * sequence * (4 if job.dp == 1 else job.itemsize)  # FSDP would have cast its weight
    softmax = 2 * 4 * tokens * job.tp
    norms = (2 * shape.n_layers + 1) * shape.dim * 4
    blocks_and_head = (a_block * shape.n_layers + 2) * sequence * job.itemsize
    tp = sent("all-gather", job.tp, embedding + blocks_and_head + softmax)
    tp += sent("all-reduce", job.tp, norms)

    # Backward gathers again what forward freed, which is never the last unit.
    again = (shape.n_layers - shape.tie_embeddings) * size.block if job.reshard else 0
    dp = sent("all-gather", job.shards, (size.total + again) * job.itemsize + size.total * 4)
    replicas = sent("all-reduce", job.replicas, size.total * 4 // job.shards)
    return Traffic(tp * job.n_micro_batches, dp * job.n_micro_batches, replicas)
