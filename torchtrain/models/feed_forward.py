"""The dense feed-forward layer."""

from collections.abc import Callable
from functools import partial
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from torchtrain.config.families import FAMILIES
from torchtrain.config.shape import LlamaConfig
from torchtrain.models.initialisation import Normal
from torchtrain.models.linear import projection, side_by_side


class FeedForward(nn.Module):
    """A gated feed-forward, with Meta's names: w1 is the gate, w3 goes up and w2 down."""

    tp_styles: ClassVar = {"": "gather_sequence", "w[13]": "columns", "w2": "rows"}

    def __init__(self, config: LlamaConfig, residual: Normal) -> None:
        super().__init__()
        self.activation = config.activation
        self.w1 = projection(config.dim, config.hidden_dim, Normal(0.02), bias=config.mlp_bias)
        self.w2 = projection(config.hidden_dim, config.dim, residual, bias=config.mlp_bias)
        self.w3 = projection(config.dim, config.hidden_dim, residual, bias=config.mlp_bias)
        gate, up = ("gate_up_proj", "gate_up_proj") if FAMILIES[config.family].fused else ("gate_proj", "up_proj")
        self.hf_names = {"w1": gate, "w2": "down_proj", "w3": up}

    def gated(self, gate: Tensor, up: Tensor) -> Tensor:
        return activate(gate, self.activation) * up

    def forward(self, x: Tensor) -> Tensor:
        return self.w2(recomputed(self.gated)(*side_by_side(x, self.w1, self.w3)))


def activate(gate: Tensor, activation: str) -> Tensor:
    return F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")


def recomputed(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The activation is among a block's largest tensors, so backward recomputes it. A compiler does that unasked."""
    return function if torch.compiler.is_compiling() else partial(checkpoint, function, use_reentrant=False)
