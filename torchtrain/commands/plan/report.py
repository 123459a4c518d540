"""A plan as text."""

import textwrap
from typing import Any

from tabulate import tabulate

from torchtrain.commands.plan.candidate import Candidate
from torchtrain.commands.plan.cluster import MARGIN, STAND_IN, Cluster
from torchtrain.commands.plan.search import MOST_GPUS, MOST_SHARDS, NEAR_TIE
from torchtrain.commands.plan.speed import OF_BANDWIDTH
from torchtrain.config import JobConfig
from torchtrain.metrics.hardware import GIB
from torchtrain.models.loss import CHUNK_TOKENS

Row = dict[str, Any]
MEMORY = {"weights": "weights", "gradients": "grads", "moments": "moments", "activations": "activ.", "peak": "peak"}
_WIDTH = 120


def assumptions(values: dict[str, Any]) -> str:
    listed = " and ".join(f"{key} = {value}" for key, value in values.items())
    text = (
        f"This plan assumes {listed}. A fine-tuning run chooses by its data: torchtrain data shows what, to pass here "
        "as flags. It also fits its micro-batch and checkpointing to the GPU, unless they are set."
    )
    return textwrap.fill(text, _WIDTH)


def heading(config: JobConfig, candidate: Candidate, cluster: Cluster) -> str:
    workload, stage = candidate.workload, " in the largest stage" if config.stages else ""
    base = " on an nf4 base" if config.lora.is_nf4 else ""
    return (
        f"{config.model.init_from or config.model.flavor}: {workload.n_parameters:,} parameters, "
        f"vocabulary {workload.vocab_size:,}, {workload.config.training.precision}{base}, "
        f"steps of {candidate.batch_size} x {workload.seq_len} tokens{stage}\n"
        f"{cluster.gpus} x {cluster.gpu_type}, {min(cluster.gpus, cluster.gpus_per_node)} to a node. A row fits if "
        f"its peak is at most {_gib(cluster.usable_bytes)} GiB: {cluster.gib:g} GiB less a margin of {MARGIN:.0%}."
    )


def table(rows: list[Row]) -> str:
    return tabulate(map(_cells, rows), "keys", "plain", stralign="right", disable_numparse=True)


def _cells(row: Row) -> dict[str, Any]:
    sent = row["sent_bytes"]
    sizes = {"tp+cp": sent["tp"] + sent.get("cp", 0), "dp": sent["dp"] + sent.get("ep_shard", 0)}
    sizes["repl."] = sent["replicas"]
    if "ep" in row:
        sizes["ep"] = sent.get("ep", 0)
    if "muon" in sent:
        sizes["Muon"] = sent["muon"]
    return {
        "\n": (">" if row["recommended"] else "") + ("*" if row["configured"] else ""),
        "\ndp": row["dp"],
        "\ntp": row["tp"],
        "\nrepl.": row["replicas"],
        "\ncp": row["cp"],
        **({"\nep": row["ep"]} if "ep" in row else {}),
        "\ncheckpoint": row["activation_checkpoint"],
        "\nmicro": f"{row['micro_batches']} x {row['micro_batch']}",
        **{f"GiB\n{title}": _gib(row[f"{name}_bytes"]) for name, title in MEMORY.items()},
        "\nfits": "yes" if row["fits"] else "NO",
        "max\nmicro": row["largest_micro_batch"] or "-",
        **{f"sent\n{title}": _gib(size) if size else "-" for title, size in sizes.items()},
        "est.\ntime": f"{row['estimated_relative_time']:.2f}",
    }


