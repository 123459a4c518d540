"""An estimate of a step's time, from the GPUs' nominal speeds. The shares are set to match published runs on H100s."""

import math

from torchtrain.commands.plan.candidate import Job
from torchtrain.commands.plan.cluster import Cluster
from torchtrain.commands.plan.memory import traffic
from torchtrain.commands.plan.muon_cost import muon_cost
from torchtrain.commands.plan.trace import outline

OF_PEAK, OF_BANDWIDTH = 0.45, 0.6  # what a whole step's kernels, and collectives, reach
# For the matrix products, and for attention.
RECOMPUTATION = {"none": (1.0, 1.0), "selective": (1.15, 1.0), "full": (1.3, 1.3)}
_NARROWER_PRODUCTS = 0.03  # the time that each doubling of tp adds to the computation
_EXPOSED = 0.15  # of FSDP's traffic, where there is computation to hide the rest
_SECONDS_A_BLOCK = 3e-4  # in each micro-batch, however small: launching kernels, and reading the weights
_SECONDS_A_HOP = 5e-6  # of a ring that spans nodes


def step_seconds(job: Job, cluster: Cluster, *, rough: bool = False) -> float:
    """Padding included. The collectives of tp, cp and Muon hold the computation up; FSDP's run beside it."""
    model, sent, n_blocks = outline(job.unsharded), traffic(job, rough=rough), job.shape.n_layers
    products, attention = RECOMPUTATION[job.activation_checkpoint]
    flops = model.product_flops * products + model.attention_flops / 2 * attention  # kernels skip the masked half
    flops *= job.n_micro_batches * job.rows * job.positions / job.tp * (1 + _NARROWER_PRODUCTS * math.log2(job.tp))
    rate, muon = OF_PEAK * (cluster.speeds.tflops or 0) * 1e12, muon_cost(job)
    update = muon.flops / rate + muon.awaited / _bandwidth(cluster, job.dp * job.tp)
    busy = flops / rate + job.n_micro_batches * n_blocks * _SECONDS_A_BLOCK
    busy += sent.tp / _bandwidth(cluster, job.tp) + sent.cp / _bandwidth(cluster, job.tp * job.cp)
    gathers = _ring(cluster, sent.dp, job.shards, job.tp, calls=(2 + job.reshards) * n_blocks * job.n_micro_batches)
    between = _ring(cluster, sent.replicas, job.replicas, job.tp * job.shards, calls=2 * n_blocks)
    # Replicas add their gradients up during the last backward pass alone.
    beside = gathers + min(between, busy / job.n_micro_batches * 2 / 3)
    # Each second of computation hides traffic once, or more recomputation would make a step faster.
    return busy + gathers + between - (1 - _EXPOSED) * min(beside, busy) + update


def _bandwidth(cluster: Cluster, span: int, cards: int = 1) -> float:
    link, network = cluster.speeds.link, cluster.speeds.network
    return OF_BANDWIDTH * 1e9 * (link if cluster.within_a_node(span) else min(link, cards * network))


def _ring(cluster: Cluster, size: int, n_ranks: int, stride: int, calls: int) -> float:
    """NCCL uses the network card of each rank that a ring has in a node."""
    cards = max(1, min(n_ranks, cluster.gpus_per_node // stride))
    hops = 0 if cluster.within_a_node(n_ranks * stride) else calls * (n_ranks - 1)
    return size / _bandwidth(cluster, n_ranks * stride, cards) + hops * _SECONDS_A_HOP
