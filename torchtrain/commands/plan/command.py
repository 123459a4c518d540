"""From a config and a cluster to the rows of a plan, printed."""

import gc
import json
import sys
from contextlib import suppress
from typing import Any

from torchtrain.commands.plan import report
from torchtrain.commands.plan.candidate import Candidate
from torchtrain.commands.plan.cluster import Cluster
from torchtrain.commands.plan.search import Estimate, estimate, fewest_gpus, fits_at_all, largest_micro_batch, search
from torchtrain.commands.plan.simulate import simulate
from torchtrain.commands.plan.speed import muon_cost
from torchtrain.commands.plan.totals import totals
from torchtrain.commands.plan.usage import Traffic, scaled, sent_over, simulated
from torchtrain.config import JobConfig
from torchtrain.config.any_shape import TransformersShape
from torchtrain.errors import UserError
from torchtrain.startup.backend_keys import refuse_backend_keys
from torchtrain.startup.local_shape import assumed_values
from torchtrain.startup.own_model import BuildModel
from torchtrain.torch_private import fake_process_group

# Those after the second hold and send what it does, and each takes as long to simulate.
_SIMULATED_MICRO_BATCHES = 2


def plan(
    config: JobConfig,
    cluster: Cluster,
    *,
    simulated_rank: int | None = None,
    as_json: bool = False,
    build: BuildModel | None = None,
) -> None:
    gc.freeze()  # or the collector would walk all of torch's objects again and again, for a quarter of the time
    try:
        _plan(config, cluster, simulated_rank, as_json, build)
    finally:
        gc.unfreeze()


def _plan(
    config: JobConfig, cluster: Cluster, simulated_rank: int | None, as_json: bool, build: BuildModel | None
) -> None:
    assumed = assumed_values(config, own_model=bool(build))
    config = config.replace(assumed)
    if by_data := {key: value for key, value in assumed.items() if key.endswith(("seq_len", "batch_size"))}:
        print(report.assumptions(by_data), end="\n\n", file=sys.stderr if as_json else sys.stdout)
    start = Candidate.of(config, cluster.gpus, build=build)
    if isinstance(shape := start.workload.shape, TransformersShape) and not build:
        refuse_backend_keys(shape, config)
    if simulated_rank is not None:
        if not 0 <= simulated_rank < cluster.gpus:
            raise UserError(f"--rank {simulated_rank} is not one of the job's ranks, 0 to {cluster.gpus - 1}.")
        start.check_mesh(cluster.gpus)
    with fake_process_group(0, cluster.gpus):
        own = estimate(start, simulated(start), cluster) if _would_train(start, cluster.gpus) else None
        estimates, best = search(start, own, cluster)
    least = best.seconds if best else min(each.seconds for each in estimates)
    rows = [
        _row(each, config, cluster)
        | {"estimated_relative_time": each.seconds / least, "configured": each is own, "recommended": each is best}
        for each in estimates
    ]
    verdict = report.recommendation(rows) if best else report.nothing_fits(cluster, fewest_gpus(start, cluster))
    if not best and not build and (flags := _flags_for_4_bits(config, cluster)):
        verdict += f"\nWith LoRA on a 4-bit base it should fit as it is: plan again with {flags}"
    if not as_json:
        workload = start.workload
        notes = report.notes(config, cluster, has_experts=workload.n_experts > 0, backend=workload.shape.backend)
        parts = report.heading(config, start, cluster), report.table(rows), notes, verdict
        print("\n\n".join(parts), flush=True)
    elif not best:
        print(verdict, file=sys.stderr)
    if simulated_rank is not None:
        (row,) = (row for row in rows if row["configured"])
        row["simulation"] = _whole_simulation(start, simulated_rank)
        if not as_json:
            print(f"\n{report.simulation(row)}")
    if as_json:
        print(json.dumps(rows, indent=2))


def _flags_for_4_bits(config: JobConfig, cluster: Cluster) -> str:
    """Empty unless the job is a fine-tuning that they would make fit."""
    if config.lora.is_nf4 or not (config.lora.rank or config.model.init_from):
        return ""
    keys: dict[str, Any] = {} if config.lora.rank else {"lora.rank": 16}
    keys |= {"lora.base_precision": "nf4"}
    fits = fits_at_all(Candidate.of(config.replace(keys), cluster.gpus), cluster)
    return " ".join(f"--{key}={value}" for key, value in keys.items()) if fits else ""


def _would_train(candidate: Candidate, gpus: int) -> bool:
    with suppress(UserError):
        candidate.check_mesh(gpus)
        return True
    return False


def _row(row: Estimate, config: JobConfig, cluster: Cluster) -> dict[str, Any]:
    candidate, usage, _ = row
    sent = _by_axis(usage.sent)
    if candidate.workload.muon_matrices:
        sent["muon"] = muon_cost(candidate).sent
    return {
        **{key: getattr(candidate, key) for key in ("dp", "tp", "cp", "replicas", "activation_checkpoint")},
        **({"ep": candidate.ep} if candidate.workload.n_experts else {}),
        "micro_batch": candidate.rows,
        "micro_batches": candidate.n_micro_batches,
        **{f"{name}_bytes": getattr(usage, name) for name in report.MEMORY},
        "fits": usage.peak <= cluster.usable_bytes,
        "largest_micro_batch": largest_micro_batch(row, cluster),
        "sent_bytes": sent,
        **totals(config, candidate, row.seconds, cluster),
        "flags": _flags(candidate, config),
    }


def _by_axis(sent: Traffic) -> dict[str, int]:
    return {axis: size for axis, size in sent._asdict().items() if size or axis in ("tp", "dp", "replicas")}


def _flags(candidate: Candidate, config: JobConfig) -> list[str]:
    values = {
        "parallelism.tensor_parallel_degree": candidate.tp,
        "parallelism.data_parallel_replicate_degree": candidate.replicas,
        "training.activation_checkpoint": candidate.activation_checkpoint,
        "training.micro_batch_size": candidate.rows,
    }
    if candidate.cp > 1 or config.parallelism.context_parallel_degree > 1:
        values["parallelism.context_parallel_degree"] = candidate.cp
    if candidate.ep > 1 or config.parallelism.expert_parallel_degree > 1:
        values["parallelism.expert_parallel_degree"] = candidate.ep
    if config.parallelism.data_parallel_degree != -1:
        values["parallelism.data_parallel_degree"] = candidate.dp
    if config.training.global_batch_size is None:  # it would follow the micro-batch
        values["training.global_batch_size"] = candidate.first_batch_size
    return [f"--{key}={value}" for key, value in values.items()]


def _whole_simulation(candidate: Candidate, rank: int) -> dict[str, Any]:
    candidate = candidate.with_batch(min(candidate.n_micro_batches, _SIMULATED_MICRO_BATCHES), candidate.rows)
    (step,) = simulate([candidate], rank, whole=True)
    return {
        "rank": rank,
        "micro_batches": candidate.n_micro_batches,
        "peak_bytes": step.peak,
        "sent_bytes": _by_axis(Traffic(*(sent_over(axis, step.collectives) for axis in Traffic._fields))),
        "planned_sent_bytes": _by_axis(scaled(candidate).sent),
        "collectives": [each._asdict() | {"calls": calls} for each, calls in sorted(step.collectives.items())],
    }