def notes(config: JobConfig, cluster: Cluster, *, has_experts: bool, backend: str = "native") -> str:
    speeds, stand_in = cluster.speeds, "" if cluster.is_listed else f", as on an {STAND_IN}"
    paragraphs = [
        "> is recommended, and * is the config as it stands. Micro N x M is N micro-batches of M sequences. "
        "Memory is one GPU's, and sent is its GiB in a step.",
        f"The peak counts tensors in eager mode, with the loss in chunks of {CHUNK_TOKENS['cuda']} tokens. The "
        "margin is for the CUDA context, NCCL and the allocator. The method was checked on CPUs, never on a GPU.",
        f"The time is an estimate, relative to row >. It assumes {speeds.of_peak:.0%} of {speeds.tflops} TFLOP/s, and "
        f"{OF_BANDWIDTH:.0%} of a GPU's {speeds.link:g} GB/s within a node and {speeds.network:g} between nodes "
        f"(--network){stand_in}. A roomy row is preferred to one that barely fits and is up to {NEAR_TIE - 1:.0%} "
        f"faster. Sharding over more than {MOST_SHARDS} dp ranks is a last resort.",
    ]
    if has_experts:
        paragraphs.append(
            "Experts are taken to get even loads: with ep, a rank whose experts are favoured needs more memory and "
            "time. The estimate of time was fitted to dense models."
        )
    if backend == "transformers":
        paragraphs.append(
            "This model runs through transformers, whose code takes other paths on a GPU. The peak is rough and "
            "tends to be too low, so leave room. The time leaves attention out."
        )
    if config.training.compile:
        paragraphs.append("training.compile is on, and is not modelled: the compiler keeps other activations.")
    if config.training.float8:
        paragraphs.append("training.float8 is on, and is not modelled: memory and time are those of a run without it.")
    if config.tokenizer.path and not (config.model.vocab_size or config.model.init_from):
        paragraphs.append("The tokenizer was not read: if its size differs, set model.vocab_size.")
    return "\n".join(textwrap.fill(paragraph, _WIDTH) for paragraph in paragraphs)


def recommendation(rows: list[Row]) -> str:
    (row,) = (row for row in rows if row["recommended"])
    ep = f", ep {row['ep']}" if "ep" in row else ""
    return (
        f"{_totals(row)}\n\n"
        f"Recommended: {mesh_name(row['dp'], row['tp'], row['replicas'], row['cp'])}{ep}, "
        f"checkpointing {row['activation_checkpoint']}, micro-batch {row['micro_batch']}, "
        f"with a peak of {_gib(row['peak_bytes'])} GiB. Its flags:\n  {' '.join(row['flags'])}"
    )


def mesh_name(dp: int, tp: int, replicas: int, cp: int) -> str:
    name = f"dp {dp} x tp {tp}"
    if replicas > 1:
        name += f" in {replicas} replicas"
    return f"{name}, cp {cp}" if cp > 1 else name


def _totals(row: Row) -> str:
    tokens, speed, days = row["tokens"], row["estimated_tokens_per_s"], row["estimated_days"]
    time = "no estimate, which needs a listed --gpu-type and 16 bits"
    if speed:
        time = f"{float(f'{speed:.2g}'):,.0f} tokens/s. This is an estimate: measure with torchtrain check"
    if days:
        time = f"{days:,.1f} days at {time}" if days >= 1 else f"{24 * days:.2g} hours at {time}"
    disk = f"{_gib(row['checkpoint_disk_bytes'])} GiB for checkpoints of {_gib(row['checkpoint_bytes'])} GiB"
    if tokens:
        disk = f"{_gib(row['token_disk_bytes'])} GiB for the tokens, if none is seen twice; {disk}"
    return (
        f"The whole run in row >, {f'{tokens:,} tokens' if tokens else 'whose length depends on the data'}:\n"
        f"  time: {time}\n  disk: {disk}\n"
        f"  host memory: {_gib(row['save_host_bytes'])} GiB on each node during a save"
    )


def nothing_fits(cluster: Cluster, fewest: int | None) -> str:
    start = f"Nothing fits on {cluster.gpus} x {cluster.gpu_type}"
    if fewest is None:
        return f"{start}, nor on up to {MOST_GPUS}. Lower training.seq_len, or take GPUs with more memory."
    return f"{start}, at any micro-batch. It should on {fewest} GPUs: plan again with --gpus {fewest}."


def simulation(row: Row) -> str:
    run = row["simulation"]
    title = f"The real step of row *, as rank {run['rank']} of {row['dp'] * row['tp']}, eager and on fake tensors"
    if run["micro_batches"] < row["micro_batches"]:
        title += f", with {run['micro_batches']} of its {row['micro_batches']} micro-batches"
    pairs = {"peak": (run["peak_bytes"], row["peak_bytes"])}
    pairs |= {f"sent, {axis}": (size, run["planned_sent_bytes"][axis]) for axis, size in run["sent_bytes"].items()}
    gaps = [
        [name, _gib(measured), _gib(planned), f"{planned / measured - 1:+.1%}"]
        for name, (measured, planned) in pairs.items()
        if measured and planned
    ]
    compared = tabulate(gaps, ["GiB", "measured", "planned", "gap"], "plain", stralign="right", disable_numparse=True)
    return f"{title}:\n{compared}\n\n{tabulate(run['collectives'], 'keys', 'plain', intfmt=',')}"


def _gib(size: int) -> str:
    return f"{size / GIB:.{1 if size >= GIB else 2}f}"
