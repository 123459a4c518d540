"""The ways to lay a job out on a cluster, and the choice among them."""

import math
from bisect import bisect
from dataclasses import replace
from typing import get_args

from torchtrain.commands.plan.cluster import Cluster
from torchtrain.commands.plan.layout import Job
from torchtrain.commands.plan.memory import memory, traffic
from torchtrain.commands.plan.trace import outline
from torchtrain.config.degrees import divisors, share, splits_vocabulary
from torchtrain.config.schema import ActivationCheckpoint

MOST_GPUS = 16384
# For ranking only, so only their proportions matter. Roughly a node of A100s, each with a network card of its own.
FLOPS, NODE_BYTES_PER_S, NETWORK_BYTES_PER_S = 150e12, 200e9, 25e9
RECOMPUTATION = {"none": 1.0, "selective": 1.15, "full": 1.3}


def layouts(job: Job, gpus: int) -> list[Job]:
    """Each valid mesh and checkpointing mode, with the job's micro-batch and as many of its replicas as divide dp."""
    return [
        replace(job, dp=gpus // tp, tp=tp, replicas=math.gcd(job.replicas, gpus // tp), activation_checkpoint=mode)
        for tp in divisors(math.gcd(gpus, job.shape.kv_heads))
        if splits_vocabulary(job.shape.vocab_size, tp)
        for mode in get_args(ActivationCheckpoint)
    ]


def fits(job: Job, cluster: Cluster) -> bool:
    return memory(job).peak <= cluster.usable_bytes


def largest_micro_batch(job: Job, cluster: Cluster) -> int:
    """0 if none fits. One above a rank's share of the batch needs a larger batch."""
    own = share(job.batch_size, job.dp)

    def too_large(rows: int) -> bool:
        n_micro_batches = 2 if rows < own else 1  # from the second on, all gradients are there from the start
        return not fits(job.with_batch(n_micro_batches, rows), cluster)

    sizes = range(1, own) if too_large(own) else range(own, own + cluster.usable_bytes // job.seq_len)
    return sizes.start - 1 + bisect(sizes, False, key=too_large)


def cost(job: Job, cluster: Cluster) -> float:
    """Computation, padding included, plus all traffic, as if none of it overlapped."""
    tokens = job.n_micro_batches * job.rows * job.seq_len
    flops = tokens * outline(job.unsharded).flops_per_token / job.tp * RECOMPUTATION[job.activation_checkpoint]
    spans = (job.tp, job.tp * job.shards, job.tp * job.dp)
    speeds = (NODE_BYTES_PER_S if cluster.within_a_node(span) else NETWORK_BYTES_PER_S for span in spans)
    return flops / FLOPS + sum(size / speed for size, speed in zip(traffic(job), speeds, strict=True))


def recommend(job: Job, cluster: Cluster) -> Job | None:
    """The cheapest layout that fits, with any micro-batch and any number of replicas."""
    candidates = []
    for layout in layouts(job, cluster.gpus):
        for replicas in divisors(layout.dp):
            hybrid, own = replace(layout, replicas=replicas), share(job.batch_size, layout.dp)
            if largest := largest_micro_batch(hybrid, cluster):
                unpadded = max(rows for rows in divisors(own) if rows <= largest)
                candidates += [replace(hybrid, micro_batch_size=rows) for rows in (largest, unpadded)]
    return min(candidates, key=lambda candidate: cost(candidate, cluster), default=None)


def fewest_gpus(job: Job, cluster: Cluster) -> int | None:
    """The smallest part of a node, or number of whole nodes, on which some layout fits."""
    frugal, node = replace(job, micro_batch_size=1, replicas=1), min(cluster.gpus_per_node, MOST_GPUS)
    for gpus in (*range(1, node), *range(node, MOST_GPUS + 1, node)):
        if any(fits(layout, cluster) for layout in layouts(frugal, gpus) if layout.activation_checkpoint == "full"):
            return gpus
    return None
