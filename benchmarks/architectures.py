"""A mixture of experts and a Gated DeltaNet hybrid beside transformers, in interleaved rounds.

    python -m benchmarks.architectures [moe] [hybrid] [--every-way]

transformers runs in several ways, and the ratios are against the fastest. `toy-moe` and `toy-hybrid` rehearse it.
"""

import argparse
import multiprocessing
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.compare import cpu_name, data_flags, report, run_rounds
from benchmarks.measure import matrix_peak
from benchmarks.workloads import Job, Workload
from torchtrain.config.model import ModelSection
from torchtrain.config.shape import LlamaConfig
from torchtrain.models import new_model
from torchtrain.runtime.device import compute_dtype, device_type

Way = tuple[bool, dict[str, str]]  # whether it is compiled, and the options of peers/run_transformers.py


def moe(dim: int, n_layers: int) -> LlamaConfig:
    """Experts as wide as Qwen3-30B-A3B's, for the model's width."""
    experts = {"n_experts": 64, "experts_per_token": 8, "expert_dim": dim * 3 // 8}
    heads = {"n_heads": 8, "n_kv_heads": 2, "head_dim": dim // 8}
    return ModelSection(name="qwen3_moe", dim=dim, n_layers=n_layers, vocab_size=32000, **heads, **experts).shape()


def hybrid(dim: int, n_layers: int) -> LlamaConfig:
    """At a width of 1024 these are the blocks of Qwen3.5 0.8B: three of Gated DeltaNet to one of attention."""
    sizes = {"dim": dim, "n_layers": n_layers, "hidden_dim": dim * 7 // 2, "vocab_size": 32000, "tie_embeddings": True}
    heads = {"n_heads": 8, "n_kv_heads": 2, "head_dim": dim // 4}
    delta = {"delta_key_heads": 16, "delta_value_heads": 16, "delta_key_dim": dim // 8, "delta_value_dim": dim // 8}
    return ModelSection(name="qwen3_5", **sizes, **heads, **delta).shape()


WORKLOADS = {
    "moe": Workload(moe(512, 8), batch=2, seq_len=2048),
    "hybrid": Workload(hybrid(1024, 8), batch=1, seq_len=2048),
    "toy-moe": Workload(moe(64, 1), batch=2, seq_len=64),
    "toy-hybrid": Workload(hybrid(64, 4), batch=1, seq_len=64),
}


def ways_of_transformers(shape: LlamaConfig, *, every: bool) -> list[Way]:
    """Its "batched_mm" copies an expert's weights for each token, which would take tens of gigabytes a layer."""
    grouped = {"experts": "grouped_mm"} if shape.n_experts else {}
    ways: list[Way] = [(False, grouped)]
    if shape.n_experts:
        ways.append((False, {"experts": "eager"}))
    if every:
        ways += [(False, grouped | {"attention": "eager"}), (True, grouped | {"graphs": "by layer"}), (True, grouped)]
    return ways


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=1, help="timed steps in each round")
    parser.add_argument("--every-way", action="store_true", help="also try transformers' slower and compiled ways")
    parser.add_argument("--eager", action="store_true", help="do not compile torchtrain")
    parser.add_argument("--precision", choices=["bfloat16", "float32"], help="default: bfloat16 where it is fast")
    parser.add_argument("--device", default="auto", choices=["auto", "cuda", "cpu"])
    parser.add_argument("--minutes", type=float, default=15, help="in all. --every-way needs more")
    options = parser.parse_args()
    names, started = options.workloads or ["moe", "hybrid"], time.monotonic()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"unknown workload {unknown.pop()}")
    device = device_type(options.device, 1)
    # In a process that ends, so that this one holds no GPU memory.
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        has_bfloat16 = pool.apply(compute_dtype, ("auto", device)) == torch.bfloat16
        precision = options.precision or ("bfloat16" if has_bfloat16 else "float32")
        peak = pool.apply(matrix_peak, (device, precision))
    print(f"{device} with {cpu_name()}, {precision}, torch {torch.__version__}, matrix peak {peak / 1e9:,.0f} GFLOP/s")
    steps = options.rounds * options.steps + 2  # one to start, and one so that the last round's is not the end
    with tempfile.TemporaryDirectory() as folder:
        flags = {"torchtrain": data_flags(Path(folder))}
        for number, name in enumerate(names, 1):
            work = WORKLOADS[name]
            jobs = [Job("torchtrain", not options.eager, work, steps, device, precision)]
            for compiled, keys in ways_of_transformers(work.shape, every=options.every_way):
                jobs.append(Job("transformers", compiled, work, steps, device, precision, tuple(keys.items())))
            print(f"\n### {name}, {new_model(work.shape).n_parameters:,} parameters\n", flush=True)
            # With a deadline, a way that fails is named and left out.
            deadline = started + 60 * options.minutes * number / len(names)
            report(run_rounds(jobs, options.rounds, options.steps, Path(sys.executable), flags, deadline), peak, None)


if __name__ == "__main__":
    main()
