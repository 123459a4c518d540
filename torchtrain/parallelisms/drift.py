"""Parameters of which several ranks hold a copy. A checkpoint takes one rank's, so all must be the same."""

from collections import defaultdict
from functools import cache

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from torchtrain.placement import local

_TOLERANCE = 1e-5  # of a copy's norm: a GPU's kernels need not round alike each time


@torch.no_grad()
def drifted_parameters(model: nn.Module, mesh: DeviceMesh) -> list[str]:
    """Those whose copy on this rank differs from another's. All ranks call this, and the host waits for the device."""
    groups_of = cache(_groups_with_copies)
    by_group: dict[dist.ProcessGroup, dict[str, Tensor]] = defaultdict(dict)
    for name, p in model.named_parameters():
        placed = (p.device_mesh, tuple(each.is_replicate() for each in p.placements)) if isinstance(p, DTensor) else ()
        for group in groups_of(mesh, *placed) if p.requires_grad else ():
            by_group[group][name] = local(p)
    drifted = []
    for group, copies in by_group.items():
        own = torch.stack([_sum_and_norm(x) for x in copies.values()])
        everyone = own.new_empty(group.size(), *own.shape)
        dist.all_gather(list(everyone), own, group=group)
        summaries = everyone.cpu()
        spreads, norms = (summaries.amax(0) - summaries.amin(0)).amax(1), summaries[0, :, 1]
        drifted += [name for name, differs in zip(copies, spreads > _TOLERANCE * norms, strict=True) if differs]
    return drifted


def _groups_with_copies(
    mesh: DeviceMesh, own: DeviceMesh | None = None, is_replicated: tuple[bool, ...] = ()
) -> list[dist.ProcessGroup]:
    """The axes of a parameter's `own` mesh that replicate it, and those of the run's that its own leaves out."""
    ranks = set(own.mesh.flatten().tolist()) if own else set()
    groups = [mesh.get_group(name) for name in ("dp", "tp") if not ranks.issuperset(mesh[name].mesh.tolist())]
    if own:
        groups += [own.get_group(dim) for dim in range(own.ndim) if is_replicated[dim]]
    return [group for group in groups if group.size() > 1]


def _sum_and_norm(x: Tensor) -> Tensor:
    rows = x.flatten(1) if x.ndim > 1 else x.reshape(-1, 1)  # row by row, so that float64 needs no copy of the whole
    return torch.stack((rows.sum(1).double().sum(), torch.linalg.vector_norm(rows, dim=1).double().norm()))
