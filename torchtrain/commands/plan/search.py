"""The ways to lay a job out on a cluster, and the choice among them."""

import math
from bisect import bisect
from dataclasses import replace
from typing import NamedTuple, get_args

from torchtrain.commands.plan.candidate import Candidate
from torchtrain.commands.plan.cluster import Cluster
from torchtrain.commands.plan.own_workload import OwnWorkload
from torchtrain.commands.plan.speed import step_seconds
from torchtrain.commands.plan.usage import Usage, scaled, simulated
from torchtrain.config.degrees import ceil_div, divisors
from torchtrain.config.schema import ActivationCheckpoint

MOST_GPUS = 16384
# No published run that the estimate of time was fitted to or tested on shards over more ranks. Wider rings wait for
# the slowest of many more links, which the estimate does not know.
MOST_SHARDS = 128
# A layout that leaves a tenth of the usable memory free wins over a tighter one that is up to 3% faster.
ROOMY, NEAR_TIE = 0.9, 1.03
_TOLERATED_PADDING = 1.1


class Estimate(NamedTuple):
    candidate: Candidate
    usage: Usage
    seconds: float


def estimate(candidate: Candidate, usage: Usage, cluster: Cluster) -> Estimate:
    return Estimate(candidate, usage, step_seconds(candidate, usage.sent, cluster))


def search(start: Candidate, own: Estimate | None, cluster: Cluster) -> tuple[list[Estimate], Estimate | None]:
    """The best layout for each tp degree and checkpointing mode, and the best of all. `own` is the config's."""
    bases = [
        _smallest(start, cluster, tp, mode)
        for tp in _tp_degrees(start, cluster.gpus, cluster)
        for mode in get_args(ActivationCheckpoint)
    ]
    bases = [base for base in bases if base.can_be_built]
    rows, fitting = [], []
    for base in bases:
        variants = _fitting_variants(base, cluster)
        rows.append(_choose(variants, cluster) or estimate(base, scaled(base), cluster))
        fitting += variants
    for base in bases:
        for other in _unlike(base, cluster):  # these take simulations of their own, so only if they might win
            guess = _choose(_fitting_variants(other, cluster, like=base), cluster)
            if guess and _choose([*fitting, guess], cluster) is guess:
                fitting += _fitting_variants(other, cluster)
    # Each expert degree takes simulations too, so only the leading row tries them all.
    leader = (_choose(fitting, cluster) or min(rows, key=lambda row: row.usage.peak)).candidate
    for ep in set(_ep_degrees(start, cluster.gpus)) - {leader.ep}:
        other = replace(leader, ep=ep, replicas=1, rows=1)
        variants = _fitting_variants(other, cluster)
        rows.append(_choose(variants, cluster) or estimate(other, scaled(other), cluster))
        fitting += variants

    if own:
        fitting = [each for each in fitting if each.candidate != own.candidate]
        if own.usage.peak <= cluster.usable_bytes:
            fitting.append(own)
    known = {own.candidate: own} if own else {}
    best = None
    while fitting and not best:  # the recommendation rests on its own simulation
        chosen = _choose(fitting, cluster)
        assert chosen is not None
        fitting.remove(chosen)
        if chosen.candidate not in known:
            known[chosen.candidate] = estimate(chosen.candidate, simulated(chosen.candidate), cluster)
        if known[chosen.candidate].usage.peak <= cluster.usable_bytes:
            best = known[chosen.candidate]

    table = {each.candidate: known.get(each.candidate, each) for each in [*rows, own, best] if each}
    modes = get_args(ActivationCheckpoint)
    order = sorted(table, key=lambda each: (each.tp, modes.index(each.activation_checkpoint), each.ep))
    return [table[each] for each in order], best


