"""A mixture of experts, for a block's feed-forward slot. No token is dropped, and no shape depends on the routes."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from torchtrain.config.shape import LlamaConfig
from torchtrain.models.feed_forward import FeedForward, activate, recomputed
from torchtrain.models.grouped_linear import GroupedLinear
from torchtrain.models.initialisation import Normal
from torchtrain.models.nf4 import parameter_counts
from torchtrain.models.router import Balance, Router
from torchtrain.placement import local


class MixtureOfExperts(nn.Module):
    """Under tp, each rank routes its own positions, and only the shared expert is split as a dense layer is."""

    tp_styles: ClassVar = {"router": "own_positions", "experts.w[123]": "experts"}

    def __init__(self, config: LlamaConfig, residual: Normal) -> None:
        super().__init__()
        self.router = Router(config)
        self.experts = Experts(config, residual)
        width = config.shared_expert_dim
        self.shared = FeedForward(replace(config, hidden_dim=width), residual) if width else None
        self.shared_gate = SharedGate(config.dim) if width and config.shared_expert_gate else None
        shared = "shared_expert" if config.shared_expert_gate else "shared_experts"  # as Qwen and GLM name it
        self.hf_names = {"router": "gate", "experts": "experts", "shared": shared, "shared_gate": "shared_expert_gate"}

    def forward(self, x: Tensor, balance: Balance | None = None) -> Tensor:
        own = local(x)
        tokens = own.flatten(0, -2)
        out = self.experts(tokens, *self.router(tokens, balance)).view(own.shape)
        if isinstance(x, DTensor):
            out = DTensor.from_local(out, x.device_mesh, x.placements, shape=x.shape, stride=x.stride())
        if self.shared is None:
            return out
        return out + (self.shared(x) if self.shared_gate is None else self.shared(x) * self.shared_gate(x))


class SharedGate(nn.Module):
    """How much of the shared expert each token takes."""

    tp_styles: ClassVar = {"": "replicated"}

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(1, dim))
        self.init = {"weight": Normal(0.02)}

    def forward(self, x: Tensor) -> Tensor:
        return (x * self.weight.to(x.dtype)).sum(-1, keepdim=True).sigmoid()


class Experts(nn.Module):
    """Gated feed-forwards, whose matrices are stacked."""

    hf_names: ClassVar = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}

    def __init__(self, config: LlamaConfig, residual: Normal) -> None:
        super().__init__()
        self.activation = config.activation
        self.n_own = config.n_experts  # fewer under expert parallelism
        self.w1 = GroupedLinear(config.n_experts, config.dim, config.expert_dim, init=Normal(0.02))
        self.w2 = GroupedLinear(config.n_experts, config.expert_dim, config.dim, init=residual)
        self.w3 = GroupedLinear(config.n_experts, config.dim, config.expert_dim, init=residual)

    def gated(self, gate: Tensor, up: Tensor, weights: Tensor) -> Tensor:
        """The router's weights come in before w2, so that backward does not need w2's result."""
        if spare := -gate.size(1) % 64:  # a CPU rounds what is left after its last vector otherwise, in whichever row
            gate = F.pad(gate, (0, spare))
        return activate(gate, self.activation)[:, : up.size(1)] * up * weights.to(up.dtype)

    def forward(self, x: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        """The weighted sum of each token's experts. `x` is [tokens, dim], and the others [tokens, per_token]."""
        routes = Routes(chosen, self.n_own)
        rows, ends = routes.spread(x), routes.ends
        hidden = recomputed(self.gated)(self.w1(rows, ends), self.w3(rows, ends), routes.sort(weights))
        return routes.collect(self.w2(hidden, ends))


class Routes:
    """A row for each pair of a token and one of its choices, sorted by the choice."""

    def __init__(self, chosen: Tensor, n_choices: int) -> None:
        choices, self.order = chosen.flatten().sort(stable=True)
        self.ends = torch.searchsorted(choices, torch.arange(n_choices, device=chosen.device), right=True).int()
        self.tokens = (self.order // chosen.size(1))[:, None]  # of each row
        places = torch.arange(self.order.size(0), device=chosen.device)
        self.rows = torch.empty_like(places).scatter(0, self.order, places).view(chosen.shape)  # of each token

    def sort(self, x: Tensor) -> Tensor:
        """From [tokens, per_token] to [rows, 1]."""
        return _SumRows.apply(x.flatten()[:, None], self.order[:, None], self.rows.flatten()[:, None])

    def spread(self, x: Tensor) -> Tensor:
        """Each row gets a copy of its token."""
        return _SumRows.apply(x, self.tokens, self.rows)

    def collect(self, x: Tensor) -> Tensor:
        """Each token gets the sum of its rows."""
        return _SumRows.apply(x, self.rows, self.tokens)


class _SumRows(torch.autograd.Function):
    """`x[index].sum(1)`. With the index's `inverse`, backward gathers too, where a GPU would add in any order."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return _sum_rows(x, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _sum_rows(grad, *ctx.saved_tensors), None, None


def _sum_rows(x: Tensor, index: Tensor) -> Tensor:
    if index.size(1) == 1:
        return x.index_select(0, index[:, 0])
    if torch.compiler.is_compiling():  # Inductor's CPU code for the sum below reads across the rows, ten times slower
        parts = [x.index_select(0, column).float() for column in index.unbind(1)]
        return sum(parts[1:], parts[0]).to(x.dtype)
    return x.index_select(0, index.flatten()).view(*index.shape, x.size(1)).sum(1)


def stacked_parameters(model: nn.Module) -> list[Tensor]:
    """Those that have a matrix for each expert."""
    return [p for module in model.modules() if isinstance(module, Experts) for p in module.parameters()]


def idle_parameters(model: nn.Module) -> dict[Tensor, int]:
    """For each stack of experts, how many of its numbers a token does not use."""
    counts = parameter_counts(model)
    return {
        p: counts[p] // len(p) * (len(p) - layer.router.per_token)
        for layer in model.modules()
        if isinstance(layer, MixtureOfExperts)
        for p in layer.experts.parameters()
    }
