"""A plan as text."""

import textwrap
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from torchtrain.commands.plan.cluster import GIB, MARGIN, Cluster
from torchtrain.commands.plan.layout import Job
from torchtrain.commands.plan.memory import Memory
from torchtrain.commands.plan.rows import FLOPS, MOST_GPUS, NETWORK_BYTES_PER_S, NODE_BYTES_PER_S, RECOMPUTATION
from torchtrain.commands.plan.trace import outline
from torchtrain.config import JobConfig
from torchtrain.models.loss import CHUNK_TOKENS

Row = dict[str, Any]
_WIDTH = 120
_COLUMNS = {
    "layout": ["", "dp", "tp", "replicas", "checkpoint", "micro"],
    "GiB on a GPU": ["weights", "grads", "moments", "activ.", "peak"],
    "": ["fits", "max micro"],
    "GiB sent a step": ["tp", "dp", "replicas"],
    "est.": ["time"],
}


def heading(config: JobConfig, job: Job, cluster: Cluster) -> str:
    return (
        f"{config.model.init_from or config.model.flavor}: {outline(job.unsharded).n_parameters:,} parameters, "
        f"vocabulary {job.shape.vocab_size:,}, {job.precision}, steps of {job.batch_size} x {job.seq_len} tokens\n"
        f"{cluster.gpus} x {cluster.gpu_type}, {min(cluster.gpus, cluster.gpus_per_node)} to a node. A row fits if "
        f"its peak is at most {_gib(cluster.usable_bytes)} GiB: {cluster.gib:g} GiB less a margin of {MARGIN:.0%}."
    )


def table(rows: list[Row]) -> str:
    """Groups of columns side by side, each under its title, and a blank line between meshes."""
    groups = []
    for (title, names), cells in zip(_COLUMNS.items(), zip(*map(_cells, rows), strict=True), strict=True):
        lines = _aligned([names, *cells])
        groups.append([title.center(len(lines[0])), *lines])
    titles, names_line, *lines = (" | ".join(parts).rstrip() for parts in zip(*groups, strict=True))
    meshes = groupby(zip(rows, lines, strict=True), lambda pair: (pair[0]["tp"], pair[0]["replicas"]))
    return f"{titles}\n{names_line}\n" + "\n\n".join("\n".join(line for _, line in mesh) for _, mesh in meshes)


def _cells(row: Row) -> list[list[Any]]:
    mark = ">" * row["recommended"] + "*" * row["configured"]
    micro = f"{row['micro_batches']} x {row['micro_batch']}"
    return [
        [mark, *(row[key] for key in ("dp", "tp", "replicas", "activation_checkpoint")), micro],
        [_gib(row[f"{name}_bytes"]) for name in Memory._fields],
        ["yes" if row["fits"] else "NO", row["largest_micro_batch"] or "-"],
        [_gib(size) if size else "-" for size in row["sent_bytes"].values()],
        [f"{row['estimated_relative_time']:.2f}"],
    ]


def notes(config: JobConfig, job: Job) -> str:
    selective, full = (f"{RECOMPUTATION[mode] - 1:.0%}" for mode in ("selective", "full"))
    paragraphs = [
        "> is recommended, and * is the config as it stands. Micro 5 x 4 is five micro-batches of four sequences.",
        f"The peak counts tensors in eager mode, with the loss in chunks of {CHUNK_TOKENS[job.device]} tokens. The "
        "margin is for the CUDA context, NCCL and the allocator. The method was checked on CPUs, never on a GPU."
        + " training.compile is on, and is not modelled: the compiler keeps other activations."
        * config.training.compile
        + " The tokenizer was not read: if its size differs, set model.vocab_size."
        * bool(config.tokenizer.path and not (config.model.vocab_size or config.model.init_from)),
        f"The time is an estimate, relative to the best row and only for ranking. It assumes {FLOPS / 1e12:g} TFLOP/s, "
        f"{NODE_BYTES_PER_S / 1e9:g} GB/s within a node and {NETWORK_BYTES_PER_S / 1e9:g} between nodes, no overlap, "
        f"and {selective} or {full} more computation for selective or full checkpointing.",
    ]
    return "\n".join(textwrap.fill(paragraph, _WIDTH) for paragraph in paragraphs)


def recommendation(rows: list[Row]) -> str:
    (row,) = (row for row in rows if row["recommended"])
    hybrid = f" in {row['replicas']} replicas" if row["replicas"] > 1 else ""
    return (
        f"Recommended: dp {row['dp']} x tp {row['tp']}{hybrid}, checkpointing {row['activation_checkpoint']}, "
        f"micro-batch {row['micro_batch']}, with a peak of {_gib(row['peak_bytes'])} GiB. Its flags:\n"
        f"  {' '.join(row['flags'])}"
    )


def nothing_fits(cluster: Cluster, fewest: int | None) -> str:
    start = f"Nothing fits on {cluster.gpus} x {cluster.gpu_type}"
    if fewest is None:
        return f"{start}, nor on up to {MOST_GPUS}. Lower training.seq_len, or take GPUs with more memory."
    return f"{start}, at any micro-batch. It would on {fewest} GPUs: plan again with --gpus {fewest}."


def simulation(row: Row) -> str:
    run = row["simulation"]
    part = f", with {run['micro_batches']} of its {row['micro_batches']} micro-batches"
    pairs = {"peak": (run["peak_bytes"], row["peak_bytes"])}
    pairs |= {f"sent, {axis}": (size, run["planned_sent_bytes"][axis]) for axis, size in run["sent_bytes"].items()}
    figures = [
        [name, _gib(measured), _gib(planned), f"{planned / measured - 1:+.1%}"]
        for name, (measured, planned) in pairs.items()
        if planned
    ]
    collectives = [[c["axis"], c["kind"], c["ranks"], f"{c['bytes']:,}", c["calls"]] for c in run["collectives"]]
    return "\n".join(
        [
            f"The real step of row *, as rank {run['rank']} of {row['dp'] * row['tp']}, eager and on fake tensors"
            f"{part * (run['micro_batches'] < row['micro_batches'])}:",
            *_aligned([["GiB", "measured", "planned", "gap"], *figures]),
            "",
            *_aligned([["axis", "collective", "ranks", "bytes", "calls"], *collectives]),
        ]
    )


def _aligned(rows: Sequence[Sequence[Any]]) -> list[str]:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return [" ".join(f"{cell:>{width}}" for cell, width in zip(row, widths, strict=True)) for row in rows]


def _gib(size: int) -> str:
    return f"{size / GIB:.{1 if size >= GIB else 2}f}"
