"""The real training step as one rank of a job, with no other ranks and no memory behind its tensors."""

import copy
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from torchtrain.commands.plan.candidate import Candidate
from torchtrain.commands.plan.measure import FakeFloats, Measurement, Span, replaced
from torchtrain.commands.plan.own_workload import OwnWorkload
from torchtrain.commands.plan.workload import Workload, with_patterns_for
from torchtrain.config.degrees import ceil_div
from torchtrain.models import LanguageModel, attention, loss, new_model
from torchtrain.models.language_model import blocks_of
from torchtrain.objectives import DPO, Batch
from torchtrain.objectives.batch import to_device
from torchtrain.objectives.pair_rows import one_pair_a_row
from torchtrain.parallelisms import ParallelDims
from torchtrain.startup.build import shard_frozen, shard_model
from torchtrain.startup.make_objective import make_objective
from torchtrain.startup.own_model import to_empty
from torchtrain.startup.run import make_optimizer
from torchtrain.torch_private import fake_process_group, fused_norm_on_cpu, own_shard, tree_leaves
from torchtrain.training.loop import train_step

_MULTIPROCESSORS = 132  # an H100's


class Collective(NamedTuple):
    axis: str  # tp, cp, ep, dp (within one copy of the model), ep_shard (the experts' dp) or replicas (between copies)
    kind: str
    ranks: int
    bytes: int  # of the whole tensor


class Simulation(NamedTuple):
    """A step of the whole model, in bytes on one rank."""

    state: np.ndarray  # its shards of the weights, of the gradients and of the optimizer's moments
    tops: np.ndarray  # the most that is live in each block's forward pass, in the head, and in each backward pass
    kept: int  # what the blocks' forward passes have added
    collectives: Counter[Collective]

    @property
    def peak(self) -> int:
        return int(self.tops.max())


def simulate(candidates: Sequence[Candidate], rank: int = 0, *, whole: bool = False) -> list[Simulation]:
    """A step for each of `candidates`, which differ only in their batch.

    Unless `whole`, only a few blocks are run, and only the last micro-batch, which meets the others' gradients.
    """
    first, workload = candidates[0], candidates[0].workload
    own = workload if isinstance(workload, OwnWorkload) else None
    frozen, frozen_stand_ins = _to_run(workload.frozen, whole or bool(own)) if workload.frozen else (None, ())
    config = first.as_config().replace({"training.compile": False, "training.float8": False})
    simulations = []
    with ExitStack() as stack:
        if not dist.is_initialized():  # a search keeps one group, and so DTensor's caches, for all its candidates
            stack.enter_context(fake_process_group(rank, first.dp * first.tp))
        if workload.device == "cuda":
            _keep_what_a_gpu_keeps(workload, stack)
        mesh = ParallelDims(first.dp, first.tp, first.dp * first.tp).build_mesh("cpu")
        if own:
            stack.enter_context(own.simulating())
            model, stand_ins = own.sharded(config, mesh), cast(Sequence[int], own.stand_ins)
        else:
            model, stand_ins = _to_run(workload, whole)
            shard_model(model, with_patterns_for(model, config), mesh)
        if frozen:
            shard_frozen(frozen, config, mesh)
        stack.enter_context(FakeFloats())
        objective = make_objective(config, lambda _: cast(LanguageModel, frozen).to_empty(device="cpu"))
        if isinstance(objective, DPO):  # the reference's pass keeps nothing, so it never makes the peak
            objective = DPO(
                config.objective, defaultdict(lambda: [0.0, 0.0]), not (own or workload.config.training.compile)
            )
        optimizer = make_optimizer(to_empty(model, "cpu"), config, torch.device("cpu"))
        for candidate in candidates:
            batches = [_fake_batch(candidate)] * (candidate.n_micro_batches if whole else 1)
            if len(batches) < candidate.n_micro_batches:
                for p in optimizer.parameters.values():
                    p.grad = torch.empty_like(p)
            state, left_out = _state_bytes(model, optimizer.state_dict()["state"], stand_ins)
            held = [*model.parameters(), *(p.grad for p in model.parameters() if p.grad is not None)]
            if frozen:
                more_state, more_left_out = _state_bytes(frozen, {}, frozen_stand_ins)
                state, left_out, held = state + more_state, left_out + more_left_out, [*held, *frozen.parameters()]
            with Measurement().counting([*held, optimizer.state_dict()]) as measurement, ExitStack() as hooks:
                del held  # the step frees the gradients
                if not whole:
                    _mark_blocks(model, measurement, hooks)
                    for name, block in frozen.layers.named_children() if frozen else ():
                        hooks.enter_context(_begins(block, ("frozen", int(name)), measurement))
                train_step(model, objective, optimizer, batches, mesh["dp"], config.optimizer.lr)
            simulations.append(_replay(measurement.spans, stand_ins, candidate, state, left_out))
    return simulations


