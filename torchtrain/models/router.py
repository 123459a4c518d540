"""The router of a mixture of experts: which experts a token takes, and with what weights. It computes in float32."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial

from torchtrain.config.shape import LlamaConfig
from torchtrain.models.initialisation import Normal


class Balance(NamedTuple):
    """What the trainer gives a router for one call. See `optim/balance.py`."""

    counted: Tensor  # [tokens]: 1 for each of this rank's tokens, and 0 for padding
    pressure: Tensor  # [experts]: the balance loss's gradient for a token's probability of each expert
    tally: Tensor  # [2, experts]: backward adds each expert's tokens, and its probabilities, to this one's `grad`


class Router(nn.Module):
    selection_bias: Tensor | None

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.per_token, self.scores = config.experts_per_token, config.router_scores
        self.normalise, self.scale = config.router_normalise, config.router_scale
        self.n_groups, self.groups_per_token = config.expert_groups, config.groups_per_token
        self.weight = nn.Parameter(torch.empty(config.n_experts, config.dim, dtype=torch.float32))
        bias = torch.empty(config.n_experts, dtype=torch.float32) if config.router_bias else None
        self.register_buffer("selection_bias", bias)
        self.init = {"weight": Normal(0.02), "selection_bias": 0.0}
        self.hf_names = {"selection_bias": "e_score_correction_bias"}

    def extra_repr(self) -> str:
        return f"{self.per_token} of {len(self.weight)}, scores={self.scores}"

    def choose(self, scores: Tensor) -> Tensor:
        """Each token's experts, as [tokens, per_token]."""
        if self.selection_bias is not None:
            scores = scores + self.selection_bias
        if self.groups_per_token < self.n_groups:
            groups = scores.unflatten(-1, (self.n_groups, -1))
            best = _top_k(groups.topk(min(2, groups.size(-1))).values.sum(-1), self.groups_per_token)
            is_open = torch.zeros_like(groups[..., 0], dtype=torch.bool).scatter(-1, best, True)
            scores = groups.where(is_open[..., None], -torch.inf).flatten(-2)
        return _top_k(scores, self.per_token)

    def forward(self, x: Tensor, balance: Balance | None = None) -> tuple[Tensor, Tensor]:
        """For [tokens, dim], the weights of each token's experts, and those experts."""
        dtype = torch.promote_types(x.dtype, torch.float32)
        weight = self.weight.to_local(grad_placements=[Partial()]) if isinstance(self.weight, DTensor) else self.weight
        logits = F.linear(x.to(dtype), weight.to(x.dtype).to(dtype))  # rounded as FSDP does, so also without it
        scores = logits.softmax(-1) if self.scores == "softmax" else logits.sigmoid()
        chosen = self.choose(scores.detach())
        weights = scores.gather(-1, chosen)
        weights = (_summing_to_one(weights) if self.normalise else weights) * self.scale
        if balance is not None and weights.requires_grad:
            probabilities = scores if self.scores == "softmax" else _summing_to_one(scores)
            weights = _Balanced.apply(weights, probabilities, chosen, *balance)
        return weights, chosen


def _summing_to_one(x: Tensor) -> Tensor:
    return x / (x.sum(-1, keepdim=True) + 1e-20)


# An operator of our own, so that checkpointing can keep it by name: a recomputation must take forward's routes.
@torch.library.custom_op("torchtrain::top_k", mutates_args=())
def _top_k(scores: Tensor, k: int) -> Tensor:
    """Of equal scores the first is taken, which `topk` does not promise."""
    best = scores.argsort(dim=-1, descending=True, stable=True)[..., :k]
    return best.clone(memory_format=torch.contiguous_format)


@_top_k.register_fake
def _(scores: Tensor, k: int) -> Tensor:
    return scores.new_empty(*scores.shape[:-1], k, dtype=torch.int64)


class _Balanced(torch.autograd.Function):
    """Passes the weights on. Backward adds the balance loss's gradient, and counts the tokens.

    Backward runs once for each call that is trained on, whatever the objective. So neither a recomputation nor
    validation is counted.
    """

    @staticmethod
    def forward(
        ctx: Any,
        weights: Tensor,
        probabilities: Tensor,
        chosen: Tensor,
        counted: Tensor,
        pressure: Tensor,
        tally: Tensor,
    ) -> Tensor:
        is_chosen = torch.zeros_like(probabilities).scatter(-1, chosen, 1.0)
        sums = (torch.stack((is_chosen, probabilities)) * counted[:, None]).sum(1)
        ctx.save_for_backward(counted, pressure, sums.to(tally.dtype))
        return weights.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        counted, pressure, sums = ctx.saved_tensors
        return grad, counted[:, None] * pressure, None, None, None, sums
