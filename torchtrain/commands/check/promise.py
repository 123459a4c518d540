"""One config is one run: the real trainer on each kind of mesh, and across a stop, against one process."""

import math
import os
import signal
from typing import Any

import torch

from torchtrain.checkpoint.store import Store
from torchtrain.commands.check.process_pool import Failed, Skipped
from torchtrain.commands.check.subject import Keys, Subject
from torchtrain.commands.plan.report import mesh_name
from torchtrain.config import JobConfig, load_config
from torchtrain.config.degrees import divisors
from torchtrain.metrics.jsonl import METRICS, read_rows
from torchtrain.startup.run import Run
from torchtrain.training.loop import train

Rows = list[dict[str, Any]]
_STEPS, _STEPS_ON_A_MESH, _SAVE_INTERVAL, _MOST_TP = 6, 3, 2, 8
# Relative. A GPU's kernels choose their order of summation by shape, and a sum of 16-bit parts is rounded in each.
_TOLERANCE, _TOLERANCE_16_BIT = {"cpu": 1e-5, "cuda": 1e-4}, 3e-2
FEATURES: dict[str, Keys] = {
    "windows and q/k norms": {"model.name": "gemma3", "model.sliding_window": 11, "model.window_pattern": "SF"},
    "LoRA": {"lora.rank": 3},
    "Muon": {"optimizer.name": "Muon"},
    "experts": {"model.n_experts": 6, "model.experts_per_token": 2, "model.expert_dim": 24},
}


def meshes(n_ranks: int) -> dict[str, Keys | None]:
    """Each kind of mesh, with None where this many ranks cannot form it."""
    degrees = _tp_degrees(n_ranks)
    tp, replicas = "parallelism.tensor_parallel_degree", "parallelism.data_parallel_replicate_degree"
    return {
        "dp": {} if n_ranks > 1 else None,
        "tp": {tp: degrees[-1]} if degrees else None,
        "dp x tp": {tp: degrees[0], "training.activation_checkpoint": "selective"} if degrees[1:] else None,
        "context parallelism": {"parallelism.context_parallel_degree": degrees[0]} if degrees else None,
        "replicas": {replicas: divisors(n_ranks)[1], "training.activation_checkpoint": "full"} if n_ranks > 1 else None,
    }


def _tp_degrees(n_ranks: int) -> list[int]:
    return [degree for degree in divisors(n_ranks) if 1 < degree <= _MOST_TP]


def _richest_mesh(n_ranks: int) -> Keys:
    kinds = meshes(n_ranks)
    return (kinds["dp x tp"] or kinds["tp"] or {}) | {"training.activation_checkpoint": "none"}


