"""Sharding of weights, gradients and optimizer state over the dp axis."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

from torchtrain.config.degrees import check_replicas
from torchtrain.config.schema import Precision
from torchtrain.models.experts import stacked_parameters
from torchtrain.models.nf4 import is_nf4
from torchtrain.parallelisms.adapting import adapt_once
from torchtrain.parallelisms.mesh import axis
from torchtrain.placement import local
from torchtrain.runtime.device import compute_dtype
from torchtrain.torch_private import fsdp_placements, split_axis

M = TypeVar("M", bound=nn.Module)


def apply_fsdp(
    model: M,
    mesh: DeviceMesh,
    blocks: Iterable[nn.Module],
    *,
    precision: Precision = "float32",
    reshard_after_forward: bool = True,
    replicate_degree: int = 1,
    cast_inputs: bool = True,
    expert_mesh: DeviceMesh | None = None,
) -> M:
    """Shard `model` over the dp axis, after any tensor parallelism. Gradients are averaged over dp, in float32.

    Each of `blocks`, given in the order that they run, is gathered on its own, and the rest of the model as one.
    `replicate_degree` copies of the model are kept, each sharded over neighbouring dp ranks.
    `cast_inputs` turns their floating-point arguments into `precision`.
    `expert_mesh` shards the experts in place of dp: see `apply_expert_parallel`.
    """
    adapt_once(model, precision)
    dp = axis(mesh, "dp")
    check_replicas(replicate_degree, dp.size())
    n_shards = dp.size() // replicate_degree
    if replicate_degree > 1:
        dp = split_axis(dp, {"dp_replicate": replicate_degree, "dp_shard": n_shards})
    policy = MixedPrecisionPolicy(
        param_dtype=compute_dtype(precision, mesh.device_type),
        reduce_dtype=torch.float32,
        cast_forward_inputs=cast_inputs,
    )
    blocks = list(blocks)
    n_expert_shards = n_shards if expert_mesh is None else expert_mesh.size(-1)
    for block in blocks:
        # Backward needs the last block again at once.
        reshard = reshard_after_forward and max(n_shards, n_expert_shards) > 1 and block is not blocks[-1]
        is_look_up = type(block).forward is nn.Embedding.forward  # whose backward does not read the table
        # Experts stay in their block's unit. In one of their own, inside a checkpointed block, backward would fail.
        place = _expert_placements(block, n_expert_shards, expert_mesh).get if stacked_parameters(block) else None
        unit = fully_shard(block, mesh=dp, mp_policy=policy, reshard_after_forward=reshard, shard_placement_fn=place)
        unit.set_unshard_in_backward(not is_look_up)
    fully_shard(model, mesh=dp, mp_policy=policy, reshard_after_forward=False)
    return model


def _expert_placements(block: nn.Module, n_shards: int, mesh: DeviceMesh | None) -> dict[Tensor, Any]:
    """Whole experts if each rank gets as many, else a part of each. Only the first dimension may split unevenly."""
    shards = {}
    quantised = {p for name, p in block.named_parameters() if is_nf4(name)}  # whose rows stay whole
    for p in stacked_parameters(block):
        sizes = local(p).shape[: 2 if p in quantised else None]
        shards[p] = Shard(next((dim for dim, size in enumerate(sizes) if size % n_shards == 0), 0))
    if mesh is None:
        return shards
    on_mesh = fsdp_placements(mesh)
    return {p: on_mesh(shard) for p, shard in shards.items()}


@contextmanager
def resharding(model: nn.Module) -> Iterator[None]:
    """For forward passes with no backward, after which FSDP would keep some weights gathered."""
    try:
        yield
    finally:
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """No dropout and no gradients in the block. After it, the model is as training needs it."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad(), resharding(model):
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode
