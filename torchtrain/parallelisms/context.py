"""Context parallelism: neighbouring dp ranks take the same sequences, and each a part of their positions.

Only the mixers look across positions. Around one the ranks trade positions for heads and back, so each runs the
ordinary kernel on whole sequences, for some of the heads. FSDP still spans all of dp, and adds up the gradients.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from torchtrain.config.degrees import ceil_div, check_context
from torchtrain.constants import IGNORE_INDEX
from torchtrain.errors import UserError
from torchtrain.models.attention import Attend, DocumentAttention, Recurrence, causal_attention, scan
from torchtrain.parallelisms.mesh import axis
from torchtrain.torch_private import all_to_all, split_axis

M = TypeVar("M", bound=nn.Module)


def apply_context_parallel(model: M, mesh: DeviceMesh, degree: int) -> M:
    """Split each sequence over `degree` dp ranks, which must all pass the model the same tokens and targets.

    The model's `forward` then gets this rank's part of both, and two keywords that it must use: `positions`, the
    places of those tokens in their sequence, and `attend`, the attention kernel. A call without targets is not split.
    """
    dp = axis(mesh, "dp")
    check_context(degree, dp.size())
    if degree > 1:
        vars(model)["context_mesh"] = split_axis(dp, {"dp_rows": dp.size() // degree, "cp": degree})["cp"]
        model.register_forward_pre_hook(lambda model, args, kwargs: _split(model, *args, **kwargs), with_kwargs=True)
    return model


def context_mesh(model: nn.Module) -> DeviceMesh | None:
    """The ranks that share this rank's sequences, if any do."""
    return vars(model).get("context_mesh")


def check_split(model: nn.Module, degree: int) -> None:
    """For a model that the user has built, which the trainer feeds by the config's degree."""
    peers = context_mesh(model)
    if (applied := peers.size() if peers else 1) != degree:
        raise UserError(
            f"parallelism.context_parallel_degree = {degree}, but the model was built for {applied}. Pass that key to "
            "parallelize_llama as context_degree, or call apply_context_parallel on the module that you return."
        )


def count_targets(model: nn.Module, targets: Tensor) -> Tensor:
    """How many of `targets` this rank's loss is summed over."""
    return own_positions(model, targets != IGNORE_INDEX).sum()


def own_positions(model: nn.Module, rows: Tensor) -> Tensor:
    """This rank's part of whole rows, padded with 0."""
    peers = context_mesh(model)
    return _own_part(rows, peers, 0) if peers else rows


def at_own_positions(model: nn.Module, part: Tensor, length: int) -> Tensor:
    """A value for each of this rank's positions, as whole rows of `length`. Other ranks' positions get 0."""
    peers = context_mesh(model)
    if peers is None:
        return part
    before, after = peers.get_local_rank(), peers.size() - 1 - peers.get_local_rank()
    return F.pad(part, (before * part.size(1), after * part.size(1)))[:, :length]


def _own_part(x: Tensor, peers: DeviceMesh, filler: int) -> Tensor:
    """All parts are equally long, since the last are padded."""
    size = ceil_div(x.size(1), peers.size())
    part = x[:, size * peers.get_local_rank() :][:, :size]
    return F.pad(part, (0, size - part.size(1)), value=filler).contiguous()


def _split(model: nn.Module, tokens: Tensor, targets: Tensor | None = None, **extras: Any) -> Any:
    if targets is None:  # whole logits would outweigh all that a split saves
        return None
    if targets.shape != tokens.shape:
        raise ValueError(f"targets have shape {tuple(targets.shape)}, but tokens {tuple(tokens.shape)}.")
    peers, starts = context_mesh(model), extras.pop("document_starts", None)
    assert peers is not None
    length, positions = tokens.size(1), extras.get("positions")
    if positions is None:
        positions = torch.arange(length, device=tokens.device)
    kernel = extras.get("attend") or (causal_attention if starts is None else DocumentAttention(starts, tokens.device))
    extras["positions"] = _own_part(positions[None], peers, 0)[0]
    if extras.get("has_target") is not None:
        size = ceil_div(length, peers.size())
        padded = np.pad(extras["has_target"], ((0, 0), (0, size * peers.size() - length)))
        extras["has_target"] = np.split(padded, peers.size(), axis=1)[peers.get_local_rank()]
    extras["attend"] = UlyssesAttention(
        kernel, length, peers.get_local_rank(), peers.size(), peers.get_group().group_name
    )
    return (_own_part(tokens, peers, 0), _own_part(targets, peers, IGNORE_INDEX)), extras


