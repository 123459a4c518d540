"""Three steps on a mesh, and the same steps of a model written apart to compare them with."""

import functools
from dataclasses import dataclass, replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import DTensor

from support.reference import Reference
from torchtrain.config.schema import OptimizerSection
from torchtrain.datasets import MicroBatch
from torchtrain.models import Llama, LlamaConfig, loss, softmax
from torchtrain.objectives import NextToken
from torchtrain.objectives.batch import to_device
from torchtrain.optim.update import Optimizer
from torchtrain.parallelisms import ParallelDims, data_rank_and_size, dist_sum, parallelize_llama
from torchtrain.placement import local
from torchtrain.training.loop import train_step

EVEN = LlamaConfig(dim=64, n_layers=2, n_heads=8, n_kv_heads=4, hidden_dim=96, vocab_size=256)
ODD = LlamaConfig(dim=56, n_layers=2, n_heads=4, hidden_dim=130, vocab_size=257)
SEED, STEPS, LR = 7, 3, 1e-3


@dataclass(frozen=True)
class Case:
    shape: LlamaConfig = EVEN
    seq_len: int = 16
    batch: int = 12
    micro: int = 12
    documents: bool = False
    precision: str = "float32"
    activation_checkpoint: str = "none"
    compile: str | None = None
    reshard: bool = True
    replicas: int = 1
    context: int = 1
    experts: int = 1
    float8: bool = False


def global_batch(case, step):
    generator = torch.Generator().manual_seed(step)
    tokens, targets = torch.randint(case.shape.vocab_size, (2, case.batch, case.seq_len), generator=generator)
    targets[0, : case.seq_len // 2] = -100  # ranks and micro-batches hold different numbers of targets
    targets[1] = -100
    return tokens, targets


def cut(case, step):
    """Where the second document of each row starts."""
    return 2 + step if case.documents else case.seq_len


@functools.cache
def plain_run(case):
    model = Llama(case.shape)
    model.init_weights(SEED)  # only the numbers are taken, and digests of the first release pin those
    return reference_run(case, dict(model.named_parameters()), Reference(case.shape))


def reference_run(case, weights, reference):
    """One process, whole logits, torch's own cross-entropy, clipping and AdamW. Each document runs alone."""
    named = {name: x.detach().clone().requires_grad_() for name, x in weights.items()}
    decayed = [name for name in named if named[name].ndim > 1 and "embeddings" not in name]
    groups = [
        {"params": [named[name] for name in decayed], "weight_decay": 0.1},
        {"params": [named[name] for name in named if name not in decayed], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=LR, betas=(0.9, 0.95))
    run = {"weights": {name: p.detach().clone() for name, p in named.items()}, "losses": [], "norms": []}
    for step in range(STEPS):
        tokens, targets = global_batch(case, step)
        parts = [part for part in tokens.tensor_split([cut(case, step)], 1) if part.numel()]
        mean = reference.loss(torch.cat([reference.logits(named, part) for part in parts], 1), targets)
        mean.backward()
        run.setdefault("gradients", {name: p.grad.clone() for name, p in named.items()})
        run["losses"].append(mean.item())
        run["norms"].append(torch.nn.utils.clip_grad_norm_(named.values(), 1.0).item())
        optimizer.step()
        optimizer.zero_grad()
    return run


@functools.cache
def mesh_of(dp, tp, device):
    return ParallelDims(dp, tp, dist.get_world_size()).build_mesh(device)


def build(case, mesh, make=Llama):
    with torch.device("meta"):
        model = make(case.shape)
    parallelize_llama(
        model,
        mesh,
        precision=case.precision,
        float8=case.float8,
        activation_checkpoint=case.activation_checkpoint,
        compile=bool(case.compile),
        compile_backend=case.compile,
        reshard_after_forward=case.reshard,
        replicate_degree=case.replicas,
        context_degree=case.context,
        expert_degree=case.experts,
    )
    model.to_empty(device=mesh.device_type).init_weights(SEED)
    return model, Optimizer(model, OptimizerSection(), max_norm=1.0, scale_loss=case.precision == "float16")


def micro_batches(case, step, mesh):
    rank, size = data_rank_and_size(mesh, case.context)
    tokens, targets = global_batch(case, step)
    padding = (0, 0, 0, -case.batch % size)
    tokens, targets = (F.pad(x, padding, value=v).chunk(size) for x, v in ((tokens, 0), (targets, -100)))
    batches = []
    for x, y in zip(*(rows[rank].split(case.micro) for rows in (tokens, targets)), strict=True):
        starts = [row * case.seq_len + at for row in range(len(x)) for at in (0, cut(case, step))] + [x.numel()]
        starts = torch.tensor(starts, dtype=torch.int32).numpy() if case.documents else None
        batches.append(to_device(MicroBatch(x.numpy(), y.numpy(), starts), torch.device(mesh.device_type)))
    return batches


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def loss_graphs():
    kernels = softmax._top_and_total, softmax._scaled_exp
    return sum(len(torch._dynamo.eval_frame._debug_get_cache_entry_list(f.__code__)) for f in kernels)


@mock.patch.dict(loss.CHUNK_TOKENS, cpu=29, cuda=29)  # several chunks, the last one short
def sharded_run(case, dp, tp, device, make=Llama):
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    mesh = mesh_of(dp, tp, device)
    model, optimizer = build(case, mesh, make)
    run = {"weights": {name: whole(p).detach().cpu().clone() for name, p in model.named_parameters()}}
    run |= {"losses": [], "norms": []}

    def keep_raw_gradients(*_):
        scale = optimizer.loss_scale
        run.setdefault("gradients", {n: (whole(p.grad) / scale).cpu() for n, p in model.named_parameters()})

    optimizer.optimizers[0].register_step_pre_hook(keep_raw_gradients)
    for step in range(STEPS):
        result = train_step(model, NextToken(), optimizer, micro_batches(case, step, mesh), mesh["dp"], lr=LR)
        run["losses"].append(dist_sum(result.loss_sum, mesh["dp"]) / dist_sum(result.count, mesh["dp"]))
        run["norms"].append(result.grad_norm.item())
    run["own_norm_weights"] = [local(p).tolist() for name, p in model.named_parameters() if "norm" in name]
    run["loss_graphs"] = loss_graphs()
    run["compiled_graphs"] = torch._dynamo.utils.counters["stats"]["unique_graphs"] - run["loss_graphs"]
    run["graph_breaks"] = len(torch._dynamo.utils.counters["graph_break"])
    return run


def check(ranks, case, dp, tp, device, bound=1e-5):
    runs = ranks(dp * tp, device)(sharded_run, case, dp, tp, device)
    return compare(runs, plain_run(Case(case.shape, case.seq_len, case.batch, documents=case.documents)), tp, bound)


def compare(runs, expected, tp, bound=1e-5):
    for rank, run in enumerate(runs):
        torch.testing.assert_close(run["weights"], expected["weights"], rtol=0, atol=0)
        assert run["losses"] == pytest.approx(expected["losses"], abs=bound)
        assert run["norms"] == pytest.approx(expected["norms"], abs=bound)
        assert run["gradients"].keys() == expected["gradients"].keys()
        for name, gradient in expected["gradients"].items():
            # Relative to each parameter's own gradient, since many are themselves smaller than the bound.
            assert (run["gradients"][name] - gradient).norm() <= bound * gradient.norm(), name
        assert run["own_norm_weights"] == runs[rank - rank % tp]["own_norm_weights"], "tp peers drifted apart"
    return runs


CASES = {
    "even": Case(),
    "odd": Case(ODD, seq_len=13, batch=7),
    "accumulated": Case(ODD, seq_len=13, batch=7, micro=1),
    "tied": Case(replace(ODD, tie_embeddings=True), seq_len=13, batch=7, micro=2),
    "selective": Case(ODD, seq_len=13, batch=7, activation_checkpoint="selective"),
    "full": Case(ODD, seq_len=13, batch=7, activation_checkpoint="full"),
    "documents": Case(documents=True, activation_checkpoint="selective"),
    "kept-gathered": Case(micro=2, reshard=False),
    "sequence-shorter-than-tp": Case(seq_len=3),
}
