"""The preference pairs in a micro-batch, and the log-probability of each response.

A pair is two neighbouring documents: the prompt with the chosen response, and the prompt with the rejected one.
"""

import hashlib
from itertools import pairwise
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from torchtrain.config.degrees import ceil_div
from torchtrain.constants import IGNORE_INDEX
from torchtrain.datasets import MicroBatch
from torchtrain.errors import UserError
from torchtrain.models import Llama
from torchtrain.models.attention import DocumentAttention
from torchtrain.objectives.batch import Batch, to_device
from torchtrain.objectives.objective import Objective, token_log_probs
from torchtrain.parallelisms.context import context_mesh
from torchtrain.parallelisms.reductions import all_reduce
from torchtrain.placement import onto

# Of a row's length. On a GPU it aligns the products, and leaves tensor parallelism few shapes to work out.
_MULTIPLE = {"cpu": 8, "cuda": 128}


class Side(NamedTuple):
    """Offsets into the flattened batch."""

    start: int
    first_target: int
    stop: int  # after its last target


class Pairs:
    """`n_targets` has the length of each chosen and rejected response: [pairs, 2], on the host."""

    def __init__(self, batch: Batch) -> None:
        if batch.host is None or batch.document_starts is None:
            raise UserError('Pairs needs a batch of preference pairs, which objective.name = "dpo" gives.')
        self._batch, self._device = batch, batch.tokens.device
        self._tokens, self._targets = batch.host.tokens.ravel(), batch.host.targets.ravel()
        at = np.flatnonzero(self._targets != IGNORE_INDEX)
        sides, counts = [], []
        for start, (first, end) in zip(
            batch.document_starts.tolist(), pairwise(at.searchsorted(batch.document_starts)), strict=False
        ):
            if first < end:  # or it is a row of padding
                sides.append(Side(start, int(at[first]), int(at[end - 1]) + 1))
                counts.append(end - first)
        self._sides = list(zip(sides[::2], sides[1::2], strict=True))
        self.n_targets = np.array(counts, np.int64).reshape(-1, 2)

    def __len__(self) -> int:
        return len(self._sides)

    def digests(self) -> list[bytes]:
        """Each pair's name, which follows from its tokens and targets alone."""
        spans = (slice(chosen.start, rejected.stop) for chosen, rejected in self._sides)
        return [hashlib.sha256(self._tokens[at].tobytes() + self._targets[at].tobytes()).digest()[:16] for at in spans]

    def log_probs(self, model: nn.Module, *, share_prompts: bool = False) -> Tensor:
        """Of each chosen and rejected response: float64 [pairs, 2], and whole on every rank that has the rows.

        With `share_prompts`, our decoder computes each prompt once where it can.
        """
        if share_prompts and len(self) and _can_share_prompts(model):
            values = self._with_shared_prompts(model)
        else:
            at = np.flatnonzero(self._targets != IGNORE_INDEX)
            values = token_log_probs(model, self._batch).flatten().index_select(0, onto(at, self._device))
        owners = np.repeat(np.arange(self.n_targets.size), self.n_targets.ravel())
        sums = values.new_zeros(self.n_targets.size, dtype=torch.float64)
        sums = sums.index_add(0, onto(owners, self._device), values.double()).view(-1, 2)
        if peers := context_mesh(model):  # each rank has some positions, and passes the gradient back to those
            sums = all_reduce(sums, peers) + (sums - sums.detach())
        return sums

    def _with_shared_prompts(self, model: nn.Module) -> Tensor:
        """The targets' log-probabilities, from one row that has each prompt once, and next to no padding."""
        kept: list[int] = []  # for each place in that row, the token's offset in the batch
        positions: list[int] = []
        documents: list[list[int]] = []  # each as its places in the row
        for chosen, rejected in self._sides:
            shared, here = self._shared_length(chosen, rejected), len(kept)
            kept += range(chosen.start, chosen.stop)
            positions += range(chosen.stop - chosen.start)
            documents.append([*range(here, len(kept))])
            there = len(kept)
            kept += range(rejected.start + shared, rejected.stop)
            positions += range(shared, rejected.stop - rejected.start)
            documents.append([*range(here, here + shared), *range(there, len(kept))])
        multiple = _MULTIPLE[self._device.type]
        padding = (0, multiple * ceil_div(len(kept), multiple) - len(kept))
        if padding[1]:
            documents.append([*range(len(kept), len(kept) + padding[1])])
        targets = np.pad(self._targets[kept], padding, constant_values=IGNORE_INDEX)
        row = to_device(MicroBatch(np.pad(self._tokens[kept], padding)[None], targets[None]), self._device)
        attend = _SharedPromptAttention(documents, self._device)
        values = token_log_probs(model, row, positions=onto(np.pad(positions, padding), self._device), attend=attend)
        return values[0].index_select(0, onto(np.flatnonzero(targets != IGNORE_INDEX), self._device))

    def _shared_length(self, chosen: Side, rejected: Side) -> int:
        """Up to the prompt's last token, which has another target on each side."""
        most = min(side.first_target - side.start for side in (chosen, rejected))
        differs = self._tokens[chosen.start :][:most] != self._tokens[rejected.start :][:most]
        return int(differs.argmax()) if differs.any() else most


class PairObjective(Objective):
    counts_pairs: ClassVar = True

    def count(self, model: nn.Module, batch: Batch) -> Tensor:
        return batch.tokens.new_full((), len(Pairs(batch)) if reports_pairs(model) else 0)


def reports_pairs(model: nn.Module) -> bool:
    """The ranks that share a sequence all have its pairs' losses, so only the first counts them."""
    peers = context_mesh(model)
    return peers is None or peers.get_local_rank() == 0


def one_pair_a_row(tokens: np.ndarray) -> MicroBatch:
    """Made-up pairs that fill these rows, with prompts of one token. No pairs cost more."""
    rows, length = tokens.shape
    targets = np.roll(tokens, -1, axis=1)
    return MicroBatch(tokens, targets, (np.arange(2 * rows + 1) * length // 2).astype(np.int32))


class _SharedPromptAttention:
    """Lays the documents out in full for the kernel, so that each response sees its prompt and not the other one."""

    def __init__(self, documents: list[list[int]], device: torch.device) -> None:
        places = np.concatenate(documents)
        self._places, self._firsts = onto(places, device), onto(np.unique(places, return_index=True)[1], device)
        self._kernel = DocumentAttention(np.cumsum([0, *map(len, documents)]), device)

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, window: int | None = None, scale: float | None = None
    ) -> Tensor:
        q, k, v = (x.index_select(1, self._places) for x in (q, k, v))
        return self._kernel(q, k, v, window, scale).index_select(1, self._firsts)


def _can_share_prompts(model: nn.Module) -> bool:
    """Only attention may look across positions. Experts count every token, and a compiled model wants one shape."""
    if not isinstance(model, Llama):
        return False
    return not (model.config.is_hybrid or model.config.n_experts or model.output.compile_backend)