def _tp_degrees(start: Candidate, gpus: int, cluster: Cluster) -> list[int]:
    """Those within a node, since tp's traffic holds the computation up."""
    node = gpus if gpus <= cluster.gpus_per_node else math.gcd(gpus, cluster.gpus_per_node)
    return [tp for tp in divisors(node) if start.workload.splits(gpus // tp, tp, 1)]


def _cp_degrees(base: Candidate) -> list[int]:
    return [cp for cp in divisors(base.dp) if base.workload.splits(base.dp, base.tp, cp)]


def _ep_degrees(start: Candidate, gpus: int) -> list[int]:
    """A user's function need not pass the degree on, so its model keeps the config's."""
    fits = math.gcd(start.workload.n_experts, gpus)
    if isinstance(start.workload, OwnWorkload):
        return [math.gcd(start.ep, fits)]
    return divisors(fits) if start.workload.n_experts else [start.ep if start.workload.frozen else 1]


def _smallest(start: Candidate, cluster: Cluster, tp: int, mode: ActivationCheckpoint) -> Candidate:
    """One sequence at a time, no replicas, the highest ep within a node, and the lowest cp that keeps ranks busy."""
    degrees = _ep_degrees(start, cluster.gpus)
    ep = max(filter(cluster.within_a_node, degrees), default=degrees[0])
    base = replace(start, dp=cluster.gpus // tp, tp=tp, ep=ep, replicas=1, activation_checkpoint=mode, rows=1)
    splits = [replace(base, cp=cp) for cp in _cp_degrees(base)]
    least = min(each.own_sequences * each.positions for each in splits)
    return next(each for each in splits if each.own_sequences * each.positions <= _TOLERATED_PADDING * least)


def _unlike(base: Candidate, cluster: Cluster) -> list[Candidate]:
    """A whole model on each dp rank; or if not even one sequence fits, the lowest cp at which it should."""
    if scaled(base).peak <= cluster.usable_bytes:
        return [replace(base, replicas=base.dp)] if base.dp > 1 else []
    splits = [replace(base, cp=cp) for cp in _cp_degrees(base) if cp > base.cp]
    return [each for each in splits if scaled(each, like=base).peak <= cluster.usable_bytes][:1]


def _fitting_variants(base: Candidate, cluster: Cluster, like: Candidate | None = None) -> list[Estimate]:
    """With each micro-batch size, and each number of replicas that leaves the model as sharded or whole as it is."""
    own, few = base.own_sequences, range(1, math.isqrt(base.own_sequences) + 1)
    sizes = {base.with_micro_batch(limit).rows for limit in (*few, *(ceil_div(own, n) for n in few))}
    counts = divisors(base.dp)[:-1] if base.shards > 1 else [base.dp]
    counts = [count for count in counts if replace(base, replicas=count).can_be_built]
    variants = [replace(base, replicas=replicas, rows=rows) for replicas in counts for rows in sorted(sizes)]
    estimates = [estimate(each, scaled(each, like), cluster) for each in variants]
    return [each for each in estimates if each.usage.peak <= cluster.usable_bytes]


def _choose(fitting: list[Estimate], cluster: Cluster) -> Estimate | None:
    """The fastest, or a roomy one that is nearly as fast. More than `MOST_SHARDS` are a last resort."""
    narrow = [each for each in fitting if each.candidate.shards <= MOST_SHARDS]
    ranked = sorted(narrow or fitting, key=lambda each: each.seconds)
    for each in ranked:
        if each.seconds <= NEAR_TIE * ranked[0].seconds and each.usage.peak <= ROOMY * cluster.usable_bytes:
            return each
    return ranked[0] if ranked else None


def largest_micro_batch(row: Estimate, cluster: Cluster) -> int:
    """0 if none fits. One above a rank's share of the batch needs a larger batch."""
    candidate = row.candidate
    correction = row.usage.peak - scaled(candidate).peak

    def is_too_large(rows: int) -> bool:
        n_micro_batches = 2 if rows < candidate.own_sequences else 1
        return scaled(candidate.with_batch(n_micro_batches, rows)).peak + correction > cluster.usable_bytes

    own = candidate.own_sequences
    sizes = range(1, own) if is_too_large(own) else range(own, own + cluster.usable_bytes // candidate.positions)
    return sizes.start - 1 + bisect(sizes, False, key=is_too_large)


def fewest_gpus(start: Candidate, cluster: Cluster) -> int | None:
    """The smallest part of a node, or number of whole nodes, on which full checkpointing should fit."""
    node = min(cluster.gpus_per_node, MOST_GPUS)
    degrees = _tp_degrees(start, node, cluster)
    bases = [
        replace(start, dp=8, tp=tp, cp=1, ep=1, replicas=1, activation_checkpoint="full", rows=1)
        for tp in sorted({1, degrees[-1]})
    ]
    mode = start.activation_checkpoint
    bases = [base if base.can_be_built else replace(base, activation_checkpoint=mode) for base in bases]
    for gpus in (*range(1, node), *range(node, MOST_GPUS + 1, node)):
        for base in bases:
            if gpus > cluster.gpus and gpus % base.tp == 0:
                grown = replace(base, dp=gpus // base.tp)
                # A user's model would be built anew for each of thousands of degrees.
                cp = math.gcd(start.cp, grown.dp) if isinstance(start.workload, OwnWorkload) else _cp_degrees(grown)[-1]
                if scaled(replace(grown, cp=cp), like=base).peak <= cluster.usable_bytes:
                    return gpus
    return None


def fits_at_all(start: Candidate, cluster: Cluster) -> bool:
    """With full checkpointing, and one sequence at a time."""
    bases = [_smallest(start, cluster, tp, "full") for tp in _tp_degrees(start, cluster.gpus, cluster)]
    return any(scaled(base).peak <= cluster.usable_bytes for base in bases)
