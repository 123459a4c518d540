"""Gated DeltaNet, as in Qwen3.5: a mixer whose memory is one matrix for each head, however long the sequence."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from torchtrain.config.shape import LlamaConfig
from torchtrain.models import delta_rule
from torchtrain.models.attention import Attend, DocumentAttention, Recurrence, scan
from torchtrain.models.delta_kernels import gated_delta_rule
from torchtrain.models.feed_forward import recomputed
from torchtrain.models.initialisation import Normal
from torchtrain.models.linear import Linear, side_by_side
from torchtrain.models.norm import RMSNorm
from torchtrain.placement import local


class GatedDeltaNet(nn.Module):
    """A key head serves a run of value heads. They stay together on one rank, under any parallelism."""

    tp_styles: ClassVar = {"": "split_by_heads", "w[qkvgab]": "columns", "norm": "on_own_heads", "wo": "rows"}
    hf_names: ClassVar = {
        **dict.fromkeys(("wq", "wk", "wv"), "in_proj_qkv"),
        **dict.fromkeys(("q_conv", "k_conv", "v_conv"), "conv1d.weight"),
        **{"wg": "in_proj_z", "wa": "in_proj_a", "wb": "in_proj_b", "wo": "out_proj"},
        **{name: name for name in ("A_log", "dt_bias", "norm")},
    }

    def __init__(self, config: LlamaConfig, residual: Normal) -> None:
        super().__init__()
        self.key_dim, self.value_dim = config.delta_key_dim, config.delta_value_dim
        heads, taps = config.delta_value_heads, config.delta_conv_size
        keys, values = config.delta_key_heads * self.key_dim, heads * self.value_dim
        self.wq = Linear(config.dim, keys, init=Normal(0.02))
        self.wk = Linear(config.dim, keys, init=Normal(0.02))
        self.wv = Linear(config.dim, values, init=Normal(0.02))
        self.wg = Linear(config.dim, values, init=Normal(0.02))  # the output's gate
        self.wa = Linear(config.dim, heads, init=Normal(0.02))  # how much a head forgets
        self.wb = Linear(config.dim, heads, init=Normal(0.02))  # how much it writes
        self.wa.takes_float8 = self.wb.takes_float8 = False  # they are tiny, and a decay's error compounds
        self.wo = Linear(values, config.dim, init=residual)
        self.norm = RMSNorm(self.value_dim, config.norm_eps)  # never with an offset
        self.q_conv = nn.Parameter(torch.empty(keys, 1, taps))
        self.k_conv = nn.Parameter(torch.empty(keys, 1, taps))
        self.v_conv = nn.Parameter(torch.empty(values, 1, taps))
        self.A_log = nn.Parameter(torch.empty(heads))
        self.dt_bias = nn.Parameter(torch.empty(heads))
        conv = Normal((3 * taps) ** -0.5)
        # The heads start with memories of about 1 to 250 tokens.
        self.init = {"q_conv": conv, "k_conv": conv, "v_conv": conv, "A_log": Normal(1.5, cut=2.0), "dt_bias": -2.5}

    def mixing_flops(self, lengths: np.ndarray) -> float:
        """Each token reads a head's state twice and writes it once, at 6 for each number in it."""
        return 18.0 * self.key_dim * self.wv.out_features * float(lengths.sum())

    def forward(self, x: Tensor, *, rope: Tensor | None, attend: Attend) -> Tensor:
        q, k, v, gate = map(local, side_by_side(x, self.wq, self.wk, self.wv, self.wg))
        a, b = map(local, side_by_side(x, self.wa, self.wb))  # apart, as their few rows would misalign the others
        heads = q.size(-1) // self.key_dim  # of this tp rank
        inputs = [each.unflatten(-1, (heads, -1)) for each in (q, k, v, a, b)]
        own = self.q_conv, self.k_conv, self.v_conv, self.A_log, self.dt_bias
        weights = [local(each).unflatten(0, (heads, -1)) for each in own]
        out = scan(attend, _recurrence, inputs, weights)
        return self.wo(recomputed(self.gated)(out, gate))

    def gated(self, out: Tensor, gate: Tensor) -> Tensor:
        return self.norm(out.flatten(2).unflatten(2, (-1, self.value_dim))).flatten(2) * F.silu(gate)


class DeltaCache:
    """What one layer remembers of earlier calls, for generation. It does not grow."""

    def __init__(self) -> None:
        self.length = 0
        self.recent: list[Tensor] = []  # the last inputs of each convolution
        self.state: Tensor | None = None

    def scan(self, recurrence: Recurrence, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
        self.length += inputs[0].size(1)
        return recurrence(inputs, weights, self)

    def after_recent(self, qkv: list[Tensor], taps: int) -> list[Tensor]:
        """With the earlier calls' last tokens in front, which the convolution still sees."""
        if self.recent:
            qkv = [torch.cat(pair, dim=1) for pair in zip(self.recent, qkv, strict=True)]
        self.recent = [x[:, -taps:].clone() for x in qkv]
        return qkv


def _recurrence(
    inputs: Sequence[Tensor], weights: Sequence[Tensor], context: DocumentAttention | DeltaCache | None
) -> Tensor:
    """All has the shape [batch, positions, key heads, features], until the rule takes the value heads apart."""
    *qkv, a, b = inputs
    *filters, a_log, dt_bias = weights
    rows, length = a.shape[:2]
    if isinstance(context, DeltaCache):
        qkv = context.after_recent(qkv, taps=filters[0].size(-1))
    if isinstance(context, DocumentAttention):
        positions, starts = context.positions(rows, length), context.starts_on_host
    else:
        positions, starts = torch.arange(qkv[0].size(1), device=a.device).expand(rows, -1), None
    q, k, v = checkpoint(_convolved, qkv, filters, positions, use_reentrant=False)
    log_decay = -a_log.float().exp() * F.softplus(a.float() + dt_bias)
    operands = [q, k, v.unflatten(-1, (a.size(-1), -1)).flatten(2, 3), log_decay.flatten(2), b.sigmoid().flatten(2)]
    if isinstance(context, DeltaCache):
        new = [x[:, -length:] for x in operands]  # without the recent tokens
        out, _, context.state = delta_rule.forward(new, positions[:, -length:], context.state)
    else:
        out = gated_delta_rule(operands, positions, starts)[0]
    return out.view(rows, length, *v.shape[2:])


def _convolved(qkv: list[Tensor], filters: list[Tensor], positions: Tensor) -> list[Tensor]:
    q, k, v = (F.silu(_convolution(x, weight, positions)) for x, weight in zip(qkv, filters, strict=True))
    return [x.to(qkv[0].dtype) for x in (_unit(q), _unit(k), v)]


def _convolution(x: Tensor, weight: Tensor, positions: Tensor) -> Tensor:
    """Each feature mixed with its last few values in its document, in float32."""
    taps = weight[:, :, 0].float().movedim(-1, 0).flip(0).contiguous()
    out = x * taps[0]
    for back in range(1, len(taps)):
        earlier = x.roll(back, dims=1) * (positions[..., None, None] >= back)
        out = torch.addcmul(out, earlier, taps[back])
    return out


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
