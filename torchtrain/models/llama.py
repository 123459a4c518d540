"""The decoder: Llama, and every other family through the switches of `LlamaConfig`.

Every mesh runs these `forward`s. Each module describes itself, as `language_model.py` explains.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from torchtrain.config.any_shape import Shape, TransformersShape
from torchtrain.config.degrees import check_vocabulary
from torchtrain.config.families import FAMILIES
from torchtrain.config.shape import LlamaConfig
from torchtrain.models.attention import Attend, DocumentAttention, KVCache, causal_attention
from torchtrain.models.backend.proof import proven_model
from torchtrain.models.delta import DeltaCache, GatedDeltaNet
from torchtrain.models.experts import MixtureOfExperts, idle_parameters
from torchtrain.models.feed_forward import FeedForward
from torchtrain.models.head import OutputHead
from torchtrain.models.initialisation import Normal
from torchtrain.models.language_model import LanguageModel
from torchtrain.models.linear import projection, side_by_side
from torchtrain.models.loss import Head, Losses, summed_loss
from torchtrain.models.nf4 import parameter_counts
from torchtrain.models.norm import RMSNorm
from torchtrain.models.rope import rope_tables, rotate
from torchtrain.models.router import Balance


class Embedding(nn.Embedding):
    def __init__(self, rows: int, dim: int, *, init: Normal) -> None:
        super().__init__(rows, dim)
        self.init = {"weight": init}


def _norm(config: LlamaConfig, dim: int, *, present: bool) -> nn.Module:
    return RMSNorm(dim, config.norm_eps, config.norm_offset) if present else nn.Identity()


class Attention(nn.Module):
    tp_styles: ClassVar = {
        "": "gather_sequence",
        "w[qkvg]": "columns",
        "[qk]_norm": "gather_features",
        "heads": "own_heads",
        "[qk]_head_norm": "on_own_heads",
        "wo": "rows",
    }

    def __init__(self, config: LlamaConfig, index: int, residual: Normal) -> None:
        super().__init__()
        self.head_dim, self.scale = config.dim_per_head, config.attention_scale
        self.window, self.has_rope = config.window(index), config.has_rope(index)
        q_dim, kv_dim = config.n_heads * config.dim_per_head, config.kv_heads * config.dim_per_head
        self.wq = projection(config.dim, q_dim, Normal(0.02), bias=config.qkv_bias)
        self.wk = projection(config.dim, kv_dim, Normal(0.02), bias=config.qkv_bias)
        self.wv = projection(config.dim, kv_dim, Normal(0.02), bias=config.qkv_bias)
        self.wg = projection(config.dim, q_dim, Normal(0.02), bias=config.qkv_bias) if config.attention_gate else None
        self.wo = projection(q_dim, config.dim, residual, bias=config.attention_out_bias)
        self.q_norm = _norm(config, q_dim, present=config.qk_norm == "all")
        self.k_norm = _norm(config, kv_dim, present=config.qk_norm == "all")
        # The head count is left to the shape, since from here on a tp rank holds only some of the heads.
        self.heads = nn.Unflatten(-1, (-1, config.dim_per_head))
        self.q_head_norm = _norm(config, config.dim_per_head, present=config.qk_norm == "head")
        self.k_head_norm = _norm(config, config.dim_per_head, present=config.qk_norm == "head")
        self.hf_names = {"wg": "q_proj", "wo": "o_proj", "q_norm": "q_norm", "k_norm": "k_norm"}
        self.hf_names |= {"q_head_norm": "q_norm", "k_head_norm": "k_norm"}
        for x in "qkv":
            self.hf_names[f"w{x}"] = "qkv_proj" if FAMILIES[config.family].fused else f"{x}_proj"

    def mixing_flops(self, lengths: np.ndarray) -> float:
        """Beyond the products with the weights: 12 for each feature of each pair of a query and a key that it sees."""
        beyond_window = np.maximum(lengths - self.window, 0) if self.window else 0
        pairs = (np.square(lengths, dtype=float) - np.square(beyond_window, dtype=float)) / 2
        return 12 * self.wq.out_features * float(pairs.sum())

    def extra_repr(self) -> str:
        return f"window={self.window}, rope={self.has_rope}"

    def forward(self, x: Tensor, *, rope: Tensor | None, attend: Attend) -> Tensor:
        q, k, v = side_by_side(x, self.wq, self.wk, self.wv)
        q = rotate(self.q_head_norm(self.heads(self.q_norm(q))), rope)
        k = rotate(self.k_head_norm(self.heads(self.k_norm(k))), rope)
        v = self.heads(v).contiguous()  # a view would keep all of the shared product until backward
        out = attend(q, k, v, window=self.window, scale=self.scale)
        if self.wg is not None:
            out = out * self.heads(self.wg(x)).sigmoid()
        return self.wo(out.flatten(2))


def _times(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


class Block(nn.Module):
    """Two slots: `attention` mixes positions, and `feed_forward` works on each alone."""

    tp_styles: ClassVar = {"*_norm": "replicated"}

    def __init__(self, config: LlamaConfig, index: int) -> None:
        super().__init__()
        residual = Normal(0.02 / math.sqrt(2 * (index + 1 if config.depth_init else config.n_layers)))
        before, after = config.norm_placement != "after", config.norm_placement != "before"
        self.multiplier = config.residual_multiplier
        self.attention_norm = _norm(config, config.dim, present=before)
        is_delta = config.is_delta(index)
        self.attention = GatedDeltaNet(config, residual) if is_delta else Attention(config, index, residual)
        self.attention_out_norm = _norm(config, config.dim, present=after)
        self.ffn_norm = _norm(config, config.dim, present=before)
        self.feed_forward = (MixtureOfExperts if config.has_experts(index) else FeedForward)(config, residual)
        self.ffn_out_norm = _norm(config, config.dim, present=after)
        self.hf_names = {
            "attention_norm": "input_layernorm",
            "attention": "linear_attn" if is_delta else "self_attn",
            "attention_out_norm": "post_attention_layernorm",
            "ffn_norm": "pre_feedforward_layernorm" if after else "post_attention_layernorm",
            "feed_forward": "mlp",
            "ffn_out_norm": "post_feedforward_layernorm",
        }

    def forward(self, x: Tensor, rope: Tensor | None, attend: Attend, balance: Balance | None = None) -> Tensor:
        attention = partial(self.attention, rope=rope, attend=attend)
        feed_forward = self.feed_forward if balance is None else partial(self.feed_forward, balance=balance)
        x = x + _times(self.attention_out_norm(attention(self.attention_norm(x))), self.multiplier)
        return x + _times(self.ffn_out_norm(feed_forward(self.ffn_norm(x))), self.multiplier)


class Llama(LanguageModel):
    """A decoder that starts initialised, from torch's random state.

    Under `torch.device("meta")` it takes no memory: shard it, then call `to_empty` and `init_weights`.
    """

    # Between the matrix products, tp splits the activations by sequence: [batch, sequence / tp, dim].
    tp_styles: ClassVar = {"tok_embeddings": "vocab_embedding", "norm": "replicated", "output": "vocab_head"}
    hf_names: ClassVar = {
        "tok_embeddings": "model.embed_tokens",
        "layers": "model.layers",
        "norm": "model.norm",
        "output": "lm_head",
    }

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.config = config
        device = torch.get_default_device()
        head_init = Normal(config.dim**-0.5, cut=3.0)
        embedding = head_init if config.tie_embeddings else Normal(1.0 / config.embedding_scale)
        with torch.device("meta"):  # skips torch's own initialisation, which would be overwritten
            self.tok_embeddings = Embedding(config.vocab_size, config.dim, init=embedding)
            self.layers = nn.ModuleList(Block(config, index) for index in range(config.n_layers))
            self.norm = RMSNorm(config.dim, config.norm_eps, config.norm_offset)
            self.output = OutputHead(
                config.dim,
                config.vocab_size,
                init=head_init,
                divisor=config.logits_divisor,
                soft_cap=config.logits_soft_cap,
            )
        self.tie_weights()
        if device.type != "meta":
            self.to_empty(device=device).init_weights(int(torch.randint(2**62, (), device="cpu")))

    def forward(
        self,
        tokens: Tensor,
        targets: Tensor | None = None,
        *,
        head: Head | None = None,
        document_starts: np.ndarray | Tensor | None = None,
        has_target: np.ndarray | None = None,
        grad_scale: Tensor | float = 1.0,
        cache: Sequence[KVCache | DeltaCache] | None = None,
        positions: Tensor | None = None,
        attend: Attend | None = None,
    ) -> Tensor | Losses:
        if positions is None:
            start = cache[0].length if cache else 0
            positions = torch.arange(start, start + tokens.size(1), device=tokens.device)
        if attend is None:
            attend = causal_attention if document_starts is None else DocumentAttention(document_starts, tokens.device)
        ropes = rope_tables(self.config, positions)
        x = self.tok_embeddings(tokens)
        x = _times(x, self.config.embedding_scale).to(self.compute_dtype or x.dtype)
        for i, layer in enumerate(self.layers):
            x = layer(x, ropes[i], cache[i] if cache else attend)
        return self.output(self.norm(x), targets, head or partial(summed_loss, grad_scale=grad_scale), has_target)

    def new_cache(self) -> list[KVCache | DeltaCache]:
        return [DeltaCache() if self.config.is_delta(i) else KVCache() for i in range(len(self.layers))]

    def flops(self, lengths: np.ndarray, n_targets: int) -> float:
        """The input embedding is a look-up, and a tied matrix counts once, as the head."""
        idle, counts = idle_parameters(self), parameter_counts(self)
        costs = {p: (6 if p.requires_grad else 4) * (count - idle.get(p, 0)) for p, count in counts.items()}
        head = costs.pop(self.output.weight)
        costs.pop(self.tok_embeddings.weight, None)
        mixing = sum(m.mixing_flops(lengths) for m in self.modules() if isinstance(m, Attention | GatedDeltaNet))
        return sum(costs.values()) * int(lengths.sum()) + head * n_targets + mixing

    def check_mesh(self, dp: int, tp: int, context_degree: int) -> None:
        self.config.check_tensor_parallel_degree(tp)
        self.config.check_context_parallel_degree(context_degree, dp, tp)
        check_vocabulary(self.config.vocab_size, tp)

    def tie_weights(self) -> None:
        if self.config.tie_embeddings:
            self.output.weight = self.tok_embeddings.weight


def new_model(shape: Shape) -> LanguageModel:
    """The whole model, on the meta device. Every command starts from this, so what is added here reaches them all."""
    if isinstance(shape, TransformersShape):
        return proven_model(shape)
    with torch.device("meta"):
        return Llama(shape)
