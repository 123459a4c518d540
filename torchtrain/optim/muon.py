"""Muon: momentum, made orthogonal as a whole matrix (Keller Jordan et al., 2024), and scaled to the size of AdamW's.

The momentum stays sharded as the weights are. In each round every rank owns one matrix: an all-to-all brings it the
shards, it does the matrix products, and a second all-to-all returns the result. So the update is the same on any mesh,
and no product is computed twice. A stack of experts travels as one matrix does, unless each rank holds whole experts.
"""

import math
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from torchtrain.placement import local
from torchtrain.torch_private import shard_offsets

_ITERATIONS, _A, _B, _C = 5, 3.4445, -4.7750, 2.0315


def orthogonalised(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Newton-Schulz iteration, which brings each singular value near 1. Each matrix of a stack is taken alone."""
    tall = matrix.size(-2) > matrix.size(-1)
    x = matrix.mT if tall else matrix
    x = (x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)).to(dtype)
    add_product = torch.addmm if x.ndim == 2 else torch.baddbmm
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = add_product(x, add_product(gram, gram, gram, beta=_B, alpha=_C), x, beta=_A)
    return x.mT if tall else x


class Muon(torch.optim.Optimizer):
    """Every rank makes it, and steps it, at the same time. `dtype` is that of the matrix products.

    Each of the `groups` has `params`, `lr` and `weight_decay`.
    """

    takes_grad_scale = True  # as torch's fused Adam: divides the gradients by `grad_scale`, and skips on `found_inf`

    def __init__(self, groups: list[dict[str, Any]], *, momentum: float, dtype: torch.dtype) -> None:
        super().__init__(groups, {"momentum": momentum})
        matrices = [p for group in groups for p in group["params"]]
        # The ranks of a round wait for the slowest, so matrices of like cost go together.
        self.matrices = sorted(matrices, key=lambda p: -p.numel() * min(p.shape[-2:]))
        self.dtype = dtype
        self.grad_scale = torch.tensor(1.0, device=matrices[0].device)
        self.found_inf = torch.tensor(0.0, device=matrices[0].device)
        for p in matrices:
            self.state[p] = {"momentum_buffer": torch.zeros_like(p)}
        self._rounds = _rounds([p for p in self.matrices if p.ndim == 2])
        stacks = [p for p in self.matrices if p.ndim == 3]
        self._rounds += _rounds([p for p in stacks if not _has_whole_matrices(p)])
        self._rounds += _rounds([p for p in stacks if _has_whole_matrices(p)], alone=True)

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        group_of = {p: group for group in self.param_groups for p in group["params"]}
        taken = 1 - self.found_inf  # a factor and not a branch, so that the host need not wait for its value
        for exchange in self._rounds:
            shards = [self._direction(p, group_of[p]["momentum"], taken) for p in exchange.matrices]
            whole = exchange.gather(shards)
            if whole.numel():
                whole = orthogonalised(whole, self.dtype).to(whole.dtype)
            for p, update in zip(exchange.matrices, exchange.scatter(whole), strict=True):
                lr, weight_decay = group_of[p]["lr"], group_of[p]["weight_decay"]
                rate = lr * 0.2 * math.sqrt(max(p.shape[-2:]))
                local(p).mul_(1 - lr * weight_decay * taken).sub_(update.float() * (rate * taken))

    def _direction(self, p: Tensor, momentum: float, taken: Tensor) -> Tensor:
        """Nesterov's momentum, on this rank's shard."""
        buffer = local(self.state[p]["momentum_buffer"])
        gradient = torch.zeros_like(buffer) if p.grad is None else (local(p.grad) / self.grad_scale).where(taken > 0, 0)
        buffer.lerp_(gradient, (1 - momentum) * taken)
        # Small gradients would vanish in float16, so they become that only once the whole has been normalised.
        return gradient.lerp_(buffer, momentum).to(torch.float32 if self.dtype == torch.float16 else self.dtype)


class _Round:
    """Matrix i goes to rank i. `boxes[rank, i]` is that rank's shard of it: its offsets, and then its sizes."""

    def __init__(self, matrices: list[Tensor], boxes: np.ndarray, rank: int) -> None:
        self.matrices, self._size = matrices, len(boxes)
        self._shape = matrices[rank].shape if rank < len(matrices) else (0,) * matrices[0].ndim
        own = boxes[:, rank] if rank < len(matrices) else np.zeros_like(boxes[:, 0])
        self._regions = [tuple(slice(at, at + size) for at, size in box.reshape(2, -1).T) for box in own]
        self._wanted_from = _senders(own, rank)
        self._sends = [_senders(boxes[:, i], i)[rank] for i in range(len(matrices))]

    def gather(self, shards: list[Tensor]) -> Tensor:
        """This rank's matrix, or an empty one if the round has none for it."""
        if self._size == 1:
            return shards[0]
        whole = shards[0].new_empty(self._shape)
        wanted = zip(self._regions, self._wanted_from, strict=True)
        places = [whole[region] if is_wanted else whole[:0] for region, is_wanted in wanted]
        sent = [shard if sends else shard[:0] for shard, sends in zip(shards, self._sends, strict=True)]
        for place, shard in zip(places, self._all_to_all(sent, places), strict=True):
            place.copy_(shard)
        return whole

    def scatter(self, whole: Tensor) -> list[Tensor]:
        """This rank's shard of each of the round's matrices."""
        if self._size == 1:
            return [whole]
        return self._all_to_all([whole[region] for region in self._regions], list(map(local, self.matrices)))

    def _all_to_all(self, sent: list[Tensor], shaped_as: list[Tensor]) -> list[Tensor]:
        """On flat buffers, since gloo's list form refuses uneven sizes."""
        inputs = [x.numel() for x in sent] + [0] * (self._size - len(sent))
        outputs = [x.numel() for x in shaped_as] + [0] * (self._size - len(shaped_as))
        received = sent[0].new_empty(sum(outputs))
        dist.all_to_all_single(received, torch.cat([x.flatten() for x in sent]), outputs, inputs)
        return [flat.view(x.shape) for flat, x in zip(received.split(outputs), shaped_as, strict=False)]


def _has_whole_matrices(stack: Tensor) -> bool:
    return all(getattr(placement, "dim", 0) == 0 for placement in getattr(stack, "placements", ()))


def _rounds(matrices: list[Tensor], *, alone: bool = False) -> list[_Round]:
    """`alone`: this rank works on its own shards, with no exchange."""
    own = [[*shard_offsets(p), *local(p).shape] for p in matrices]
    rank, boxes = 0, np.array([own])
    if not alone and any(isinstance(p, DTensor) for p in matrices):
        rank, mine = dist.get_rank(), torch.tensor(own, device=matrices[0].device)
        everyone = mine.repeat(dist.get_world_size(), 1, 1)
        dist.all_gather(list(everyone), mine)
        boxes = np.array(everyone.tolist())
    size = len(boxes)
    return [_Round(matrices[i : i + size], boxes[:, i : i + size], rank) for i in range(0, len(matrices), size)]


def _senders(boxes: np.ndarray, owner: int) -> np.ndarray:
    """For each rank, whether it sends its shard. Of the replicas of a shard, the one nearest to the owner does."""
    by_distance = np.argsort(abs(np.arange(len(boxes)) - owner), kind="stable")
    _, firsts = np.unique(boxes[by_distance], axis=0, return_index=True)
    return np.isin(np.arange(len(boxes)), by_distance[firsts])
