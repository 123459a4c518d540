"""Rotary position embedding. Feature i pairs with feature i + head_dim / 2, as in Hugging Face's weights."""

import math
from typing import Any

import torch
from torch import Tensor

from torchtrain.config.shape import LlamaConfig, RopeScaling


def rope_tables(config: LlamaConfig, positions: Tensor) -> list[Tensor | None]:
    """Each layer's table, or None for a layer with no RoPE.

    This is cheap enough to do in each forward, which leaves no buffer to rebuild after `to_empty` and no longest
    sequence.
    """
    full = windowed = rope_table(positions, config.rope_dim, config.rope_theta, config.rope_scaling)
    if config.window_rope_theta:
        windowed = rope_table(positions, config.rope_dim, config.window_rope_theta, None)
    return [(windowed if config.window(i) else full) if config.has_rope(i) else None for i in range(config.n_layers)]


def rope_table(positions: Tensor, dim: int, theta: float, scaling: RopeScaling | None) -> Tensor:
    """Cosines and sines, [2, positions, 1, dim / 2]."""
    frequencies = 1.0 / theta ** (torch.arange(0, dim, 2, dtype=torch.float32, device=positions.device) / dim)
    if scaling:
        kept = _kept(frequencies, theta, scaling)
        frequencies = kept * frequencies + (1 - kept) * frequencies / scaling.factor
    angles = positions.float()[..., None, None] * frequencies
    table = torch.stack((angles.cos(), angles.sin()))
    if scaling and scaling.type == "yarn":
        return table * (scaling.attention_factor or 1 + math.log(scaling.factor) / 10)
    return table


def _kept(frequencies: Tensor, theta: float, scaling: RopeScaling) -> Tensor | float:
    """1 for frequencies that turn often within the original context, 0 for slow ones, and a blend between."""
    if scaling.type == "linear":
        return 0.0
    context = scaling.original_max_position_embeddings / (2 * math.pi)
    if scaling.type == "llama3":
        turns = frequencies * context
        return ((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)).clamp(0, 1)
    # YaRN blends by index, from the pair that turns beta_fast times to the one that turns beta_slow times.
    n = len(frequencies)
    first = max(math.floor(n * math.log(context / scaling.beta_fast, theta)), 0)
    last = min(math.ceil(n * math.log(context / scaling.beta_slow, theta)), 2 * n - 1)
    return 1 - ((torch.arange(n, device=frequencies.device) - first) / (last - first or 1e-3)).clamp(0, 1)


def rotate(x: Tensor, table: Tensor | None) -> Tensor:
    """Turn x, [batch, positions, heads, head_dim], in the table's float32. Features beyond the table's stay."""
    if table is None:
        return x
    if (dim := 2 * table.size(-1)) < x.size(-1):
        return torch.cat((rotate(x[..., :dim], table), x[..., dim:]), dim=-1)
    if x.is_cuda and torch.compiler.is_compiling():
        return _turned_pointwise(x, *table.unbind())
    return _turned(x, *table.unbind()) if table.requires_grad else _Rotation.apply(x, table)


def _turned(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    halves = torch.addcmul(first * cos, second, sin, value=-1), torch.addcmul(second * cos, first, sin)
    return torch.cat([half.to(x.dtype) for half in halves], dim=-1)


def _turned_pointwise(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The same with no concatenation, so that the compiler can fuse it with the one of q's, k's and v's gradients."""
    halves = x.unflatten(-1, (2, -1)).to(torch.promote_types(x.dtype, cos.dtype))
    signs = torch.arange(-1, 2, 2, device=x.device)[:, None]
    return (halves * cos[..., None, :] + halves.flip(-2) * signs * sin[..., None, :]).flatten(-2).to(x.dtype)


class _Rotation(torch.autograd.Function):
    """A rotation's gradient is the rotation back. Autograd's own would move twice the bytes, if it is not compiled."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, table: Tensor) -> Tensor:
        ctx.save_for_backward(table)
        return _turned(x, *table.unbind())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        cos, sin = ctx.saved_tensors[0].unbind()
        return _turned(grad, cos, -sin), None
