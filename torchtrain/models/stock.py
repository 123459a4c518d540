"""What the unedited decoder's twin computes, on shapes that between them set every switch.

If these values change, checkpoints that were saved before are refused.
"""

from typing import Any

import torch
from torch import Tensor

from torchtrain.config.shape import LlamaConfig, RopeScaling
from torchtrain.models.twin import agree, probe_logits, twin_of

_SIZES: dict[str, Any] = {"dim": 64, "n_layers": 4, "n_heads": 4, "n_kv_heads": 2, "hidden_dim": 96, "vocab_size": 64}
_EXPERTS: dict[str, Any] = {"n_experts": 8, "experts_per_token": 2, "expert_dim": 16}
_SHAPES = {
    "llama": LlamaConfig(**_SIZES, rope_scaling=RopeScaling()),
    "switches": LlamaConfig(
        **_SIZES,
        rope_scaling=RopeScaling(type="yarn", factor=4, original_max_position_embeddings=64),
        tie_embeddings=True,
        qkv_bias=True,
        qk_norm="head",
        attention_scale=0.2,
        sliding_window=5,
        window_pattern="SF",
        window_rope_theta=30.0,
        rope_pattern="RRRN",
        partial_rotary_factor=0.5,
        norm_placement="both",
        norm_offset=True,
        activation="gelu_tanh",
        scale_embeddings=True,
        embedding_multiplier=0.2,
        residual_multiplier=0.5,
        logits_divisor=2.0,
        logits_soft_cap=10.0,
        attention_out_bias=True,
        mlp_bias=True,
    ),
    "hybrid": LlamaConfig(
        **_SIZES, **_EXPERTS, mixer_pattern="DA", attention_gate=True, shared_expert_dim=32, shared_expert_gate=True
    ),
    "grouped experts": LlamaConfig(
        **_SIZES,
        **_EXPERTS,
        rope_scaling=RopeScaling(type="linear", factor=2),
        qk_norm="all",
        norm_placement="after",
        router_scores="sigmoid",
        router_bias=True,
        router_scale=2.5,
        expert_groups=2,
        dense_layers=1,
    ),
}
_LAST_LOGITS = {
    "llama": [[0.6717, -4.1565], [-3.1926, 0.9592], [1.2788, 10.3749], [0.0526, -0.0552]],
    "switches": [[-1.1927, 1.692], [-1.3096, 0.2496], [-1.6622, -1.1669], [-1.9243, -1.1393]],
    "hybrid": [[0.8299, -1.0421], [-3.4889, 0.1727], [3.6705, -2.3351], [-0.5218, 1.1758]],
    "grouped experts": [[-1.3302, -5.6538], [-3.2135, 4.3688], [-1.2042, 6.2], [0.5856, -8.645]],
}


def last_logits(shape: LlamaConfig) -> Tensor:
    """Two for each row of the probe."""
    with twin_of(shape) as twin:
        return probe_logits(twin)[:, -1, :2]


def computes_as_stock() -> bool:
    return all(agree(last_logits(_SHAPES[name]), torch.tensor(values)) for name, values in _LAST_LOGITS.items())
