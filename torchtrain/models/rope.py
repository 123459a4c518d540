"""Rotary position embedding. Feature i pairs with feature i + head_dim / 2, as in Hugging Face's weights."""

import math

import torch
from torch import Tensor

from torchtrain.config.model import LlamaConfig


def rope_table(config: LlamaConfig, positions: Tensor) -> Tensor:
    """Cosines and sines, [2, positions, 1, head_dim / 2].

    This is cheap enough to do in each forward, which leaves no buffer to rebuild after `to_empty` and no longest
    sequence.
    """
    exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32, device=positions.device) / config.head_dim
    frequencies = 1.0 / config.rope_theta**exponents
    if scaling := config.rope_scaling:
        # Frequencies that turn often within the original context stay; slow ones are stretched; the rest blend.
        turns = frequencies * (scaling.original_max_position_embeddings / (2 * math.pi))
        kept = ((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)).clamp(0, 1)
        frequencies = kept * frequencies + (1 - kept) * frequencies / scaling.factor
    angles = positions.float()[:, None, None] * frequencies
    return torch.stack((angles.cos(), angles.sin()))


def rotate(x: Tensor, table: Tensor) -> Tensor:
    """Turn x, [batch, positions, heads, head_dim], in the table's float32."""
    cos, sin = table.unbind()
    first, second = x.chunk(2, dim=-1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1).to(x.dtype)