def _small_run(subject: Subject, more: Keys) -> Keys:
    """Sizes that no mesh divides evenly, packed documents, and a last micro-batch that is short."""
    n_ranks = subject.pool.size
    degrees = _tp_degrees(n_ranks)
    kv_heads = math.lcm(2, *degrees[:1], *degrees[-1:])
    shape = {"dim": 32 * kv_heads, "n_layers": 2, "n_heads": 2 * kv_heads, "n_kv_heads": kv_heads, "hidden_dim": 90}
    batch = {"steps": _STEPS, "seq_len": 37, "global_batch_size": n_ranks + 3, "micro_batch_size": n_ranks // 2 + 1}
    keys: Keys = {f"model.{key}": value for key, value in shape.items()}
    keys |= {f"training.{key}": value for key, value in batch.items()}
    keys["lr_scheduler.decay_type"] = "constant"  # so that a shorter run is the start of a longer one
    return subject.keys(keys | {"training.precision": "float32", "data.mask_documents": True} | more)


def one_process(subject: Subject) -> str:
    first, *_, last = (row["loss"] for row in _reference(subject))
    if not last < first:
        raise Failed(f"the loss went from {first:.4f} to {last:.4f} in {_STEPS} steps, where it should fall")
    return f"the loss fell from {first:.4f} to {last:.4f} in {_STEPS} steps"


def same_on_mesh(kind: str, subject: Subject) -> str:
    mesh = meshes(subject.pool.size)[kind]
    if mesh is None:
        raise Skipped(f"{subject.pool.size} rank(s) cannot form this mesh")
    return _same_as_one_process(subject, mesh)


def same_with_feature(feature: str, subject: Subject) -> str:
    if subject.pool.size == 1:
        raise Skipped("one rank forms no mesh")
    ep = math.gcd(FEATURES[feature].get("model.n_experts", 1), subject.pool.size)
    mesh = _richest_mesh(subject.pool.size) | {"parallelism.expert_parallel_degree": ep}
    return _same_as_one_process(subject, mesh, feature)


def same_compiled(subject: Subject) -> str:
    """As a large job runs. On a CPU every rank would spend most of a minute in the compiler."""
    tuned = {"training.precision": "auto", "training.compile": True}
    return _same_as_one_process(subject, _richest_mesh(subject.pool.size) | tuned, tolerance=_TOLERANCE_16_BIT)


def stop_by_signal(subject: Subject) -> str:
    """The last rank alone gets the signal, while the first save may still be written in the background."""
    if subject.known.get("shared") is False:
        raise Skipped("the nodes share no folder")
    keys = _small_run(subject, {"checkpoint.enable": True, "checkpoint.interval": _SAVE_INTERVAL})
    rows, saved = subject.pool.run(_train, load_config(overrides=keys), _SAVE_INTERVAL + 1)[0]
    step = rows[-1]["step"]
    if step == _STEPS:
        raise Failed(f"the run went on to its end after a SIGTERM in step {_SAVE_INTERVAL + 1}")
    if missing := {_SAVE_INTERVAL, step} - set(saved):
        raise Failed(f"the run stopped at step {step} with no checkpoint of step {min(missing)}")
    subject.known["stopped"] = keys
    return f"saved step {_SAVE_INTERVAL} in the background; after a SIGTERM to one rank, all saved step {step} and left"


def resume(subject: Subject) -> str:
    """From the background save on another mesh, up to a second signal; and from that save in one process."""
    if "stopped" not in subject.known:
        stop_by_signal(subject)
    keys = subject.known["stopped"]
    mesh = _richest_mesh(subject.pool.size) | {"checkpoint.load_step": _SAVE_INTERVAL}
    config = load_config(overrides=keys | mesh)
    subject.pool.run(_train, config, 2 * _SAVE_INTERVAL)
    rows, _ = subject.pool.run_alone(_train, load_config(overrides=keys))
    way = f"saved on dp {subject.pool.size}, resumed on {_describe(config, subject)}, then in one process"
    return f"{way}: {_compare(rows, _reference(subject), _TOLERANCE[subject.pool.device])}"


def _same_as_one_process(subject: Subject, mesh: Keys, feature: str = "", tolerance: float | None = None) -> str:
    expected, keys = _reference(subject, feature)[:_STEPS_ON_A_MESH], mesh | FEATURES.get(feature, {})
    config = load_config(overrides=_small_run(subject, keys | {"training.steps": _STEPS_ON_A_MESH}))
    rows, _ = subject.pool.run(_train, config)[0]
    return f"{_describe(config, subject)}: {_compare(rows, expected, tolerance or _TOLERANCE[subject.pool.device])}"


def _reference(subject: Subject, feature: str = "") -> Rows:
    name = f"reference {feature}"
    if name not in subject.known:
        config = load_config(overrides=_small_run(subject, FEATURES.get(feature, {})))
        subject.known[name], _ = subject.pool.run_alone(_train, config)
    return subject.known[name]


def _describe(config: JobConfig, subject: Subject) -> str:
    degrees = config.parallelism
    tp, replicas = degrees.tensor_parallel_degree, degrees.data_parallel_replicate_degree
    name = mesh_name(subject.pool.size // tp, tp, replicas, degrees.context_parallel_degree)
    return f"{name}, ep {degrees.expert_parallel_degree}" if degrees.expert_parallel_degree > 1 else name


def _compare(rows: Rows, expected: Rows, tolerance: float) -> str:
    """The gradient's norm too, since Adam would hide a gradient that is wrong by a constant factor."""
    steps = [row["step"] for row in rows]
    if steps != [row["step"] for row in expected]:
        raise Failed(f"the run logged steps {steps}, not 1 to {len(expected)}")
    worst = 0.0
    for row, wanted in zip(rows, expected, strict=True):
        for key, factor in (("loss", 1), ("grad_norm", 10)):
            gap = abs(float(row[key] or "nan") / wanted[key] - 1)
            if not gap <= factor * tolerance:
                raise Failed(f"{key} is {row[key]} at step {row['step']}, but {wanted[key]} in one process")
            if key == "loss":
                worst = max(worst, gap)
    return f"the losses of one process, within {worst:.0e}"


def _train(config: JobConfig, signal_at: int | None = None) -> tuple[Rows, list[int]]:
    """The run's rows, and the steps that have a checkpoint. Only rank 0's count."""

    def after_step(run: Run, step: int) -> None:
        if step == signal_at and run.peers.rank == run.peers.size - 1:
            os.kill(os.getpid(), signal.SIGTERM)

    torch.set_num_threads(1)  # this model is too small for more, and on a busy machine they only wait for each other
    train(config, after_step=after_step)
    store = Store(config.checkpoint_folder)
    return read_rows(config.dump_folder / METRICS), [step for step in range(1, _STEPS + 1) if store.path(step).exists()]
