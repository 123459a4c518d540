"""Sums, means and maxima over one axis of the mesh, and the gradient's norm over all of it."""

import math
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from torchtrain.placement import local


def dist_sum(x: float | Tensor, mesh: DeviceMesh) -> float:
    """The sum of each rank's number over one axis, such as `mesh["dp"]`."""
    return all_reduce(_scalar(x, mesh), mesh).item()


def dist_mean(x: float | Tensor, mesh: DeviceMesh) -> float:
    """The mean over one axis. For a loss, divide the `dist_sum` of the losses by that of the targets instead."""
    return dist_sum(x, mesh) / mesh.size()


def dist_max(x: float | Tensor, mesh: DeviceMesh) -> float:
    """The maximum over one axis; NaN if any rank has NaN."""
    return all_gather(_scalar(x, mesh), mesh).max().item()


def all_reduce(x: Tensor, mesh: DeviceMesh) -> Tensor:
    """The sum over one axis as a new tensor, so that the host need not wait for it."""
    total = x.detach().clone()
    if mesh.size() > 1:
        dist.all_reduce(total, group=mesh.get_group())
    return total


def all_gather(x: Tensor, mesh: DeviceMesh) -> Tensor:
    """Each rank's tensor along one axis, stacked."""
    if mesh.size() == 1:
        return x[None]
    rows = x.new_empty(mesh.size(), *x.shape)
    dist.all_gather(list(rows), x, group=mesh.get_group())
    return rows


def _scalar(x: float | Tensor, mesh: DeviceMesh) -> Tensor:
    if mesh.ndim != 1:
        raise ValueError(
            f'cannot reduce over a {mesh.ndim}-D mesh: pass mesh["dp"]. '
            "tp peers hold the same value, and it would be counted once for each."
        )
    if isinstance(x, DTensor):
        x = x.full_tensor()
    if isinstance(x, Tensor) and x.numel() != 1:
        raise ValueError(f"expected one number, but got a tensor of shape {tuple(x.shape)}.")
    # float32 would count tokens exactly only up to 16 million.
    return torch.as_tensor(x, dtype=torch.float64, device=mesh.device_type).detach().reshape(1)


@torch.no_grad()
def global_norm(tensors: Iterable[Tensor]) -> Tensor:
    """The 2-norm of tensors that are sharded or replicated over all ranks, in one all-reduce."""
    world_size = dist.get_world_size() if dist.is_initialized() else 1
    by_shard_count: dict[int, list[Tensor]] = {}
    for x in tensors:
        n_shards = 1
        if isinstance(x, DTensor):
            if any(p.is_partial() for p in x.placements):  # a sum yet to be made, as torch's SequenceParallel leaves
                x = x.redistribute(placements=[Replicate() if p.is_partial() else p for p in x.placements])
            n_shards = math.prod(x.device_mesh.size(i) for i, p in enumerate(x.placements) if not p.is_replicate())
        by_shard_count.setdefault(n_shards, []).append(local(x))
    # world_size / n_shards ranks hold each shard, and each of them adds its share.
    shares = [_sum_of_squares(shards) * (n / world_size) for n, shards in by_shard_count.items()]
    total = torch.stack(shares).sum()
    if world_size > 1:
        dist.all_reduce(total)
    return total.sqrt().float()


def _sum_of_squares(tensors: list[Tensor]) -> Tensor:
    if all(x.is_cuda and x.dtype == torch.float32 for x in tensors):  # a few launches for all of them
        return torch.nn.utils.get_total_norm(tensors).double().square()
    # Row by row: on a CPU, one float32 sum over millions of squares is off in the fourth digit.
    return torch.cat([torch.linalg.vector_norm(x, dim=-1).flatten() for x in tensors]).double().square().sum()


@torch.no_grad()
def clip_grad_norm_(parameters: Iterable[Tensor], max_norm: float) -> Tensor:
    """Like torch's, for a model whose mesh spans all ranks. Returns the norm before clipping."""
    gradients = [p.grad for p in parameters if p.grad is not None]
    norm = global_norm(gradients)
    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    for gradient in gradients:
        local(gradient).mul_(factor)
    return norm