def _to_run(workload: Workload, whole: bool) -> tuple[LanguageModel, Sequence[int]]:
    """A new model, and for each of the real one's blocks the one that is run in its place."""
    if whole:
        return new_model(workload.shape), range(len(workload.stand_ins))
    return copy.deepcopy(workload.short_model), workload.stand_ins


def _state_bytes(model: nn.Module, states: dict[str, Any], stand_ins: Sequence[int]) -> tuple[np.ndarray, int]:
    """The whole model's weights, gradients and moments; and how much the blocks that are left out would hold now."""
    copies = {p: stand_ins.count(i) for i, block in _numbered_blocks(model) for p in block.parameters()}
    total, left_out = np.zeros(3, np.int64), 0
    for name, p in model.named_parameters():
        weight = own_shard(p).nbytes
        moments = sum(own_shard(x).nbytes for x in tree_leaves(states.get(name, {})) if x.ndim)
        total += copies.get(p, 1) * np.array([weight, weight if p.requires_grad else 0, moments])
        left_out += (copies.get(p, 1) - 1) * (weight + moments + (0 if p.grad is None else weight))
    return total, left_out


def _numbered_blocks(model: nn.Module) -> list[tuple[int, nn.Module]]:
    """A model that lacks some of its blocks has kept the others' numbers."""
    if isinstance(model, LanguageModel):
        return [(int(name), block) for name, block in model.layers.named_children()]
    return list(enumerate(blocks_of(model).values()))


def _mark_blocks(model: nn.Module, measurement: Measurement, hooks: ExitStack) -> None:
    """Begin a span at each block's forward and backward pass, ahead of FSDP's own hooks."""

    def after(label: Any, module: Any, args: Any, result: Any) -> None:
        output: Tensor = tree_leaves(result)[0]
        if output.requires_grad:
            output.register_hook(lambda _: measurement.begin(label))

    for i, block in _numbered_blocks(model):
        hooks.enter_context(_begins(block, ("forward", i), measurement))
        hooks.enter_context(block.register_forward_hook(partial(after, ("backward", i)), prepend=True))
    if isinstance(model, LanguageModel):
        hooks.enter_context(_begins(model.output, "head", measurement))


def _begins(module: nn.Module, label: Any, measurement: Measurement) -> RemovableHandle:
    return module.register_forward_pre_hook(lambda *_: measurement.begin(label), prepend=True)


def _replay(
    spans: list[Span], stand_ins: Sequence[int], candidate: Candidate, state: np.ndarray, live: int
) -> Simulation:
    """Extend a step to the model's depth: each block adds and frees what its stand-in did."""
    by_label = {span.label: span for span in spans}
    frozen = [("frozen", i) for i in candidate.workload.frozen.stand_ins] if candidate.workload.frozen else []
    forward = [("forward", i) for i in stand_ins]
    backward = [("backward", i) for i in reversed(stand_ins)]
    if not isinstance(candidate.workload, OwnWorkload):  # whose step has been run in full
        spans = [by_label[label] for label in (None, *frozen, *forward, "head", *backward) if label in by_label]
    tops, collectives = [], Counter[Collective]()
    for span in spans:
        tops.append(live + span.top - span.start)
        live += span.end - span.start
        for (kind, ranks, size), calls in span.collectives.items():
            if len(ranks) > 1:
                collectives[Collective(_axis(kind, ranks, candidate), kind, len(ranks), size)] += calls
    kept = sum(by_label[label].end - by_label[label].start for label in forward if label in by_label)
    return Simulation(state, np.array(tops), kept, collectives)


