"""What each checkpointing mode keeps and recomputes, as one rank of a job whose other ranks are fake."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from support.any_mesh import EVEN, Case, global_batch
from support.runs import ROOT
from support.watch import bytes_kept_a_position
from torch._dynamo.backends.common import aot_autograd

from torchtrain import load_config
from torchtrain.commands.plan.measure import FakeFloats
from torchtrain.models import FLAVORS, Llama
from torchtrain.parallelisms import ParallelDims, parallelize_llama
from torchtrain.torch_private import fake_process_group


def kept_a_position(shape, mode, length, *, tp=1, cp=1):
    with fake_process_group(0, cp * tp):
        mesh, model = ParallelDims(cp, tp, cp * tp).build_mesh("cpu"), Llama.on_meta(shape)
        parallelize_llama(model, mesh, precision="bfloat16", activation_checkpoint=mode, context_degree=cp)
        with FakeFloats():
            return bytes_kept_a_position(model.to_empty(device="cpu"), length)


@pytest.mark.slow
@pytest.mark.parametrize("flavor", ["llama3-8B", "llama3-70B"])
def test_what_selective_checkpointing_keeps_halves_when_tp_doubles(flavor):
    shape = replace(FLAVORS[flavor], n_layers=1)
    # q, k and v, attention's result with its float32 softmax sums, that result's projection, and the block's own.
    whole = 2 * (4 * shape.dim + 2 * shape.kv_heads * shape.head_dim) + 4 * shape.n_heads
    kept = [tp * kept_a_position(shape, "selective", 64, tp=tp) for tp in (1, 2, 4, 8)]
    assert kept == pytest.approx([whole] * 4, rel=0.01)


@pytest.mark.slow
def test_the_shipped_long_context_config_keeps_its_share_of_the_activations():
    config = load_config(ROOT / "train_configs/llama3_8b_128k.toml")
    tp, cp = config.parallelism.tensor_parallel_degree, config.parallelism.context_parallel_degree
    run = replace(config.model.shape(), n_layers=1), config.training.activation_checkpoint, config.training.seq_len // 2
    assert cp > 1
    assert cp * kept_a_position(*run, tp=tp, cp=cp) == pytest.approx(kept_a_position(*run, tp=tp), rel=0.15)


def operators_of_a_compiled_blocks_backward(tp):
    counts = Counter()

    def count(graph, _):
        counts.update(str(node.target).split(".")[1] for node in graph.graph.nodes if "." in str(node.target))
        return make_boxed_func(graph.forward)

    backend = aot_autograd(
        fw_compiler=lambda graph, _: make_boxed_func(graph.forward),
        bw_compiler=count,
        partition_fn=min_cut_rematerialization_partition,
    )
    torch._dynamo.reset()
    with fake_process_group(0, tp):
        mesh = ParallelDims(1, tp, tp).build_mesh("cpu")
        model = parallelize_llama(
            Llama(EVEN), mesh, activation_checkpoint="full", compile=True, compile_backend=backend
        )
        model.output.compile_backend = None
        model(*global_batch(Case(), 0)).backward()
    return [counts[name] for name in ("mm", "all_gather_into_tensor", "reduce_scatter_tensor")]


@pytest.mark.slow
def test_full_checkpointing_compiled_recomputes_neither_the_last_product_nor_its_reduce_scatter():
    # Each of 7 products has two for its gradients. Backward mirrors 2 gathers and 2 scatters. The rest is recomputed.
    assert operators_of_a_compiled_blocks_backward(tp=2) == [14 + 6, 2 + 2, 2 + 1]