@dataclass
class UlyssesAttention:
    """`kernel` on sequences of `length`, of which each of `size` ranks holds a part. Two all-to-alls each way."""

    kernel: Attend
    length: int
    rank: int
    size: int
    group_name: str

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, window: int | None = None, scale: float | None = None
    ) -> Tensor:
        n_heads, group = q.size(2), q.size(2) // k.size(2)
        check_context(self.size, self.size, n_heads)
        # A rank gets a run of the query heads, and each KV head that those read: some may go to several ranks.
        q_heads = list(pairwise([n_heads * rank // self.size for rank in range(self.size + 1)]))
        kv_heads = [(first // group, ceil_div(end, group)) for first, end in q_heads]
        parts = [
            [x[:, :, first:end].movedim(2, 0) for x, (first, end) in ((q, queries), (k, keys), (v, keys))]
            for queries, keys in zip(q_heads, kv_heads, strict=True)
        ]
        counts = [[len(x) for x in part] for part in parts]
        sent = torch.cat([x for part in parts for x in part])  # [heads, batch, own positions, head_dim]
        received = self._trade(sent, [sum(each) for each in counts], [sum(counts[self.rank])] * self.size)
        q, k, v = self._joined(received).split(counts[self.rank], dim=2)

        read = [head // group - kv_heads[self.rank][0] for head in range(*q_heads[self.rank])]
        if len(set(Counter(read).values())) > 1:  # kernels need as many query heads for each KV head
            k, v = (torch.stack([x[:, :, head] for head in read], dim=2) for x in (k, v))
        return self._own_positions(self.kernel(q, k, v, window, scale), [each[0] for each in counts])

    def scan(self, recurrence: Recurrence, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
        """A rank runs a recurrence on some of the heads, with those heads' weights."""
        n_heads = inputs[0].size(2)
        check_context(self.size, self.size, n_heads)
        heads = list(pairwise([n_heads * rank // self.size for rank in range(self.size + 1)]))
        counts = [end - first for first, end in heads]
        received = self._trade(torch.cat(list(inputs), dim=-1).movedim(2, 0), counts, [counts[self.rank]] * self.size)
        whole = self._joined(received).split([x.size(-1) for x in inputs], dim=-1)
        own_weights = [weight[slice(*heads[self.rank])] for weight in weights]
        return self._own_positions(scan(self.kernel, recurrence, whole, own_weights), counts)

    def _joined(self, received: Tensor) -> Tensor:
        """[ranks x own heads, batch, a rank's positions, features] as [batch, positions, own heads, features]."""
        return received.unflatten(0, (self.size, -1)).permute(2, 0, 3, 1, 4).flatten(1, 2)[:, : self.length]

    def _own_positions(self, out: Tensor, counts: list[int]) -> Tensor:
        """The way back, where `counts` are each rank's heads."""
        if padding := -self.length % self.size:
            out = F.pad(out, (0, 0, 0, 0, 0, padding))
        sent = out.unflatten(1, (self.size, -1)).permute(1, 3, 0, 2, 4).flatten(0, 1)
        return self._trade(sent, [counts[self.rank]] * self.size, counts).movedim(0, 2)

    def _trade(self, x: Tensor, n_sent: list[int], n_received: list[int]) -> Tensor:
        return AllToAll.apply(x, n_sent, n_received, self.group_name)


class AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, n_sent: list[int], n_received: list[int], group_name: str) -> Tensor:
        ctx.way_back = n_received, n_sent, group_name
        return all_to_all(x, n_sent, n_received, group_name)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return all_to_all(grad, *ctx.way_back), None, None, None