def _axis(kind: str, ranks: tuple[int, ...], candidate: Candidate) -> str:
    """By the group's size and stride. Of two axes with the same ranks, the later one here gives the name."""
    group = len(ranks), ranks[1] - ranks[0]
    if kind == "all-to-all":
        return "ep" if group == (candidate.ep, 1) else "cp"
    axes = {(candidate.expert_shards, candidate.ep): "ep_shard"} if candidate.workload.n_experts else {}
    axes[candidate.shards, candidate.tp] = "dp"
    axes[candidate.tp, 1] = "tp"
    axes[candidate.replicas, candidate.tp * candidate.shards] = "replicas"
    return axes.get(group, "dp")  # as is a collective over all ranks


def _fake_batch(candidate: Candidate) -> Batch:
    workload = candidate.workload
    if workload.config.objective.takes_pairs:
        return to_device(one_pair_a_row(np.zeros((candidate.rows, workload.seq_len), np.int64)), torch.device("cpu"))
    tokens, targets = torch.zeros(2, candidate.rows, workload.seq_len, dtype=torch.int64)
    starts = np.arange(candidate.rows + 1) * workload.seq_len
    if workload.config.data.mask_documents and workload.shape.backend == "transformers":  # two to a row need a mask
        return Batch(tokens, targets, np.union1d(starts, starts[:-1] + 1))
    if workload.config.data.mask_documents and workload.device == "cpu":  # a CPU has a kernel of its own for these
        return Batch(tokens, targets, starts)
    return Batch(tokens, targets, None)


def _keep_what_a_gpu_keeps(workload: Workload, stack: ExitStack) -> None:
    """The mesh is on the CPU, since a torch without CUDA cannot even fake a GPU."""
    stack.enter_context(fused_norm_on_cpu())
    stack.enter_context(replaced(loss, "CHUNK_TOKENS", {"cpu": loss.CHUNK_TOKENS["cuda"]}))
    stack.enter_context(replaced(loss, "_needs_aligned_logits", lambda _: True))
    has_flash = workload.config.training.precision != "float32"
    has_documents = workload.config.data.mask_documents or workload.config.objective.takes_pairs
    is_varlen = has_documents or getattr(workload.shape, "sliding_window", None)
    if not has_flash or (is_varlen and not attention._FLASH_GROUPS_HEADS):
        attend = partial(_with_repeated_heads, F.scaled_dot_product_attention)
        stack.enter_context(replaced(F, "scaled_dot_product_attention", attend))
    if has_flash:
        attend = partial(_with_workspace, F.scaled_dot_product_attention, workload.config.training.deterministic)
        stack.enter_context(replaced(F, "scaled_dot_product_attention", attend))
        # A window is one call, as no window is, and so are documents.
        stack.enter_context(
            replaced(attention, "_one_call_a_document", lambda _, *qkv: attention.causal_attention(*qkv))
        )
        stack.enter_context(replaced(attention, "_banded", lambda q, k, v, *_: attention.causal_attention(q, k, v)))
    if torch.__version__ >= "2.12":  # the head's gradient is added up in place
        stack.enter_context(replaced(loss, "_add_product", lambda *_, **__: None))


def _with_workspace(attend: Any, deterministic: bool, q: Any, k: Any, v: Any, *args: Any, **kwargs: Any) -> Any:
    """Backward adds up q's gradient in float32. To repeat bit for bit, it takes a copy for each idle multiprocessor."""
    n_bytes = 4 * q.numel()
    if deterministic:
        n_bytes *= ceil_div(_MULTIPROCESSORS, q.size(0) * q.size(1))
        if k.size(1) < q.size(1):  # FlashAttention also has the gradients of k and v for each query head
            n_bytes += 2 * q.nbytes
    out, workspace = attend(q, k, v, *args, **kwargs), []
    if q.requires_grad:
        out.register_hook(lambda _: workspace.append(torch.empty(n_bytes // 4, dtype=torch.float32)))
        q.register_hook(lambda _: workspace.clear())
    return out


def _with_repeated_heads(attend: Any, q: Any, k: Any, v: Any, *args: Any, **kwargs: Any) -> Any:
    """Of CUDA's attention kernels, only the 16-bit ones take grouped heads."""
    k, v = (x if x.size(1) == q.size(1) else x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    return attend(q, k, v, *args, **kwargs)
